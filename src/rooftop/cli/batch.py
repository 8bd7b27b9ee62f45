"""`rooftop batch`."""

import contextlib
import gc
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ..batch import require_extra
from ..engine.capacity import DEFAULT_SEQUENCES
from ..engine.options import DEFAULT_DRAFTER
from .options import (
    Adapter,
    ChatTemplate,
    Device,
    Drafter,
    FormatOption,
    JsonSchema,
    MaxContext,
    MaxSequences,
    Model,
    PoolTokens,
    Raw,
    Ray,
    Replicas,
    Revision,
    Stop,
    check_replicas,
    decoded,
    for_cluster,
    open_engine,
    read_template,
)
from .terminal import note

if TYPE_CHECKING:
    from ..batch.requests import Options
    from ..batch.run import Backend, Summary

SOME_FAILED = 3  # the exit status


def batch(
    file: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, .csv, .tsv or .parquet.")],
    out: Annotated[Path, Option("--output", "-o", help="JSON Lines. An unfinished one resumes.")],
    model: Model,
    max_tokens: Annotated[int | None, Option(min=1, help="The most new tokens.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None,
    top_k: Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, Option(help="Keep tokens up to this probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the top.")] = None,
    stop: Stop = None,
    json_schema: JsonSchema = None,
    seed: Annotated[int, Option(help="Each row's seed comes from this and the row.")] = 0,
    raw: Raw = False,
    column: Annotated[str, Option(help="The field that gets a plain row's answer.")] = "generation",
    ray: Ray = None,
    replicas: Replicas = None,
    max_context: MaxContext = None,
    kv_tokens: PoolTokens = None,
    max_sequences: MaxSequences = DEFAULT_SEQUENCES,
    weight_format: FormatOption = "auto",
    drafter: Drafter = DEFAULT_DRAFTER,
    device: Device = None,
    revision: Revision = None,
    adapter: Adapter = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Answer every row of a file. Sampling options are for rows that give none."""
    given: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "stop": stop or None,
        "json_schema": json_schema and decoded(json_schema.read_bytes(), str(json_schema)),
    }
    sampling = {name: value for name, value in given.items() if value is not None}
    check_replicas(ray, replicas)
    require_extra("batch" if ray is None else "ray")
    from ..batch.identity import identify, pinned
    from ..batch.output import resuming
    from ..batch.readers import is_csv
    from ..batch.requests import Options
    from ..batch.rows import Input
    from ..batch.run import run

    options = Options(
        name=model, seed=seed, raw=raw, column=column, is_csv=is_csv(file), sampling=sampling
    )
    source = Input.survey(file, column)
    if others := sorted(source.models - {model}):
        note(f"Rows name the model {', '.join(others)}, and {model} answers them")
    revision = pinned(model, revision)
    identity, template = identify(model, revision, adapter), read_template(chat_template)
    deciding = {
        "--seed": seed,
        "--raw": raw,
        "--column": column,
        "--weight-format": weight_format,
        "--chat-template": template and hashlib.sha256(template.encode()).hexdigest(),
        **{f"--{name.replace('_', '-')}": value for name, value in sampling.items()},
    }
    loading = {
        "revision": revision,
        "adapter": adapter,
        "chat_template": chat_template,
        "device": device,
        "max_context": max_context,
        "weight_format": weight_format,
        "drafter": drafter,
        "kv_tokens": "max" if kv_tokens is None else kv_tokens,
        "max_sequences": max_sequences,
    }
    with resuming(out, source, column, {"model": identity, **deciding}) as output:
        if earlier := source.size - output.missing:
            note(f"{out} has {earlier} of the {source.size} rows already")
        if not output.missing:
            return output.finish()
        try:
            with _backend(model, loading, options, ray, replicas) as backend:
                summary = run(source, output, backend)
        except KeyboardInterrupt:
            done = f"{source.size - output.missing} of the {source.size} rows"
            note(f"Stopped with {done} in {out}; the same command goes on from here")
            raise
    return _report(summary, out)


@contextlib.contextmanager
def _backend(
    model: str, loading: dict[str, Any], options: "Options", ray: str | None, replicas: int | None
) -> Iterator["Backend"]:
    from ..batch.run import on_engine

    if ray is not None:
        from ..ray.cluster import Engines, joining
        from ..ray.data import on_cluster

        with joining(ray):
            yield on_cluster(Engines.on_cluster(for_cluster(model, loading), replicas), options)
        return
    with open_engine(model, **loading) as engine:
        gc.freeze()  # a full collection over PyTorch's objects would leave the card idle
        try:
            yield on_engine(engine, options)
        finally:
            gc.unfreeze()


def _report(summary: "Summary", out: Path) -> None:
    rate = f"{summary.tokens / summary.seconds:,.0f} tokens/s"
    note(f"Answered {summary.answered} rows in {summary.seconds:.1f} s, at {rate}")
    if summary.cut:
        note(f"{summary.cut} of them were cut off by max_tokens or the context")
    if summary.first_error:
        note(f"{summary.failed} failed, and have an error in {out}; {summary.first_error[1]}")
        raise typer.Exit(SOME_FAILED)
