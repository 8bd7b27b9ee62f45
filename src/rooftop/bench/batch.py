"""`rooftop batch` on a rollout, beside `generate_batch`. Every timed answer is checked."""

import gc
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ..engine import Engine, Sampling
from ..engine.checkpoint import open_checkpoint
from ..engine.loading import choose_target, load
from ..runtime.card import require_kernels
from .cases import Case
from .engine.workloads import Rollout, Timer
from .serve import word_tokenizer
from .shapes import random_model

SHAPE = "Llama-3.1-8B"
GROUPS = (f"batch-{SHAPE}",)
ROLLOUTS = Rollout(), Rollout(requests=1024)  # only the second has rows that wait for a place
CONTEXT = 2048


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    """Takes the baseline either way, since it also gives the answers to check against."""
    require_kernels(device)
    checkpoint = open_checkpoint(random_model(SHAPE, device))
    executor = load(checkpoint, choose_target(device), max_context=CONTEXT, kv_tokens="max")
    tokenizer = word_tokenizer(checkpoint.model.vocabulary)
    with Engine(executor, tokenizer, prefix_cache=False) as engine:
        gc.freeze()  # as the command does
        try:
            yield from (measure(engine, group, rollout) for rollout in ROLLOUTS)
        finally:
            gc.unfreeze()


def measure(engine: Engine, group: str, rollout: Rollout) -> Case:
    timer = Timer(engine.generate_batch, engine.vocab_size, group)
    prompts, samplings = timer.requests(rollout, "rollout")
    # Untimed, so that neither pays for the graphs of wide steps.
    engine.generate_batch(prompts[: engine.max_sequences], Sampling(max_tokens=8, ignore_eos=True))
    start = time.perf_counter()
    expected = engine.generate_batch(prompts, samplings)
    direct = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        file.write_text("".join(map(_row, prompts, samplings)))
        seconds = _timed_run(engine, file, out)
        answers = [json.loads(line)["generation"] for line in out.read_text().splitlines()]
    if [answer.get("text") for answer in answers] != [each.text for each in expected]:
        raise RuntimeError("a row's answer is not the one that generate_batch gives")
    tokens = sum(len(each.token_ids) for each in expected)
    return Case(
        group=group,
        name=f"token of {rollout.requests} rows",
        seconds=seconds / tokens,
        spread=0,
        baselines={"generate_batch": direct / tokens},
        share_of_roof=None,
        note=f"{tokens / seconds:,.0f} tokens/s, {direct / seconds:.1%} of generate_batch's rate",
    )


def _row(prompt: list[int], sampling: Sampling) -> str:
    names = "max_tokens", "temperature", "seed", "ignore_eos"
    return json.dumps({"prompt": prompt} | {name: getattr(sampling, name) for name in names}) + "\n"


def _timed_run(engine: Engine, file: Path, out: Path) -> float:
    """Counts all of the command but the model's loading."""
    from ..batch import run
    from ..batch.output import resuming
    from ..batch.requests import Options
    from ..batch.rows import Input

    start, options = time.perf_counter(), Options(name=SHAPE)
    source = Input.survey(file, options.column)
    with resuming(out, source, options.column, {}) as output:
        run.run(source, output, run.on_engine(engine, options))
    return time.perf_counter() - start
