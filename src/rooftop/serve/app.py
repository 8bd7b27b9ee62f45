"""The routes."""

from functools import partial

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ..engine import Engine
from .admission import Admission, Health
from .anthropic import reply as anthropic
from .anthropic.request import count_tokens, read_message
from .errors import ApiError
from .jobs import ServedModel
from .metrics import Metrics
from .middleware import guarded
from .openai.chat import read_chat
from .openai.common import describe_model, error_json
from .openai.completions import read_completion
from .openai.responses.request import read_response
from .openai.responses.store import Store
from .settings import Settings
from .streaming import Read, Runner
from .tokenize import TokenizerRoutes, tokenize
from .wire import Json, to_json

MESSAGES = "/v1/messages"


class Guarded:
    """This is an ASGI application whose routes lie behind the checks that every request passes."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics, self.admission = settings, metrics, Admission(settings)

    def guard(self, router: Router) -> None:
        self._app = guarded(router, self.settings, self.admission, self.metrics, _error_json)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with which the router raises its errors, and does not answer itself
        await self._app(scope, receive, send)


class App(Guarded):
    """This is the ASGI application over one engine, which must outlive it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        super().__init__(settings, Metrics(engine))
        self._model, self.health = ServedModel(engine, settings.name), Health(engine)
        self._description = describe_model(self._model)
        self._tokenizer = TokenizerRoutes(self._model, self.admission)
        runner = Runner(engine, self.admission, self.health, self.metrics)

        def generating(path: str, read: Read) -> Route:
            return _post(path, partial(runner.serve, read))

        routes = [
            generating("/v1/chat/completions", partial(read_chat, self._model)),
            generating("/v1/completions", partial(read_completion, self._model)),
            generating("/v1/responses", partial(read_response, self._model, Store())),
            generating(MESSAGES, partial(read_message, self._model)),
            _post(f"{MESSAGES}/count_tokens", self._tokenizer.counting(count_tokens)),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            _post("/tokenize", self._tokenizer.counting(tokenize)),
            _post("/detokenize", self._tokenizer.detokenize),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/health", self._check_health),
            Route("/metrics", self._report_metrics),
        ]
        self.guard(Router(routes, redirect_slashes=False))

    async def _models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._description]})

    async def _one_model(self, request: Request) -> Response:
        self._model.check_name(request.path_params["name"])
        return _json(self._description)

    async def _tokenizer_info(self, request: Request) -> Response:
        return _json(self._tokenizer.info())

    async def _check_health(self, request: Request) -> Response:
        self.admission.check_open()
        await self.health.check()
        return _json({"status": "ok"})

    async def _report_metrics(self, request: Request) -> Response:
        return report_metrics(request, self.metrics.registry)


def report_metrics(request: Request, registry: CollectorRegistry) -> Response:
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(registry), media_type=content_type)


class _Endpoint:
    """Marks an ASGI function as one, since Starlette takes a function for a handler of requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _post(path: str, app: ASGIApp) -> Route:
    return Route(path, _Endpoint(app), methods=["POST"])


def _error_json(path: str, error: ApiError) -> str:
    return anthropic.error_json(error) if path.startswith(MESSAGES) else error_json(error)


def _json(fields: Json) -> Response:
    return Response(to_json(fields), media_type="application/json")
