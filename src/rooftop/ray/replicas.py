"""The server's app as a deployment of Ray Serve, which places, watches and restarts it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import Message

from ..serve.app import App
from ..serve.server import SPARE_CONNECTIONS, warm_up
from ..serve.settings import Settings
from .cluster import Engines

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class Replica:
    def __init__(self, engines: Engines, settings: Settings) -> None:
        self._app = App(engine := engines.load(), settings)
        warm_up(engine)

    async def exchange(self, method: str, path: str, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields all of the response's ASGI messages that are ready, since each yield is costly."""
        headers = [(b"content-length", b"%d" % len(body))]
        scope = {"type": "http", "method": method, "path": path, "headers": headers}
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while (first := await sent.get()) is not None:
                messages = [first, *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield list(filter(None, messages))
                if messages[-1] is None:
                    break
            await task
        finally:
            task.cancel()

    async def check_health(self) -> None:
        """Raises if the engine has failed, for which Ray replaces the replica."""
        await self._app.health.check()

    async def metrics(self) -> tuple[str, list[Any]]:
        name = serve.get_replica_context().replica_id.unique_id
        return name, list(self._app.metrics.registry.collect())


@contextlib.contextmanager
def deployed(engines: Engines, settings: Settings, name: str) -> Iterator[DeploymentHandle]:
    """Runs the replicas as the application `name`, for the length of a block."""
    deployment = serve.deployment(
        Replica,
        num_replicas=engines.count,
        ray_actor_options=engines.resources,
        # The app refuses what its queue cannot take. Ray would send that to the wrong replica.
        max_ongoing_requests=settings.max_queue + SPARE_CONNECTIONS,
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTER, request_router_kwargs={"num_fallback_replicas": 0}
        ),
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    own = Settings(name=settings.name, max_queue=settings.max_queue)  # the key stays here
    serve.start(proxy_location="Disabled")  # or it would listen on every node
    try:
        yield _started(deployment.bind(engines, own), name)
    finally:
        serve.delete(name)


def _started(application: serve.Application, name: str) -> DeploymentHandle:
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:  # which names no cause
        status = serve.status().applications.get(name)
        causes = [each.message.strip() for each in status.deployments.values()] if status else []
        raise RuntimeError("\n".join([str(error), *causes])) from None
