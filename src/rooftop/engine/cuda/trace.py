"""Where a decode step's time goes, from the time stamps that the kernel's blocks leave."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ...runtime.integers import ceil_div
from ..executor import Setup, Stop, Work
from ..options import Launch, Sampling
from ..program import Attend, Phase, Product, Recur
from .decode.structs import Mark
from .executor import KernelExecutor


@dataclass(frozen=True)
class Line:
    """A line sums a step's phases of one label, each from the end of the phase before."""

    label: str
    phases: int
    seconds: float
    waiting_seconds: float  # from the end of the phase before, until its mean block starts
    bytes: float


@dataclass(frozen=True)
class Trace:
    phases: tuple[Phase, ...]
    phase_bytes: list[float]
    stamps: npt.NDArray[np.int64]  # nanoseconds [step, phase, mark, block]; 0 where not a worker

    def lines(self) -> list[Line]:
        """The first step only serves as the start of the second."""
        sums: dict[str, Any] = defaultdict(float)
        previous_end = self.stamps[0, :, Mark.DONE].max()
        for step in self.stamps[1:]:
            for phase, size, marks in zip(self.phases, self.phase_bytes, step, strict=True):
                workers = marks[Mark.DONE] > 0
                if workers.any():
                    _, working, done = marks[:, workers] - previous_end
                    sums[phase.label] += np.array([1, done.max() / 1e9, working.mean() / 1e9, size])
                    previous_end += done.max()
        means = {name: (total / (len(self.stamps) - 1)).tolist() for name, total in sums.items()}
        return [Line(name, round(count), *rest) for name, (count, *rest) in means.items()]

    def perfetto(self) -> dict[str, Any]:
        """Returns the last step in the Trace Event format, with a track for each block."""
        step = self.stamps[-1]
        origin = step[step > 0].min()
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": b, "args": {"name": f"block {b}"}}
            for b in range(step.shape[-1])
        ]
        for number, block in np.argwhere(step[:, Mark.DONE]).tolist():
            phase = self.phases[number]
            waiting, working, done = ((step[number, :, block] - origin) / 1e3).tolist()
            place = {"ph": "X", "pid": 0, "tid": block, "args": {"layer": phase.layer}}
            events.append({**place, "name": "wait", "ts": waiting, "dur": working - waiting})
            events.append({**place, "name": phase.label, "ts": working, "dur": done - working})
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def tokens_needed(context: int, steps: int) -> int:
    """Returns a length that no sequence reaches while it is traced."""
    return context + steps + 3


@torch.inference_mode()
def record(
    executor: KernelExecutor, sampling: Sampling, batch: int, context: int, steps: int
) -> Trace:
    """Decodes random prompts on an executor that nobody else is using."""
    program, blocks = executor.program, executor.kernel.blocks
    limit = tokens_needed(context, steps)
    pages = ceil_div(limit, executor.page_tokens)
    prompts = np.random.default_rng(0).integers(program.model.vocabulary, size=(batch, context))

    def run(work: list[Work]) -> None:
        for progress in executor.run(work, lambda: Stop.NO, lambda _: []):
            if progress.error:
                raise progress.error

    work = []
    for slot, prompt in enumerate(prompts.tolist()):
        setup = Setup(
            sampling=sampling,
            seed=0,
            end_tokens=frozenset(),
            prompt=prompt,
            generated=(),
            logits=None,
            state=slot,
        )
        tables = [list(range(slot * pages, (slot + 1) * pages))] * len(program.caches)
        work.append(Work(slot, setup, context - 1, prompt[-1:], limit, tables, range(0)))
        for start in range(0, context - 1, executor.chunk):
            tokens = prompt[start : min(start + executor.chunk, context - 1)]
            run([work[-1]._replace(position=start, tokens=tokens, limit=start + len(tokens))])

    size = steps + 2, len(program.phases), len(Mark), blocks
    stamps = torch.zeros(size, dtype=torch.int64).to(executor.device)
    executor.configure(Launch(steps=steps + 1, blocks=blocks))
    arguments, slice_ns = executor.kernel.arguments, executor.kernel.arguments.slice_ns
    arguments.stamps, arguments.slice_ns = stamps.data_ptr(), 1 << 60  # all in one launch
    narrow_rows, executor.narrow_rows = executor.narrow_rows, batch  # a pass leaves no stamps
    try:
        run(work)
    finally:
        arguments.stamps, arguments.slice_ns, executor.narrow_rows = None, slice_ns, narrow_rows

    def bytes_of(phase: Phase) -> float:
        if isinstance(phase, Attend):
            seen = min(context + (steps + 1) / 2, phase.mixer.window or math.inf)
            return batch * seen * phase.mixer.kv_bytes
        if isinstance(phase, Recur):
            return batch * 2 * phase.mixer.state_bytes
        if not isinstance(phase, Product):
            return 0
        experts, size = phase.experts, executor.memory.operands.matrices[phase.matrix.name].nbytes
        idle = (1 - experts.chosen / experts.count) ** batch if experts else 0
        return size * (1 - idle)  # if rows choose their experts independently

    # The card's clock has any origin, even one that a signed integer reads as negative.
    clock = stamps[:-1].cpu().numpy()
    elapsed = np.where(clock != 0, clock - clock[clock != 0].min() + 1, 0)
    return Trace(program.phases, list(map(bytes_of, program.phases)), elapsed)
