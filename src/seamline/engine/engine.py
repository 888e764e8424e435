"""The public `Engine`."""

import asyncio
import logging
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, Self

from seamline import values
from seamline.engine.cluster.torchrun import with_torchrun
from seamline.engine.progress import progress_bar
from seamline.engine.requests.image_inputs import ImageInputs
from seamline.engine.requests.output_builder import OutputBuilder, Result
from seamline.engine.requests.parser import RequestParser, is_batch
from seamline.engine.requests.request import FinishReason, Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.engine.scheduling.assembly import loop_for
from seamline.engine.scheduling.engine_loop import EngineLoop, Stats
from seamline.engine.supervision.launch import deploy, on_host_0, settings_for, start_workers
from seamline.errors import InputError
from seamline.threads import DaemonPool
from seamline.vision.cancellation import abandoned_on_exit

logger = logging.getLogger("seamline")

PREPARING_THREADS = 32  # on which `async_generate` tokenises, and waits for grammars and images

Update = tuple[int, int, FinishReason | None]  # a request's index in its call, its tokens of output, and its end


class Engine:
    """A model, loaded on its ranks. Any number of threads and event loops may use it at once.

    The flags are the command line's, with underscores: `Engine(model_path, tp_size=4, attn_dp_size=2)`. Bad input
    raises a `ValueError` before anything is queued, and the engine goes on. A dead rank raises `EngineError`.
    """

    def __init__(self, model_path: str | os.PathLike[str], **flags: Any) -> None:
        with self._starting(model_path, flags):
            pass

    @classmethod
    @contextmanager
    def starting(cls, model_path: str | os.PathLike[str], **flags: Any) -> Iterator[Self]:
        """An engine whose weights load when the block ends, so that whatever the block refuses costs no wait.

        Until then it has its `deployment`, `tokenizer` and `parser`, and can run nothing.
        """
        engine = cls.__new__(cls)
        with engine._starting(model_path, flags):
            yield engine

    @contextmanager
    def _starting(self, model_path: str | os.PathLike[str], flags: dict[str, Any]) -> Iterator[None]:
        settings = settings_for(model_path, with_torchrun(flags, os.environ))
        with progress_bar("Downloading", in_bytes=True) as report:
            deployment, host_group = deploy(settings, report)
        for note in deployment.notes:
            logger.warning("%s", note)
        with on_host_0(deployment.job, host_group):
            self.deployment = deployment
            self._loop = loop_for(deployment)
            self.tokenizer = Tokenizer(deployment.folder)
            self.image_inputs = ImageInputs(deployment, self._loop.check)
            self.parser = RequestParser(deployment, self.tokenizer, self.image_inputs, self._loop.check)
            self._preparers = DaemonPool(PREPARING_THREADS, "seamline-prepare")
            yield
            with progress_bar("Loading") as report:
                self._loop.start(start_workers(deployment.job, report, host_group))
        weakref.finalize(self, self._loop.close)  # also runs when the interpreter exits

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        incremental_streaming_output: bool = False,
        **options: Any,
    ) -> Any:
        """Complete one prompt, which gives one result, or a list of them, which gives a list: `n` results a prompt.

        A result has `text`, `output_ids` and `meta_info`. The options are `return_logprob`, `logprob_start_len`
        (0 scores the whole prompt), `top_logprobs_num`, `return_text_in_logprobs`, `return_hidden_states`,
        `lora_path`, `image_data` and `add_special_tokens`. Like `sampling_params`, each is one value for all prompts,
        or a list with one for each.

        With `stream`, the answer is an iterator with a result after each token, which has its `index` in the list.
        It holds everything so far, or with `incremental_streaming_output` only what is new. Its requests start with
        the iteration, and are aborted if it is abandoned.
        """
        requests = self.parser.requests(prompt, sampling_params, input_ids, **options)
        incremental = values.BOOLEAN.check("incremental_streaming_output", incremental_streaming_output)
        results = self.run(requests, stream=values.BOOLEAN.check("stream", stream), incremental=incremental)
        return results if stream else _in_order(results, is_batch(prompt, input_ids))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        incremental_streaming_output: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`. With `stream`, awaiting it gives an async iterator. Cancelling it aborts its requests."""
        self.check()  # in a forked child, the pool's threads are gone
        prepare = partial(self.parser.requests, prompt, sampling_params, input_ids, **options)
        with abandoned_on_exit():
            requests = await asyncio.wrap_future(self._preparers.submit(copy_context().run, prepare))
        incremental = values.BOOLEAN.check("incremental_streaming_output", incremental_streaming_output)
        results = self.async_run(requests, stream=values.BOOLEAN.check("stream", stream), incremental=incremental)
        return results if stream else _in_order([result async for result in results], is_batch(prompt, input_ids))

    def run(
        self,
        requests: Iterable[Request],
        *,
        stream: bool = False,
        incremental: bool = False,
        most_open: int | None = None,
    ) -> Generator[Result, None, None]:
        """Run requests from `parser`, and yield each result with its `index` as soon as it is there.

        With `most_open`, a request is taken from the iterable only while fewer than that await their last result.
        """
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        untaken = iter(requests)
        with _Call(self._loop, self.tokenizer, updates.put, stream, incremental) as call:
            call.start(list(islice(untaken, most_open)))
            while call.unfinished:
                yield call.result(updates.get())
                if most_open and (more := list(islice(untaken, most_open - len(call.unfinished)))):
                    call.start(more)

    async def async_run(
        self, requests: Sequence[Request], *, stream: bool = False, incremental: bool = False
    ) -> AsyncGenerator[Result, None]:
        updates: asyncio.Queue[Update] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            with suppress(RuntimeError):  # the event loop has closed, and nobody is listening
                event_loop.call_soon_threadsafe(updates.put_nowait, update)

        with _Call(self._loop, self.tokenizer, deliver, stream, incremental) as call:
            call.start(requests)
            while call.unfinished:
                yield call.result(await updates.get())

    def warm_up(self) -> None:
        """Load now what the first chat, grammar and image need. Later, that would pause the running requests."""
        with suppress(InputError):  # a model that cannot do them says so when it is asked to
            self.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        with suppress(InputError):
            self.parser.grammars.tokens()
        self.image_inputs.warm_up()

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
        self.tokenizer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class _Call:
    """The requests of one call, seen from the caller's side. Leaving it aborts those that have not finished."""

    def __init__(
        self, loop: EngineLoop, tokenizer: Tokenizer, deliver: Callable[[Update], None], stream: bool, incremental: bool
    ) -> None:
        self.unfinished: dict[int, OutputBuilder] = {}
        self._loop = loop
        self._tokenizer = tokenizer
        self._deliver = deliver
        self._stream, self._incremental = stream, incremental
        self._started = 0

    def start(self, requests: Sequence[Request]) -> None:
        deliver = self._deliver

        def listen(index: int, request: Request) -> None:
            deliver((index, request.completion_tokens, request.finish))

        for index, request in enumerate(requests, self._started):
            self.unfinished[index] = OutputBuilder(request, self._tokenizer, incremental=self._incremental)
            request.streams, request.listener = self._stream, partial(listen, index)
        self._started += len(requests)
        self._loop.submit(requests)

    def result(self, update: Update) -> Result:
        index, tokens, finish = update
        if finish and finish["type"] == "abort":
            self._loop.check()
        output = self.unfinished.pop(index) if finish else self.unfinished[index]
        return output.result(tokens, finish) | {"index": index}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.unfinished:
            self._loop.abort([output.request for output in self.unfinished.values()])


def _in_order(results: Iterable[Result], batch: bool) -> Result | list[Result]:
    by_index = {result.pop("index"): result for result in results}
    ordered = [by_index[index] for index in range(len(by_index))]
    return ordered if batch or len(ordered) > 1 else ordered[0]
