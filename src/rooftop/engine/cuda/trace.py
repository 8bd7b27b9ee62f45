"""Where a decode step's time goes, from the time stamps that the kernel's blocks leave."""

import math
from collections import defaultdict
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ..options import Launch, Sampling
from ..program import Kind, Phase
from ..program.footprint import TABLES
from ..scheduler.pages import PagePool
from ..scheduler.request import Request, not_finite_error
from .decode.kernel import Mark
from .executor import KernelExecutor
from .weights.operands import Operands


@dataclass(frozen=True)
class Line:
    """All phases of one kind, per step. A phase lasts from the end of the one before to its own."""

    kind: Kind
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
        sums: dict[Kind, Any] = defaultdict(float)
        previous_end = self.stamps[0, :, Mark.DONE].max()
        for step in self.stamps[1:]:
            for phase, size, marks in zip(self.phases, self.phase_bytes, step, strict=True):
                workers = marks[Mark.DONE] > 0
                if workers.any():
                    _, working, done = marks[:, workers] - previous_end
                    sums[phase.kind] += np.array([1, done.max() / 1e9, working.mean() / 1e9, size])
                    previous_end += done.max()
        means = {kind: (total / (len(self.stamps) - 1)).tolist() for kind, total in sums.items()}
        return [Line(kind, round(count), *rest) for kind, (count, *rest) in means.items()]

    def perfetto(self) -> dict[str, Any]:
        """The last step in the Trace Event format, with a track for each block."""
        step = self.stamps[-1]
        origin = step[step > 0].min()
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": b, "args": {"name": f"block {b}"}}
            for b in range(step.shape[-1])
        ]
        for number, block in np.argwhere(step[:, Mark.DONE]).tolist():
            phase = self.phases[number]
            waiting, working, done = ((step[number, :, block] - origin) / 1e3).tolist()
            place = {"ph": "X", "pid": 0, "tid": block, "args": {"index": phase.index}}
            events.append({**place, "name": "wait", "ts": waiting, "dur": working - waiting})
            name = phase.kind.name.lower()
            events.append({**place, "name": name, "ts": working, "dur": done - working})
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def tokens_needed(context: int, steps: int) -> int:
    """Of each sequence, so that none ends while it is traced."""
    return context + steps + 3


@torch.inference_mode()
def record(
    executor: KernelExecutor, sampling: Sampling, batch: int, context: int, steps: int
) -> Trace:
    """Decodes random prompts on an executor that nobody else is using."""
    phases, shape = executor.program.phases, executor.shape
    pool = PagePool(executor.capacity.pages(shape.page), shape.page)
    limit = tokens_needed(context, steps)
    prompts = (
        np.random.default_rng(0).integers(shape.model.vocabulary, size=(batch, context)).tolist()
    )
    requests = [
        Request(
            tokens=p, limit=limit, events=SimpleQueue(), sampling=sampling, pages=pool.take(limit)
        )
        for p in prompts
    ]

    def run(requests: list[Request], steps: int) -> None:
        executor.configure(Launch(steps=steps, blocks=executor.blocks))
        executor.run(requests, lambda: False)
        if any(request.finished for request in requests):
            raise not_finite_error()

    for request in requests:
        while request.position < context:
            run([request], 1)
    size = steps + 2, len(phases), len(Mark), executor.blocks
    stamps = torch.zeros(size, dtype=torch.int64).to(executor.device)
    executor.arguments.stamps = stamps.data_ptr()
    try:
        run(requests, steps + 1)
    finally:
        executor.arguments.stamps = None

    def bytes_of(phase: Phase, operands: Operands) -> float:
        if phase.kind is Kind.ATTENTION and (attention := phase.attention):
            seen = min(context + (steps + 1) / 2, attention.window or math.inf)
            return batch * seen * attention.kv_elements() * 2
        if phase.kind in TABLES or operands.matrix is None:
            return 0
        if experts := phase.stacked:  # if rows choose independently
            idle = (1 - experts.chosen / experts.count) ** batch
            return operands.matrix.nbytes * (1 - idle)
        return operands.matrix.nbytes

    # The card's clock has any origin, even one that a signed integer reads as negative.
    clock = stamps[:-1].cpu().numpy()
    elapsed = np.where(clock != 0, clock - clock[clock != 0].min() + 1, 0)
    return Trace(phases, list(map(bytes_of, phases, executor.operands)), elapsed)
