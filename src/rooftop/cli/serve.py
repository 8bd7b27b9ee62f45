"""`rooftop serve`."""

import gc
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from ..engine import Engine
from ..engine.engine import core_of
from ..engine.weights.sources import open_source
from ..serve import require_extra
from ..serve.settings import DEFAULT_GRACE_SECONDS, DEFAULT_QUEUE, Settings, checkpoint_defaults
from .options import Device, FormatOption, MaxContext
from .terminal import note


def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a checkpoint's folder.")],
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="ROOFTOP_API_KEY", help="Every route but /health then needs it.")
    ] = None,
    name: Annotated[str | None, Option(help="What clients call the model. Default: MODEL.")] = None,
    max_context: MaxContext = None,
    kv_tokens: Annotated[int | None, Option(help="The KV pool, which is also the cache.")] = None,
    prefix_cache: Annotated[bool, Option(help="Reuse the KV of prompts that start alike.")] = True,
    weight_format: FormatOption = "auto",
    max_queue: Annotated[
        int, Option(min=1, help="Sequences, running or waiting, before requests get 429.")
    ] = DEFAULT_QUEUE,
    grace: Annotated[
        int, Option(min=0, help="Seconds that open requests get after SIGTERM or Ctrl-C.")
    ] = DEFAULT_GRACE_SECONDS,
    device: Device = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]
    ):
        raise ValueError("--api-key must be printable ASCII without spaces, and not empty")
    require_extra()
    from ..serve.server import Server, bind, url_of

    with bind(host, port) as listener:  # first, since loading can take minutes
        defaults, max_tokens = checkpoint_defaults(open_source(model).generation_config)
        settings = Settings(
            name=name or model,
            defaults=defaults,
            default_max_tokens=max_tokens,
            api_key=api_key,
            max_queue=max_queue,
            grace_seconds=grace,
        )
        with Engine.from_pretrained(
            model,
            device,
            max_context,
            kv_tokens,
            weight_format=weight_format,
            prefix_cache=prefix_cache,
        ) as engine:
            server = Server(core_of(engine), settings)
            # A model that cannot run fails here, not on a client.
            engine.generate([0], max_tokens=1)
            gc.freeze()  # a full collection over PyTorch's objects would stall every stream
            # Once it has shut down, uvicorn passes the signal on to the handler from before.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: sys.exit(0))
            listener.listen(server.config.backlog)
            note(f"Serving {settings.name} at {url_of(listener)}/v1 [{engine.executor}]")
            server.run([listener])
