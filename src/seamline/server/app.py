"""The routes."""

import time
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import PlainTextResponse

from seamline.engine.settings import adapter_paths
from seamline.flags import shown_flags
from seamline.server.bodies import JsonRoute
from seamline.server.chat import Chats
from seamline.server.completions import Completions
from seamline.server.fields import Json
from seamline.server.gate import Gate
from seamline.server.generate import generate_call
from seamline.server.refusals import answer_failures, documented
from seamline.server.schemas import ChatRequest, CompletionRequest, GenerateRequest
from seamline.server.service import Service

_REPLY: dict[int | str, Json] = {
    200: {"description": "The whole reply, or with `stream` its events.", "content": {"text/event-stream": {}}}
}
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def create_app(service: Service, plan: Json) -> FastAPI:
    """`plan` is spelled as `seamline plan --json` spells it."""
    # The interactive pages would load their scripts from other sites.
    app = FastAPI(
        title="Seamline",
        version=version("seamline"),
        docs_url=None,
        redoc_url=None,
        responses=documented(401, 403, 503),
    )
    app.state.most_body_bytes, app.state.client_timeout = service.most_body_bytes, service.options.client_timeout
    app.add_middleware(Gate, options=service.options, metrics=service.metrics)
    answer_failures(app)
    app.include_router(_generating(service))
    app.include_router(_describing(service, plan))
    app.include_router(_operating(service))
    return app


def _generating(service: Service) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, responses=_REPLY | documented(400, 404, 408, 413, 422, 429))
    completions, chats = Completions(service), Chats(service)

    @router.post("/v1/completions")
    async def complete(body: CompletionRequest) -> Response:
        """Complete one prompt or several, as OpenAI's route does."""
        return service.reply(partial(completions.call, body), stream=body.stream)

    @router.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        """Write the assistant's next turn, as OpenAI's route does."""
        return service.reply(partial(chats.call, body), stream=body.stream, with_images=bool(body.images))

    @router.post("/generate")
    async def generate(body: GenerateRequest) -> Response:
        """Call `Engine.generate`, as SGLang's route does."""
        return service.reply(
            partial(generate_call, service, body), stream=body.stream, with_images=bool(body.image_data)
        )

    return router


def _describing(service: Service, plan: Json) -> APIRouter:
    router, name, job = APIRouter(), service.model_name, service.engine.deployment.job
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "seamline",
        "root": job.settings.model_path,
        "max_model_len": service.context,
    }
    cards = {name: card} | {
        adapter: card | {"id": adapter, "root": path, "parent": name}
        for adapter, path in adapter_paths(job.settings).items()
    }
    flags: dict[str, Any] = {"model_path": job.settings.model_path, "arithmetic": job.arithmetic}
    for owner in (job.settings, job.settings.layout, service.options):
        flags |= shown_flags(owner)
    flags |= {"served_model_name": name, "context_length": service.context, "max_body_bytes": service.most_body_bytes}

    @router.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @router.get("/v1/models/{model:path}", responses=documented(400, 404, 422))
    async def model(model: str) -> Json:
        if (found := service.names.adapter_in(model) or model) not in cards:
            raise service.names.unknown()
        return cards[found]

    @router.get("/get_server_info", include_in_schema=False)  # its older name
    @router.get("/server_info")
    def server_info() -> Json:
        """The flags as resolved, the plan, and the queue and cache as they stand."""
        return flags | {"version": version("seamline"), "plan": plan, "stats": asdict(service.engine.stats())}

    @router.get("/get_model_info", include_in_schema=False)
    @router.get("/model_info")
    async def model_info() -> Json:
        path = job.settings.model_path
        return {"model_path": path, "tokenizer_path": path, "served_model_name": name, "is_generation": True}

    return router


def _operating(service: Service) -> APIRouter:
    """Routes that wait for the engine's loop are plain functions, which FastAPI runs on threads."""
    router, engine = APIRouter(), service.engine

    @router.get("/health", response_class=PlainTextResponse)
    async def health() -> str:
        """200 while every rank lives. It never waits, however long the queue."""
        engine.check()
        return "ok\n"

    @router.get("/health_generate", responses=documented(429))
    async def health_generate() -> Response:
        """Run one token through the ranks."""
        body = GenerateRequest(input_ids=[0], sampling_params={"max_new_tokens": 1, "sampling_seed": 0})
        return service.reply(partial(generate_call, service, body), stream=False)

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        return Response(service.metrics.text(), media_type=_PROMETHEUS)

    @router.get("/flush_cache", response_class=PlainTextResponse)  # SGLang takes both
    @router.post("/flush_cache", response_class=PlainTextResponse)
    def flush_cache() -> str:
        """Forget every cached prefix. Running requests go on."""
        engine.flush_cache()
        return "Cache flushed.\n"

    return router
