"""The `rooftop` command."""

import os
import sys
from typing import Annotated

import typer

from ..version import __version__
from . import batch, bench, generate, inspect, probe, serve, trace
from .terminal import note

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    generate.generate,
    generate.chat,
    serve.serve,
    batch.batch,
    inspect.inspect,
    trace.trace,
    probe.probe,
    bench.bench,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rooftop {__version__}")
        raise typer.Exit


@app.callback()
def rooftop(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """GPU programs that run at the card's measured limit."""


def main() -> None:
    # transformers' remarks on import are about models that it would run itself.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="rooftop")
    except (ValueError, OSError, RuntimeError) as error:
        note(f"rooftop: {error}")
        sys.exit(1)
