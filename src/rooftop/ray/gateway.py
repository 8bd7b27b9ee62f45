"""Takes the requests on this machine, under the server's own guards, and hands each to a replica.

Ray's proxy reads no body, so it could not tell a request's conversation.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import ray
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ..serve.app import Guarded, report_metrics
from ..serve.errors import ApiError
from ..serve.metrics import Metrics
from ..serve.settings import Settings
from ..serve.streaming import request_body
from .sessions import Sessions

ANSWER_SECONDS = 10  # for /health and /metrics, which would wait for as long as no replica runs
COUNTED_HERE = ("rooftop_responses", "rooftop_timeouts")

logger = logging.getLogger("rooftop")


class Gateway(Guarded):
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self._replicas, self._sessions = replicas, Sessions()
        routes = [Route("/health", self._check_health), Route("/metrics", self._report_metrics)]
        super().__init__(settings, Metrics(engine=None))
        self.guard(Router(routes, redirect_slashes=False, default=self._forward))

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.admission.check_open()
        async with request_body(scope, receive, self.admission) as body:
            session = self._sessions.of_request(body, Request(scope).headers.get("x-session-id"))
            replica = self._replicas.options(stream=True, session_id=session)
            response = replica.exchange.remote(scope["method"], scope["path"], body)
            lacks_id = scope["path"] == "/v1/responses"
            try:
                with _losing_replicas():
                    async for messages in response:
                        for message in messages:
                            if lacks_id and message.get("body"):
                                self._sessions.remember(session, message["body"])
                                lacks_id = False
                            await send(message)
            except BaseException:
                response.cancel()
                raise

    async def _check_health(self, request: Request) -> Response:
        """Is healthy while any replica is, since Ray replaces the others."""
        self.admission.check_open()
        await self._ask_all("check_health")
        return Response('{"status":"ok"}', media_type="application/json")

    async def _report_metrics(self, request: Request) -> Response:
        registry = CollectorRegistry()
        registry.register(_Merged(self.metrics, await self._ask_all("metrics")))
        return report_metrics(request, registry)

    async def _ask_all(self, method: str) -> list[Any]:
        with _losing_replicas():
            async with asyncio.timeout(ANSWER_SECONDS):
                results = await self._replicas.broadcast(method).results_async(
                    return_exceptions=True
                )
        if answers := [result for result in results if not isinstance(result, Exception)]:
            return answers
        raise ApiError(503, "no replica is healthy", code="replica_lost")


@contextlib.contextmanager
def _losing_replicas() -> Iterator[None]:
    try:
        yield
    except (ray.exceptions.RayError, RayServeException, TimeoutError) as error:
        logger.error("A replica failed: %s: %s", type(error).__name__, error)
        raise ApiError(503, "a replica was lost; try again", code="replica_lost") from None


class _Merged(Collector):
    """Has the gateway's counts of responses, and each replica's other series under its label."""

    def __init__(self, own: Metrics, replicas: list[tuple[str, list[Metric]]]) -> None:
        self._own, self._replicas = own, replicas

    def collect(self) -> Iterator[Metric]:
        yield from (each for each in self._own.registry.collect() if each.name in COUNTED_HERE)
        merged: dict[str, Metric] = {}
        for replica, families in self._replicas:
            for each in (family for family in families if family.name not in COUNTED_HERE):
                into = merged.setdefault(
                    each.name, Metric(each.name, each.documentation, each.type)
                )
                label = {"replica": replica}
                into.samples += (s._replace(labels=s.labels | label) for s in each.samples)
        yield from merged.values()
