"""What all generating routes share: they admit a request within the limits and the queue, and then run it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial

from fastapi import Response
from starlette.types import Send

from seamline.engine.engine import Engine
from seamline.engine.requests.request import Request
from seamline.engine.settings import adapter_paths
from seamline.errors import ContextLengthError, InputError
from seamline.server.connections import crowded_refusal, most_open_requests
from seamline.server.fields import Json
from seamline.server.generation_config import model_defaults
from seamline.server.metrics import Metrics
from seamline.server.names import Names
from seamline.server.options import Options
from seamline.server.refusals import Refusal
from seamline.server.replies import Format, Reply, send_events, whole_reply
from seamline.vision.cancellation import abandoned_on_exit

MOST_COMPLETIONS = 1024  # in one request: its prompts times `n`
MOST_LOGPROBS = 1 << 22  # that one request could be owed; they take about a gigabyte
OPENAI_TOP_LOGPROBS = 20  # one completion may fill any context with so many, whatever that limit says
MOST_HIDDEN_NUMBERS = 1 << 26  # likewise; they take about three
MOST_IMAGES = 512  # in one request
MOST_CHARACTERS_A_TOKEN = 32  # text has about four
BODY_BYTES, IMAGE_BODY_BYTES = 8 << 20, 64 << 20
IMAGE_THREADS = 16  # requests wait on these for their turn at the vision tower, and so hold up none without images


@dataclass(frozen=True)
class Call:
    requests: list[Request]
    format: Format


class Service:
    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine = engine
        self.options = options
        settings = engine.deployment.job.settings
        self.model_name = options.served_model_name or settings.model_path
        self.names = Names(self.model_name, list(adapter_paths(settings)), settings.enable_lora, settings.model_path)
        self.most_body_bytes = options.max_body_bytes or (
            IMAGE_BODY_BYTES if engine.image_inputs.usable else BODY_BYTES
        )
        self.context = engine.parser.context
        self.sampling_defaults: Json = {}
        if options.sampling_defaults == "model":
            config, vocabulary = engine.deployment.config, engine.deployment.decoder.vocabulary
            self.sampling_defaults = model_defaults(config.generation, vocabulary, self.context, config.eos_ids)
        self.metrics = Metrics(engine, self.model_name)
        self._open: dict[int, Sequence[Request]] = {}
        self._preparing = 0
        self._image_threads = ThreadPoolExecutor(IMAGE_THREADS)

    def reply(self, prepare: Callable[[], Call], *, stream: bool | None, with_images: bool = False) -> Response:
        """`prepare` tokenises, compiles grammars and encodes images, so it runs on another thread."""
        return Reply(partial(self._answer, prepare, self._image_threads if with_images else None, bool(stream)))

    def check_images(self, images: int) -> None:
        if images:
            self.engine.image_inputs.require()
        if images > MOST_IMAGES:
            raise InputError(f"The request has {images} images. Send at most {MOST_IMAGES}.")

    def check_size(self, completions: int, characters: int) -> None:
        """Refuse at a glance what would take seconds and gigabytes to tokenise, only to be refused then."""
        if completions > MOST_COMPLETIONS:
            raise InputError(
                f"The request asks for {completions} completions (prompts times n). Ask for at most {MOST_COMPLETIONS}."
            )
        if characters > MOST_CHARACTERS_A_TOKEN * self.context:
            raise ContextLengthError.beyond(
                self.context,
                f"A prompt of {characters} characters cannot fit it. "
                "Shorten the prompt, or raise --context-length and --max-total-tokens.",
            )

    def check_room(self) -> None:
        self.engine.check()
        if len(self._open) + self._preparing >= most_open_requests():
            raise crowded_refusal()
        most = self.options.max_queued_requests
        waiting = sum(one.cached_tokens is None and not one.finish for call in self._open.values() for one in call)
        if (waiting := waiting + self._preparing) >= most:
            message = f"The queue is full: {waiting} completions wait, and --max-queued-requests is {most}. Try again."
            raise Refusal(429, message, headers={"Retry-After": "1"})

    async def _answer(
        self, prepare: Callable[[], Call], threads: Executor | None, stream: bool, send: Send
    ) -> Response | None:
        """Send a stream, or return a whole reply. Cancelling this aborts the completions."""
        arrived_at = time.monotonic()
        self.check_room()
        self._preparing += 1
        try:
            with abandoned_on_exit():
                call = await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, prepare)
        finally:
            self._preparing -= 1
        _fit_logprobs(call.requests, max(MOST_LOGPROBS, (1 + OPENAI_TOP_LOGPROBS) * self.context))
        _check_hidden_states(call.requests, self.engine.deployment.decoder.tapped)
        self.check_room()  # others may have come in since
        self._open[id(call)] = call.requests
        try:
            async with aclosing(self.engine.async_run(call.requests, stream=stream, incremental=True)) as results:
                if not stream:
                    return await whole_reply(call.format, results)
                await send_events(call.format, results, send)
                return None
        finally:
            del self._open[id(call)]
            self.metrics.note_completions(call.requests, arrived_at)


def _fit_logprobs(requests: Sequence[Request], most: int) -> None:
    """Prompts, lengths, `n` and top logprobs each have a limit, but it is their product that fills memory.

    A completion that set no length would fill the context. It is given the length that this limit leaves instead.
    """
    scored = [(one, one.logprobs.start, 1 + one.logprobs.top) for one in requests if one.logprobs]
    unbounded = {one for one, _, _ in scored if one.params.default_new_tokens == math.inf}
    if unbounded:
        fixed = sum(
            (one.prompt_tokens - start + (0 if one in unbounded else one.max_new_tokens)) * each
            for one, start, each in scored
        )
        room = (most - fixed) // sum(each for one, _, each in scored if one in unbounded)
        for one in unbounded:
            one.max_new_tokens = min(one.max_new_tokens, max(room, one.params.min_new_tokens, 1))
    entries = sum((one.prompt_tokens - start + one.max_new_tokens) * each for one, start, each in scored)
    if entries > most:
        raise InputError(
            f"The reply could hold {entries} logprobs, and the most is {most}. "
            "Ask for fewer completions, tokens or top logprobs."
        )


def _check_hidden_states(requests: Sequence[Request], width: int) -> None:
    numbers = width * sum(
        (one.prompt_tokens + one.max_new_tokens) * len(one.hidden_states.taps) for one in requests if one.hidden_states
    )
    if numbers > MOST_HIDDEN_NUMBERS:
        raise InputError(
            f"The reply could hold {numbers} numbers of hidden states, and the most is {MOST_HIDDEN_NUMBERS}. "
            "Ask for fewer completions, tokens or layers."
        )
