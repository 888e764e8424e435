"""A request's progress as the dict that callers get. Built on the caller's thread, so the loop never waits for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seamline.engine.requests.detokenizer import Detokenizer, TextRules
from seamline.engine.requests.request import Acceptance, FinishReason, HiddenStates, Logprobs, Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.kernels.sampling import SampleResult

Result = dict[str, Any]
Entry = tuple[float | None, int, str | None]  # logprob, token id, text


class OutputBuilder:
    """Each result holds everything so far, as in SGLang, or if `incremental` only what is new since the last."""

    def __init__(self, request: Request, tokenizer: Tokenizer, *, incremental: bool = False) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._incremental = incremental
        self._detokenizer = Detokenizer(tokenizer, request.text_rules)
        self._begun = False
        self._tokens = self._hidden_rows = 0  # that earlier results have held
        self._text = ""
        self._lists: dict[str, list[Any]] = {}

    def result(self, tokens: int, finish: FinishReason | None) -> Result:
        """The request as it stood with `tokens` of output. The loop may have gone further since."""
        request = self.request
        fresh = request.tokens[request.prompt_tokens + self._tokens : request.prompt_tokens + tokens]
        meta_info: dict[str, Any] = {
            "finish_reason": finish,
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": tokens,
            "cached_tokens": request.cached_tokens or 0,
        }
        if wanted := request.logprobs:
            scored = [] if self._begun else self._scored_prompt(wanted)
            prompt_reader = Detokenizer(self._tokenizer, TextRules(skip_special=False))
            meta_info |= self._logprobs("input", scored, prompt_reader, ends=True)
            # An abort comes after the last token, whose entry a stream has sent by then.
            ends = finish is not None and finish["type"] != "abort"
            meta_info |= self._logprobs("output", request.chosen[self._tokens : tokens], self._detokenizer, ends=ends)
        else:
            for token in fresh:
                self._detokenizer.add(token)
        if finish:
            self._detokenizer.finish()
        if request.hidden_states:
            meta_info["hidden_states"] = self._hidden_states(request.hidden_states, tokens)
        if finish and request.acceptance:
            meta_info |= _reported(request.acceptance)
        self._begun, self._tokens = True, tokens
        self._text = ("" if self._incremental else self._text) + self._detokenizer.take_text()
        return {"text": self._text, "output_ids": self._grown("output_ids", fresh), "meta_info": meta_info}

    def _grown(self, name: str, fresh: list[Any]) -> list[Any]:
        """One of a result's lists. Each result has its own copy, and they share the entries."""
        if self._incremental:
            return fresh
        self._lists.setdefault(name, []).extend(fresh)
        return self._lists[name][:]

    def _hidden_states(self, wanted: HiddenStates, tokens: int) -> list[Any]:
        """The last token of the output has not been fed to the model, so it has none."""
        fresh = wanted.rows[self._hidden_rows : self.request.prompt_tokens + max(tokens - 1, 0)]
        self._hidden_rows += len(fresh)
        by_tap = [
            self._grown(f"tap {tap}", [np.frombuffer(rows[index], np.float32).tolist() for rows in fresh])
            for index, tap in enumerate(wanted.taps)
        ]
        return by_tap if wanted.listed else by_tap[0]

    def _scored_prompt(self, wanted: Logprobs) -> list[SampleResult]:
        request = self.request
        first = request.tokens[wanted.start : min(wanted.start + 1, request.prompt_tokens)]
        return [*map(SampleResult, first), *request.scored]

    def _logprobs(
        self, side: str, answers: Sequence[SampleResult], reader: Detokenizer, *, ends: bool
    ) -> dict[str, Any]:
        """The entries of these tokens, which `reader` is fed on the way. With `ends`, no token follows them."""
        wanted = self.request.logprobs
        assert wanted

        def entry(logprob: float | None, token: int, is_last: bool) -> Entry:
            return logprob, token, reader.spell(token, is_last=is_last) if wanted.with_text else None

        entries: list[Entry] = []
        tops: list[list[Entry] | None] = []
        for count, drawn in enumerate(answers, 1):
            is_last = ends and count == len(answers)
            entries.append(entry(drawn.logprob, drawn.token, is_last))
            tops.append(None if drawn.logprob is None else [entry(*pair, is_last) for pair in drawn.top])
            reader.add(drawn.token)
        lists: dict[str, list[Any]] = {f"{side}_token_logprobs": entries}
        if wanted.top:
            lists[f"{side}_top_logprobs"] = tops
        return {name: self._grown(name, fresh) for name, fresh in lists.items()}


def _reported(acceptance: Acceptance) -> dict[str, float]:
    return {
        "spec_verify_ct": acceptance.steps,
        "spec_draft_token_num": acceptance.drafted,
        "spec_accept_token_num": acceptance.accepted,
        "spec_accept_rate": acceptance.accepted / max(acceptance.drafted, 1),
        "spec_accept_length": 1 + acceptance.accepted / max(acceptance.steps, 1),
    }
