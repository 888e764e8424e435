"""llama.cpp through its C API. Python adds one call and one argmax to a step, and nothing is detokenised."""

from collections.abc import Iterator, Sequence

import llama_cpp as llama
import numpy as np
from gguf import GGMLQuantizationType

from benchmarks.drivers.serve import serve


class LlamaCpp:
    def __init__(
        self,
        path: str,
        threads: int,
        flash_attention: bool,
        cache: str,
        microbatch: int,
        unified_cache: bool,
        mmap: bool,
        value_cache: str | None = None,
    ) -> None:
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.load_mode = llama.LLAMA_LOAD_MODE_MMAP if mmap else llama.LLAMA_LOAD_MODE_NONE
        self._model = llama.llama_model_load_from_file(path.encode(), loading)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}. Delete it to have it made again.")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._settings = settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        settings.type_k = GGMLQuantizationType[cache]
        settings.type_v = GGMLQuantizationType[value_cache or cache]
        settings.n_ubatch = microbatch
        settings.kv_unified = unified_cache
        settings.no_perf = True
        self._contexts: dict[tuple[int, int], tuple[int, llama.llama_batch]] = {}

    def prepare(self, requests: int, tokens: int) -> None:
        """Each workload gets a context of just its size, with an empty cache."""
        if (requests, tokens) not in self._contexts:
            self._settings.n_seq_max = requests
            self._settings.n_ctx = self._settings.n_batch = requests * tokens
            context = llama.llama_init_from_model(self._model, self._settings)
            if not context:
                raise RuntimeError("llama.cpp refused these settings.")
            self._contexts[requests, tokens] = context, llama.llama_batch_init(requests * tokens, 0, 1)
        self._context, self._batch = self._contexts[requests, tokens]
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Iterator[tuple[int, int]]:
        rows = [
            (token, position, request, position == len(prompt) - 1)
            for request, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for count in range(1, new_tokens + 1):
            tokens = self._decode(rows).argmax(axis=1).tolist()
            yield from ((request, count) for request in range(len(prompts)))
            rows = [(token, len(prompts[request]) + count - 1, request, True) for request, token in enumerate(tokens)]

    def score(self, ids: list[int], top: int) -> list[list[tuple[float, int]]]:
        """After each token but the last, the `top` likeliest next ones as (logprob, id)."""
        self.prepare(1, len(ids))
        scores = []
        for logits in self._decode([(token, position, 0, True) for position, token in enumerate(ids[:-1])]):
            logprobs = logits.astype(np.float64) - logits.max()
            logprobs -= np.log(np.exp(logprobs).sum())
            best = np.argpartition(logprobs, -top)[-top:]
            scores.append(list(zip(logprobs[best].tolist(), best.tolist(), strict=True)))
        return scores

    def close(self) -> None:
        for context, batch in self._contexts.values():
            llama.llama_batch_free(batch)
            llama.llama_free(context)
        llama.llama_model_free(self._model)

    def _decode(self, rows: Sequence[tuple[int, int, int, bool]]) -> np.ndarray:
        """Run rows of (token, position, request, wanted), and give the logits of the wanted ones."""
        batch = self._batch
        batch.n_tokens = len(rows)
        tokens, positions, counts, requests, wanted = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        for at, row in enumerate(rows):
            tokens[at], positions[at], requests[at][0], wanted[at] = row
            counts[at] = 1
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        shape = (sum(row[3] for row in rows), self._vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)


if __name__ == "__main__":
    serve(LlamaCpp)
