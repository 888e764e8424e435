"""A reply on the wire: whole or as server-sent events, and worked on only while its client is there."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from seamline.engine.requests.output_builder import Result
from seamline.server.refusals import FAILURES, refusal_for

# A stream with a backlog never has to wait, so it gives way to the others after so much.
TOKENS_A_TURN, BYTES_A_TURN = 8, 1 << 16

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


class Format(Protocol):
    """How a route spells the engine's results, each of which holds only what is new.

    Either `whole` is called, or the other two.
    """

    def whole(self, results: list[Result]) -> object: ...

    def events(self, result: Result) -> Iterable[object]: ...

    def last_events(self) -> Iterable[object]: ...


class Reply(Response):
    """Does its work only while the client is there. Starlette by itself would notice at the next write, if ever."""

    def __init__(self, answer: Callable[[Send], Coroutine[Any, Any, Response | None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            abandoned = work.cancel()
        if not abandoned and (whole := work.result()):
            await whole(scope, receive, send)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def whole_reply(format: Format, results: AsyncIterator[Result]) -> Response:
    ended = sorted([result async for result in results], key=lambda result: result["index"])
    body = await asyncio.to_thread(lambda: _encode(format.whole(ended)))
    return Response(body, media_type="application/json")


async def send_events(format: Format, results: AsyncIterator[Result], send: Send) -> None:
    """Server-sent events, framed as OpenAI's are. A failure is one more event, since the status has gone out."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    tokens = sent = 0  # since it last gave way
    try:
        async for result in results:
            if body := _framed(format.events(result)):
                await send({"type": "http.response.body", "body": body, "more_body": True})
            tokens, sent = tokens + 1, sent + len(body)
            if tokens >= TOKENS_A_TURN or sent >= BYTES_A_TURN:
                tokens = sent = 0
                await asyncio.sleep(0)
        last = format.last_events()
    except FAILURES as error:
        last = [refusal_for(error).body]
    await send({"type": "http.response.body", "body": _framed(last) + b"data: [DONE]\n\n"})


def _framed(events: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(event) for event in events])
