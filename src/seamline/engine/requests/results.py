"""A request's progress as the dict that callers get. Built on the caller's thread, so the loop never waits for it."""

from typing import Any

import numpy as np

from seamline.engine.requests.detokenizer import Detokenizer
from seamline.engine.requests.request import Acceptance, FinishReason, HiddenStates, Logprobs, Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.kernels.sampling import Drawn

Result = dict[str, Any]
Entry = tuple[float | None, int, str | None]  # logprob, token id, text


class Transcript:
    """Each result holds everything so far, as SGLang's streams do."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer_for(request, tokenizer)
        self._output: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._hidden: list[list[list[float]]] = []  # for each token, each tap's

    def result(self, tokens: int, finish: FinishReason | None) -> Result:
        """The request as it stood with `tokens` of output. The loop may have gone further since."""
        request, seen = self._request, len(self._output)
        fresh = request.tokens[request.prompt_tokens + seen : request.prompt_tokens + tokens]
        self._output += fresh
        for token in fresh:
            if token not in request.stop_ids or request.params.no_stop_trim:
                self._detokenizer.add(token)
        if finish:
            self._detokenizer.finish()
        if request.logprobs:
            if not self._logprobs:
                self._note_prompt(request.logprobs)
            self._note("output", request.chosen[seen:tokens], request.logprobs)
        meta_info: dict[str, Any] = {
            "finish_reason": finish,
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": tokens,
            "cached_tokens": request.cached_tokens or 0,
            **{key: entries[:] for key, entries in self._logprobs.items()},
        }
        if request.hidden_states:
            meta_info["hidden_states"] = self._hidden_states(request.hidden_states, tokens)
        if finish and request.acceptance:
            meta_info |= _reported(request.acceptance)
        return {"text": self._detokenizer.text, "output_ids": self._output[:], "meta_info": meta_info}

    def _hidden_states(self, wanted: HiddenStates, tokens: int) -> list[Any]:
        """The last token of the output has not been fed to the model, so it has none."""
        fresh = wanted.rows[len(self._hidden) : self._request.prompt_tokens + max(tokens - 1, 0)]
        self._hidden += [[np.frombuffer(row, np.float32).tolist() for row in rows] for rows in fresh]
        by_tap = [[rows[index] for rows in self._hidden] for index in range(len(wanted.taps))]
        return by_tap if wanted.listed else by_tap[0]

    def _note_prompt(self, wanted: Logprobs) -> None:
        request = self._request
        first = request.tokens[wanted.start : min(wanted.start + 1, request.prompt_tokens)]
        self._note("input", [*map(Drawn, first), *request.scored], wanted)

    def _note(self, side: str, answers: list[Drawn], wanted: Logprobs) -> None:
        def entry(logprob: float | None, token: int) -> Entry:
            return logprob, token, self._tokenizer.piece(token).decode(errors="replace") if wanted.with_text else None

        entries = self._logprobs.setdefault(f"{side}_token_logprobs", [])
        entries += [entry(drawn.logprob, drawn.token) for drawn in answers]
        if wanted.top:
            tops = self._logprobs.setdefault(f"{side}_top_logprobs", [])
            tops += [None if drawn.logprob is None else [entry(*pair) for pair in drawn.top] for drawn in answers]


def _reported(acceptance: Acceptance) -> dict[str, float]:
    return {
        "spec_verify_ct": acceptance.steps,
        "spec_draft_token_num": acceptance.drafted,
        "spec_accept_token_num": acceptance.accepted,
        "spec_accept_rate": acceptance.accepted / max(acceptance.drafted, 1),
        "spec_accept_length": 1 + acceptance.accepted / max(acceptance.steps, 1),
    }


def detokenizer_for(request: Request, tokenizer: Tokenizer) -> Detokenizer:
    params = request.params
    piece = tokenizer.plain_piece if params.skip_special_tokens else tokenizer.piece
    return Detokenizer(piece, params.stop, keep_stop=params.no_stop_trim)
