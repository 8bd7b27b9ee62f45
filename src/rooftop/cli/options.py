"""The options that the commands share, and the engine that they describe."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..engine import Engine
from ..engine.capacity import DEFAULT_SEQUENCES, MAX_SEQUENCES, KvTokens
from ..engine.options import WeightFormat
from .terminal import note

MAX_TEMPLATE_BYTES = 1 << 20

Model = Annotated[str, Option("--model", "-m", help="A hub id or a checkpoint's folder.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the hub id.")]
Adapter = Annotated[str | None, Option(help="The hub id or folder of a LoRA to merge.")]
ChatTemplate = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="A Jinja file, in place of the model's template."),
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
FormatOption = Annotated[WeightFormat, Option(help="How the kernel holds the matrices.")]
Drafter = Annotated[
    str,
    Option(
        help="What guesses tokens ahead: lookup, mtp, auto, none, or a drafter's hub id or folder."
    ),
]
MaxContext = Annotated[int | None, Option(help="The most tokens of prompt and answer together.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopK = Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")]
TopP = Annotated[float, Option(help="Keep the likeliest tokens up to this probability.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. May be repeated.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template to a prompt.")]
JsonSchema = Annotated[
    Path | None, Option(help="A file with the JSON schema that the answer must fit.")
]
PoolTokens = Annotated[
    int | None, Option(help="The KV pool and cache. Default: up to 90% of the free memory.")
]
MaxSequences = Annotated[
    int,
    Option(
        "--max-sequences",
        "--max-num-seqs",
        min=1,
        max=MAX_SEQUENCES,
        help="The most that run at a time.",
    ),
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
]
Replicas = Annotated[
    int | None, Option(min=1, help="With --ray, the number of engines. Default: one for each GPU.")
]


def open_engine(
    model: str,
    *,
    revision: str | None,
    adapter: str | None,
    chat_template: Path | None,
    device: str | None,
    max_context: int | None,
    weight_format: WeightFormat,
    drafter: str,
    kv_tokens: KvTokens = None,
    prefix_cache: bool = True,
    max_sequences: int = DEFAULT_SEQUENCES,
) -> Engine:
    """Loads an engine that takes text: a model without a tokenizer is refused."""
    if sys.stderr.isatty():  # the progress bars come only after some seconds of imports
        note(f"Opening {model}")
    engine = Engine.from_pretrained(
        model,
        device,
        max_context,
        kv_tokens,
        weight_format=weight_format,
        prefix_cache=prefix_cache,
        max_sequences=max_sequences,
        revision=revision,
        adapter=adapter,
        chat_template=read_template(chat_template),
        drafter=drafter,
    )
    if engine.tokenizer is None:
        engine.close()
        raise ValueError(f"{model} has no tokenizer files, so it cannot take text")
    if engine.revision:
        note(f"Using commit {engine.revision}")
    return engine


def check_replicas(ray: str | None, replicas: int | None) -> None:
    if replicas and ray is None:
        raise ValueError("--replicas needs --ray")


def for_cluster(model: str, loading: dict[str, Any]) -> dict[str, Any]:
    """Turns the arguments of `open_engine` into those of `Engine.from_pretrained`."""
    return loading | {"model": model, "chat_template": read_template(loading["chat_template"])}


def read_template(file: Path | None) -> str | None:
    if file is None:
        return None
    with file.open("rb") as stream:
        content = stream.read(MAX_TEMPLATE_BYTES + 1)
    if len(content) > MAX_TEMPLATE_BYTES:
        raise ValueError(f"{file} is larger than the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
    return decoded(content, str(file))


def decoded(content: bytes, origin: str) -> str:
    """Reads text however an editor saved it."""
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeError as error:
        raise ValueError(f"{origin} is not UTF-8 text: {error}") from None
