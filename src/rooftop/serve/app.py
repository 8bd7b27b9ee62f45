"""The routes."""

import asyncio
import time
from collections.abc import Callable

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..engine.core import Core
from .errors import ApiError
from .gate import Gate, read_body
from .inbox import Inbox
from .jobs import Intake, Job
from .reply import Reply
from .settings import Settings
from .traffic import Traffic
from .wire import Json, to_json


def create_app(core: Core, settings: Settings, traffic: Traffic) -> ASGIApp:
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _explain)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)  # type: ignore[arg-type]
    intake = Intake(core, settings)
    model = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rooftop",
        "max_model_len": core.capacity.context,
    }

    async def generate(request: Request, prepare: Callable[[bytes, Inbox], Job]) -> Response:
        start = time.perf_counter()
        body = await read_body(request)
        traffic.check_room(1)  # before the cost of tokenising
        job = await asyncio.to_thread(prepare, body, Inbox(asyncio.get_running_loop()))
        return Reply(job, traffic, start)

    async def convert(request: Request, work: Callable[[bytes], Json]) -> Response:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: _json(work(body)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, intake.chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, intake.completion)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        intake.check_model(name)
        return _json(model)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await convert(request, intake.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await convert(request, intake.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = intake.tokenizer
        return _json({**tokenizer.named_tokens, "chat_template": tokenizer.template or None})

    @app.get("/health")
    async def health() -> Response:
        await traffic.check_health()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        report = prometheus_client.generate_latest(traffic.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return Gate(app, settings.api_key, traffic.metrics)


def _json(fields: Json) -> Response:
    return Response(to_json(fields), media_type="application/json")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's 404 and 405
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.120}"
        )
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log says why")
    return error.response()
