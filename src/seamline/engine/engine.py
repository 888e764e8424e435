"""The public `Engine`."""

import asyncio
import logging
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from seamline.advice.traffic import Traffic
from seamline.cache.page_pool import PagePool
from seamline.cache.snapshots import Snapshots
from seamline.engine.cluster.torchrun import with_torchrun
from seamline.engine.preparation.advising import auto_settings
from seamline.engine.preparation.deployment import Deployment
from seamline.engine.preparation.memory import precision_of
from seamline.engine.progress import progress_bar
from seamline.engine.requests import values
from seamline.engine.requests.intake import Intake, is_batch
from seamline.engine.requests.request import FinishReason, Request
from seamline.engine.requests.results import Result, Transcript
from seamline.engine.requests.sight import Sight
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.engine.scheduling.dp_group import DPGroup
from seamline.engine.scheduling.drafters import LOOKUP_STEPS, MODEL_STEPS, Drafting
from seamline.engine.scheduling.loop import Loop, Meter, Stats
from seamline.engine.scheduling.scheduler import Pace, Scheduler
from seamline.engine.settings import Settings, adapter_paths
from seamline.engine.supervision.launch import deploy, start_workers
from seamline.errors import InputError
from seamline.kernels.operands import PAGE_TOKENS
from seamline.vision.abandon import abandoned_on_exit

logger = logging.getLogger("seamline")

Update = tuple[int, int, FinishReason | None]  # a request's index in its call, its tokens of output, and its end


class Engine:
    """A model, loaded on its ranks. Any number of threads and event loops may use it at once.

    The flags are the command line's, with underscores: `Engine(model_path, tp_size=4, attn_dp_size=2)`. Bad input
    raises a `ValueError` before anything is queued, and the engine goes on. A dead rank raises `EngineError`.
    """

    def __init__(self, model_path: str | os.PathLike[str], **flags: Any) -> None:
        settings = _settings(model_path, with_torchrun(flags, os.environ))
        with progress_bar("Downloading", in_bytes=True) as report:
            deployment, party = deploy(settings, report)
        self.deployment = deployment
        for note in deployment.notes:
            logger.warning("%s", note)
        self.tokenizer = Tokenizer(deployment.folder)
        self.sight = Sight(deployment)
        self.intake = Intake(
            self.tokenizer,
            vocabulary=deployment.decoder.vocabulary,
            context=deployment.job.sizes.context,
            cache_tokens=deployment.job.sizes.pages * PAGE_TOKENS,
            eos_ids=deployment.config.eos_ids,
            seed=settings.random_seed,
            layers=deployment.decoder.layers,
            hidden=deployment.decoder.tapped,
            adapters=list(adapter_paths(settings)),
            see=self.sight.see,
        )
        schedulers = [_scheduler(deployment) for _ in range(settings.layout.dp_size)]
        with progress_bar("Loading") as report:
            workers = start_workers(deployment.job, report, party)
        self._loop = Loop(schedulers, workers, _meter(deployment) if settings.layout.replica_ranks > 1 else None)
        self.intake.check = self.sight.check = self._loop.check
        weakref.finalize(self, self._loop.close)  # also runs when the interpreter exits

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Complete one prompt, which gives one result, or a list of them, which gives a list: `n` results a prompt.

        A result has `text`, `output_ids` and `meta_info`. The options are `return_logprob`, `logprob_start_len`
        (0 scores the whole prompt), `top_logprobs_num`, `return_text_in_logprobs`, `return_hidden_states`,
        `lora_path` and `image_data`. Like `sampling_params`, each is one value for all prompts, or a list with one
        for each.

        With `stream`, the answer is an iterator with a result after each token, which holds everything so far and
        its `index` in the list. Its requests start with the iteration, and are aborted if it is abandoned.
        """
        requests = self.intake.requests(prompt, sampling_params, input_ids, **options)
        results = self.run(requests, stream=values.boolean("stream", stream))
        return results if stream else _in_order(results, is_batch(prompt, input_ids))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`. With `stream`, awaiting it gives an async iterator. Cancelling it aborts its requests."""
        with abandoned_on_exit():
            requests = await asyncio.to_thread(self.intake.requests, prompt, sampling_params, input_ids, **options)
        results = self.async_run(requests, stream=values.boolean("stream", stream))
        return results if stream else _in_order([result async for result in results], is_batch(prompt, input_ids))

    def run(self, requests: Sequence[Request], *, stream: bool = False) -> Generator[Result, None, None]:
        """Run requests from `intake`, and yield each result with its `index` as soon as it is there."""
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        with _Call(self._loop, self.tokenizer, requests) as call:
            call.start(updates.put, stream)
            while call.unfinished:
                yield call.result(updates.get())

    async def async_run(self, requests: Sequence[Request], *, stream: bool = False) -> AsyncGenerator[Result, None]:
        updates: asyncio.Queue[Update] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            with suppress(RuntimeError):  # the event loop has closed, and nobody is listening
                event_loop.call_soon_threadsafe(updates.put_nowait, update)

        with _Call(self._loop, self.tokenizer, requests) as call:
            call.start(deliver, stream)
            while call.unfinished:
                yield call.result(await updates.get())

    def warm_up(self) -> None:
        """Load now what the first chat, grammar and image need. Later, that would pause the running requests."""
        with suppress(InputError):  # a model that cannot do them says so when it is asked to
            self.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        with suppress(InputError):
            self.intake.grammars.tokens()
        self.sight.warm_up()

    def flush_cache(self) -> None:
        """Forget every cached prefix. Running requests go on."""
        self._loop.flush_cache()

    def stats(self) -> Stats:
        """The queue and the cache, between two steps. Raises `EngineError` if the engine has stopped."""
        return self._loop.stats()

    def check(self) -> None:
        """Raise `EngineError` if the engine has stopped. It never waits."""
        self._loop.check()

    def shutdown(self) -> None:
        """Fail the open requests and end every rank. Safe to call twice."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class _Call:
    """The requests of one call, seen from the caller's side. Leaving it aborts those that have not finished."""

    def __init__(self, loop: Loop, tokenizer: Tokenizer, requests: Sequence[Request]) -> None:
        self.unfinished = {index: Transcript(request, tokenizer) for index, request in enumerate(requests)}
        self._loop = loop
        self._requests = requests

    def start(self, deliver: Callable[[Update], None], stream: bool) -> None:
        def listen(index: int, request: Request) -> None:
            deliver((index, request.completion_tokens, request.finish))

        for index, request in enumerate(self._requests):
            request.streams, request.listener = stream, partial(listen, index)
        self._loop.submit(self._requests)

    def result(self, update: Update) -> Result:
        index, tokens, finish = update
        if finish and finish["type"] == "abort":
            self._loop.check()
        transcript = self.unfinished.pop(index) if finish else self.unfinished[index]
        return transcript.result(tokens, finish) | {"index": index}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.unfinished:
            self._loop.abort([self._requests[index] for index in self.unfinished])


