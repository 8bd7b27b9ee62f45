"""`rooftop serve`."""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ..engine.capacity import DEFAULT_SEQUENCES
from ..engine.options import DEFAULT_DRAFTER
from ..serve import require_extra
from ..serve.settings import DEFAULT_CLIENT_TIMEOUT, DEFAULT_GRACE_SECONDS, DEFAULT_QUEUE, Settings
from .options import (
    Adapter,
    ChatTemplate,
    Device,
    Drafter,
    FormatOption,
    MaxSequences,
    PoolTokens,
    Ray,
    Replicas,
    Revision,
    check_replicas,
    for_cluster,
    open_engine,
)
from .terminal import note

if TYPE_CHECKING:
    from ..serve.app import Guarded

STANDARD_ERROR = 2


def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id or a checkpoint's folder.")] = None,
    named_model: Annotated[str | None, Option("--model", "-m", help="The same as MODEL.")] = None,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Every route but /health then needs it. Default: $ROOFTOP_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web origin whose pages may use it, or *. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name by which clients reach it, or *. May be repeated.")
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", "--served-model-name", help="What clients call it. Default: MODEL."),
    ] = None,
    revision: Revision = None,
    adapter: Adapter = None,
    chat_template: ChatTemplate = None,
    max_context: Annotated[
        int | None,
        Option("--max-context", "--max-model-len", help="The most tokens of a sequence."),
    ] = None,
    kv_tokens: PoolTokens = None,
    max_sequences: MaxSequences = DEFAULT_SEQUENCES,
    prefix_cache: Annotated[bool, Option(help="Reuse the KV of prompts that start alike.")] = True,
    weight_format: FormatOption = "auto",
    drafter: Drafter = DEFAULT_DRAFTER,
    max_queue: Annotated[
        int, Option(min=1, help="Sequences, running or waiting, before requests get 429.")
    ] = DEFAULT_QUEUE,
    client_timeout: Annotated[
        int, Option(min=1, help="Seconds for which a client may stall a read or a write.")
    ] = DEFAULT_CLIENT_TIMEOUT,
    grace: Annotated[
        int, Option(min=0, help="Seconds that open requests get after SIGTERM or Ctrl-C.")
    ] = DEFAULT_GRACE_SECONDS,
    request_log: Annotated[bool, Option(help="Write a line for each request.")] = True,
    device: Device = None,
    ray: Ray = None,
    replicas: Replicas = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    if (model is None) == (named_model is None):
        raise typer.BadParameter("give it once, by itself or after --model", param_hint="MODEL")
    model = model or named_model or ""
    settings = Settings(
        name=name or model,
        # Typer's own `envvar` would take an empty variable for one that is not set.
        api_key=os.environ.get("ROOFTOP_API_KEY") if api_key is None else api_key,
        allowed_origins=allow_origin or (),
        allowed_hosts=allow_host or (),
        max_queue=max_queue,
        client_timeout=client_timeout,
        grace_seconds=grace,
    )
    check_replicas(ray, replicas)
    require_extra()
    from ..serve.log import writing_to
    from ..serve.server import Server, allow_connections, bind, url_of

    loading = {
        "revision": revision,
        "adapter": adapter,
        "chat_template": chat_template,
        "device": device,
        "max_context": max_context,
        "weight_format": weight_format,
        "drafter": drafter,
        "kv_tokens": "max" if kv_tokens is None else kv_tokens,
        "prefix_cache": prefix_cache,
        "max_sequences": max_sequences,
    }
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))  # first, since loading can take minutes
        log = stack.enter_context(writing_to(STANDARD_ERROR)) if request_log else None
        settings = replace(settings, host=host, address=listener.getsockname()[0], log=log)
        if ray is None:
            opening = _on_engine(model, loading, settings)
        else:
            opening = _on_cluster(ray, for_cluster(model, loading), replicas, settings, listener)
        app, executor = stack.enter_context(opening)
        server = Server(app)
        gc.freeze()  # a full collection over PyTorch's objects would stall every stream
        # Once it has shut down, uvicorn passes the signal on to the handler from before.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit(0))
        allow_connections(app.settings)
        listener.listen(server.config.backlog)
        note(f"Serving {settings.name} at {url_of(listener)}/v1 [{executor}]")
        server.run([listener])


@contextlib.contextmanager
def _on_engine(
    model: str, loading: dict[str, Any], settings: Settings
) -> Iterator[tuple["Guarded", str]]:
    from ..serve.app import App
    from ..serve.server import warm_up

    with open_engine(model, **loading) as engine:
        app = App(engine, settings)
        warm_up(engine)
        note(f"The context is {engine.max_context} tokens, and the KV pool {engine.kv_tokens}")
        yield app, engine.executor


@contextlib.contextmanager
def _on_cluster(
    address: str,
    loading: dict[str, Any],
    replicas: int | None,
    settings: Settings,
    listener: socket.socket,
) -> Iterator[tuple["Guarded", str]]:
    from ..ray.cluster import Engines, joining
    from ..ray.gateway import Gateway
    from ..ray.replicas import deployed

    # Under this name, the same command takes the place of one that was killed.
    name = "rooftop-{}-{}-{}".format(socket.gethostname(), *listener.getsockname())
    with joining(address):
        engines = Engines.on_cluster(loading, replicas)
        with deployed(engines, settings, name) as handle:
            of_all = replace(settings, max_queue=settings.max_queue * engines.count)
            yield Gateway(handle, of_all), f"{engines.count} replicas on Ray"
