"""Every way a request can fail, as a status and OpenAI's error body."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from seamline.errors import ContextLengthError, EngineError, InputError
from seamline.server.fields import first_complaint

FAILURES = (HTTPException, RequestValidationError, InputError, EngineError)
MOST_MESSAGE_CHARACTERS = 4000  # a message may quote the request

_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "foreign_site",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    422: "generation_failed",
    429: "queue_full",
    503: "engine_stopped",
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:MOST_MESSAGE_CHARACTERS], headers)
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        error = Error(message=self.detail, type=kind, param=self.param, code=self.code or _CODES[self.status_code])
        return ErrorBody(error=error).model_dump()


def refusal_for(error: Exception) -> Refusal:
    """`error` is one of `FAILURES`."""
    match error:
        case Refusal():
            return error
        case HTTPException():  # from routing: no such path, or not by this method
            message = f"{error.detail}. GET /openapi.json lists the routes."
            return Refusal(error.status_code, message, headers=error.headers)
        case RequestValidationError():
            first = error.errors()[0]
            message, field = first_complaint(first, first["loc"][1:])  # the path starts with "body"
            return Refusal(400, message, param=field or None)
        case ContextLengthError():
            return Refusal(400, str(error), code="context_length_exceeded")
    return Refusal(400 if isinstance(error, InputError) else 503, str(error))


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """These failures, for a route's OpenAPI description."""
    return {status: {"model": ErrorBody, "description": _CODES[status].replace("_", " ")} for status in statuses}


def answer_failures(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> JSONResponse:
        refusal = refusal_for(error)
        response = JSONResponse(refusal.body, refusal.status_code, refusal.headers)
        if refusal.status_code == 405 and (methods := app.openapi()["paths"].get(request.scope["path"])):
            response.headers["Allow"] = ", ".join(sorted(methods)).upper()  # the router names only one route's
        return response

    for kind in FAILURES:
        app.add_exception_handler(kind, answer)