def _in_order(results: Iterable[Result], batch: bool) -> Result | list[Result]:
    by_index = {result.pop("index"): result for result in results}
    ordered = [by_index[index] for index in range(len(by_index))]
    return ordered if batch or len(ordered) > 1 else ordered[0]


def _settings(model_path: str | os.PathLike[str], flags: dict[str, Any]) -> Settings:
    settings = (auto_settings if flags.get("auto_layout") is True else Settings.from_flags)(model_path, **flags)
    if settings.trace:
        from seamline.stream.timeline import start_timeline  # only here, since it imports PyTorch

        return replace(settings, trace=start_timeline(settings.trace))
    return settings


def _meter(deployment: Deployment) -> Meter:
    settings, draft = deployment.job.settings, deployment.draft
    traffic = [Traffic(deployment.decoder, deployment.plan, precision_of(settings, deployment.config))]
    if draft:
        traffic.append(Traffic(draft.draft.decoder, draft.plan, precision_of(settings, draft.config)))
    return lambda descriptor: traffic[descriptor.draft].of(descriptor)


def _drafting(deployment: Deployment) -> Drafting | None:
    settings, sizes, model = deployment.job.settings, deployment.job.sizes, deployment.draft_model
    if not settings.speculative_algorithm:
        return None
    steps = settings.speculative_num_steps or (MODEL_STEPS if model else LOOKUP_STEPS)
    return Drafting(steps, sizes.rows, model, deployment.decoder.scans, sizes.running + sizes.snapshots)


def _scheduler(deployment: Deployment) -> Scheduler:
    settings, sizes, layers = deployment.job.settings, deployment.job.sizes, deployment.decoder.layers
    reuse = not settings.disable_radix_cache and (sizes.snapshots > 0 or not deployment.decoder.recurrent)

    def group() -> DPGroup:
        snapshots = Snapshots(range(sizes.running, sizes.running + sizes.snapshots)) if sizes.snapshots else None
        pool = PagePool(sizes.pages, reuse_prefixes=reuse, snapshots=snapshots)
        return DPGroup(pool, sizes.running, exact=settings.layout.exact, drafting=_drafting(deployment))

    groups = [group() for _ in range(settings.layout.attn_dp_size)]
    stride = settings.split_prefill_layers
    runs = [(first, min(first + stride, layers)) for first in range(0, layers, stride)] if stride else []
    return Scheduler(groups, Pace(sizes.rows, settings.layout.pp_size, runs))
