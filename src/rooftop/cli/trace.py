"""`rooftop trace`."""

import json
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Table
from typer import Option

from ..bench.shapes import NAMED_SHAPES, random_model
from ..engine import Launch, Sampling
from ..engine.checkpoint import open_checkpoint
from ..engine.cuda.config import STEP_ROWS, round_up
from ..engine.cuda.executor import KernelExecutor
from ..engine.cuda.trace import Line, record, tokens_needed
from ..engine.loading import load
from ..runtime.card import require_kernels
from .gpu import Device, chosen_card
from .options import Adapter, FormatOption, Revision, Temperature, TopK, TopP
from .terminal import note, show

STEPS = 16


def trace(
    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            help=f"A hub id, a folder, or a shape for random weights: {', '.join(NAMED_SHAPES)}.",
        ),
    ] = "Llama-3.2-1B",
    batch: Annotated[int, Option(min=1, max=STEP_ROWS, help="Sequences.")] = 1,
    context: Annotated[int, Option(min=1, help="Tokens before the traced steps.")] = 184,
    blocks: Annotated[int | None, Option(help="Default: one for each multiprocessor.")] = None,
    weight_format: FormatOption = "auto",
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    output: Annotated[Path, Option("--output", "-o", dir_okay=False, help="The Perfetto file.")] = (
        Path("trace.json")
    ),
    device: Device = None,
    revision: Revision = None,
    adapter: Adapter = None,
) -> None:
    """Show where a decode step's time goes, from the kernel's own time stamps."""
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    launch = Launch(blocks=blocks)
    card = chosen_card("trace", device)
    require_kernels(card.device)
    is_shape = model in NAMED_SHAPES and not Path(model).is_dir()
    source = random_model(model, card.device) if is_shape else model
    tokens = tokens_needed(context, STEPS)
    pool = batch * round_up(tokens, 64)
    checkpoint = open_checkpoint(source, revision=revision, adapter=adapter)
    executor = load(checkpoint, card, tokens, pool, launch, weight_format, batch)
    assert isinstance(executor, KernelExecutor)

    recorded = record(executor, sampling, batch, context, STEPS)
    title = f"{model}, batch {batch}, context {context}, {card.name}"
    show(table_of(recorded.lines(), title))
    output.write_text(json.dumps(recorded.perfetto()))
    note(f"Wrote {output}; open it at https://ui.perfetto.dev")


def table_of(lines: list[Line], title: str) -> Table:
    table = Table("phase", title=title, caption="means per step", box=box.SIMPLE_HEAD)
    for heading in ("count", "time, us", "waiting, us", "MB", "TB/s"):
        table.add_column(heading, justify="right")

    def add(name: str, part: list[Line], style: str = "") -> None:
        seconds, size = sum(line.seconds for line in part), sum(line.bytes for line in part)
        table.add_row(
            name,
            str(sum(line.phases for line in part)),
            f"{seconds * 1e6:.1f}",
            f"{sum(line.waiting_seconds for line in part) * 1e6:.1f}",
            f"{size / 1e6:.1f}" if size else "",
            f"{size / seconds / 1e12:.2f}" if size else "",
            style=style,
        )

    for line in lines:
        add(line.label, [line])
    add("step", lines, "bold")
    return table
