"""Reads a request's JSON within the server's limits, before anything else looks at it."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from seamline.server.refusals import Refusal

MOST_DEPTH = 64
MOST_CONTAINERS = 1 << 15  # building each takes a few microseconds, during which no stream moves

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)  # it never fails, so it takes linear time
_TOO_DEEP = f"The body's JSON is nested more than {MOST_DEPTH} deep. Flatten it."


class JsonRoute(APIRoute):
    """A route whose body is read and parsed here. FastAPI then validates it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        validate_and_answer = super().get_route_handler()

        async def handle(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"  # `curl -d` calls it a form
            state = request.app.state
            body = await _read(request, state.most_body_bytes, state.client_timeout)
            return await validate_and_answer(_Parsed(request, body, await asyncio.to_thread(parse, body)))

        return handle


def parse(body: bytes) -> dict[str, Any]:
    """Strict JSON, with no NaN and no lone surrogate. A file saved with a BOM or as UTF-16 reads like any other."""
    try:
        text = body.decode(json.detect_encoding(body))
        _check_breadth(text)
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise Refusal(400, _TOO_DEEP) from None
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object, in braces.")
    _check_depth(value)
    return value


class _Parsed(Request):
    def __init__(self, request: Request, body: bytes, value: dict[str, Any]) -> None:
        super().__init__(request.scope, request.receive)
        self._given = body, value

    async def body(self) -> bytes:
        return self._given[0]

    async def json(self) -> Any:
        return self._given[1]


async def _read(request: Request, most_bytes: int, seconds: float) -> bytes:
    def admit(size: int) -> None:
        if size > most_bytes:
            raise Refusal(413, f"The body is larger than {most_bytes} bytes. Send less, or raise --max-body-bytes.")

    admit(int(request.headers.get("content-length", 0)))  # uvicorn has checked that it is a number
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                admit(len(body))
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not arrive within --client-timeout ({seconds:g} s)."
        raise Refusal(408, message, headers={"Connection": "close"}) from None
    return bytes(body)


def _check_breadth(text: str) -> None:
    def too_many(text: str) -> bool:
        return text.count("[") + text.count("{") > MOST_CONTAINERS

    if too_many(text) and too_many(_STRING.sub("", text)):
        raise Refusal(400, f"The body has more than {MOST_CONTAINERS} arrays and objects. Send less at once.")


def _check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return
    raise Refusal(400, _TOO_DEEP)
