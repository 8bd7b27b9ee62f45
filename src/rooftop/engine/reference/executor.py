"""The PyTorch executor: the same program as the kernel runs, in plain tensor operations.

It promises accuracy, not the same bits. Matrices and KV are in `dtype`, and all else in float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from ...runtime.progress import with_progress
from ..options import Launch
from ..program import Kind, Phase, Program, Stored
from ..scheduler.pages import Capacity
from ..scheduler.request import Request
from ..weights.binding import Weights
from .attention import PagedAttention, Run, rms_norm

DEFAULT_CHUNK = 256
# Where the CPU has no bf16 arithmetic, widening the matrix first is faster from this many rows on.
WIDEN_FROM_ROWS = 4
WIDENED_ELEMENTS = 1 << 20
ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Operands:
    """A phase's tensors, each sort stacked. What it lacks is empty."""

    matrix: torch.Tensor
    bias: torch.Tensor
    gain: torch.Tensor
    factor: torch.Tensor


@dataclass(frozen=True)
class Routes:
    """A step's choices of an expert by a row, sorted by expert."""

    rows: torch.Tensor
    weights: torch.Tensor
    counts: list[int]  # for each expert


class TorchExecutor:
    page_tokens = 16

    def __init__(
        self,
        program: Program,
        weights: Weights,
        capacity: Capacity,
        launch: Launch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        model = self._model = program.model
        self.name = f"PyTorch on {device}"
        self.program, self.capacity, self.device, self._dtype = program, capacity, device, dtype
        self._chunk = launch.chunk or DEFAULT_CHUNK
        self._widens = device.type == "cpu" and not _cpu_has_bf16()
        cells = capacity.pages(self.page_tokens) * self.page_tokens
        self._attention = PagedAttention(model, capacity.context, cells, device, dtype)
        self.cache = self._attention.cache
        matrices: dict[tuple[Stored, ...], torch.Tensor] = {}
        self._operands = [
            self._load(phase, weights, matrices)
            for phase in with_progress(program.phases, "Loading")
        ]

    def _load(
        self, phase: Phase, weights: Weights, matrices: dict[tuple[Stored, ...], torch.Tensor]
    ) -> Operands:
        def stack(parts: tuple[Stored, ...], dtype: torch.dtype) -> torch.Tensor:
            tensors = [weights[part.name].to(self.device, dtype) for part in parts]
            return torch.cat(tensors) if tensors else torch.empty(0)

        if phase.weights not in matrices:
            matrices[phase.weights] = stack(phase.weights, self._dtype)
        vectors = (stack(parts, torch.float32) for parts in _vectors(phase))
        return Operands(matrices[phase.weights], *vectors)

    def update(self, weights: Weights) -> None:
        for phase, operands in zip(self.program.phases, self._operands, strict=True):
            targets = operands.matrix, operands.bias, operands.gain, operands.factor
            for parts, stacked in zip((phase.weights, *_vectors(phase)), targets, strict=True):
                pieces = stacked.split([part.shape[0] for part in parts]) if parts else ()
                for part, piece in zip(parts, pieces, strict=True):
                    if part.name in weights:
                        piece.copy_(weights[part.name])

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        runs = self._advance(requests)
        tokens = [token for run in runs for token in run.request.tokens[run.start : run.end]]
        attend, routes = self._attention.for_step(runs), None

        for phase, operands in zip(self.program.phases, self._operands, strict=True):
            if all(request.cancelled for request in requests):
                return  # a step of a long prompt can take seconds
            match phase.kind:
                case Kind.EMBED:
                    residual = operands.matrix[tokens].float() * phase.scale
                case Kind.QKV:
                    x = self._product(self._norm(residual, operands), operands)
                case Kind.ATTENTION:
                    x = attend(x, phase, operands.gain)
                case Kind.ROUTE:
                    routes = _route(self._product(self._norm(residual, operands), operands), phase)
                case Kind.GATE_UP:
                    x = self._norm(residual, operands)
                    x = self._product(x[routes.rows] if routes else x, operands, routes)
                    gate, up = x.chunk(2, -1)
                    x = ACTIVATIONS[phase.activation](gate) * up
                case Kind.ATTENTION_OUT | Kind.DOWN:
                    x = self._product(x, operands, routes)
                    if routes:
                        x = torch.zeros_like(residual).index_add_(
                            0, routes.rows, x * routes.weights
                        )
                        routes = None
                    if not phase.to_branch:
                        residual += x
                case Kind.JOIN:
                    residual += self._norm(x, operands)
                    if phase.factor:
                        residual *= operands.factor
                case Kind.LAYER_PROJECT:
                    own = self._product(residual, operands) * phase.scale
                case Kind.LAYER_EMBED:
                    own = self._norm(own.unflatten(1, (self._model.layers, -1)), operands)
                    own += operands.matrix[tokens].float().view_as(own) * phase.scale
                case Kind.LAYER_GATE:
                    gate = self._product(residual, operands)
                    x = ACTIVATIONS[phase.activation](gate) * own[:, phase.index]
                case Kind.HEAD:
                    self._finish(runs, residual, operands, phase.cap)
                case _:
                    pass  # _advance and _finish do the others on the host

    def _advance(self, requests: list[Request]) -> list[Run]:
        runs, row = [], 0
        for request in requests:
            start = request.position
            end = min(len(request.tokens), start + self._chunk)
            positions = torch.arange(end, device=self.device)
            pages = torch.tensor(request.pages, device=self.device)
            cells = pages[positions // self.page_tokens] * self.page_tokens
            cells += positions % self.page_tokens
            runs.append(Run(request, slice(row, row + end - start), start, end, cells))
            row += end - start
        return runs

    def _norm(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        return rms_norm(x, self._model.epsilon) * operands.gain

    def _product(
        self, x: torch.Tensor, operands: Operands, routes: Routes | None = None
    ) -> torch.Tensor:
        if routes:
            groups = x.split(routes.counts), operands.matrix.chunk(len(routes.counts))
            pairs = zip(*groups, strict=True)
            return torch.cat([self._multiply(rows, expert) for rows, expert in pairs if len(rows)])
        y = self._multiply(x, operands.matrix)
        return y + operands.bias if len(operands.bias) else y

    def _multiply(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        if self._widens and len(x) >= WIDEN_FROM_ROWS:
            parts = matrix.split(max(1, WIDENED_ELEMENTS // matrix.shape[1]))
            return torch.cat([functional.linear(x.float(), part.float()) for part in parts], -1)
        if len(x) == 1:
            return torch.mv(matrix, x[0].to(self._dtype)).float()[None]
        return functional.linear(x.to(self._dtype), matrix).float()

    def _finish(
        self, runs: list[Run], residual: torch.Tensor, operands: Operands, cap: float | None
    ) -> None:
        def logits_of(rows: slice | list[int]) -> torch.Tensor:
            logits = self._product(self._norm(residual[rows], operands), operands)
            return logits.div_(cap).tanh_().mul_(cap) if cap else logits

        ready = [r for r in runs if r.end == len(r.request.tokens) < r.request.limit]
        for run in runs:
            if (scores := run.request.scores) is not None:
                for positions in scores.wanted(run.start, run.end):
                    logits = logits_of([run.rows.start + at - run.start for at in positions])
                    top = logits.amax(1)
                    scores.take(logits, top, (logits - top[:, None]).exp_().sum(1).log_())
            if run.request.logits is not None:
                run.request.logits[run.start : run.end] = logits_of(run.rows)
                if self.device.type != "cpu":
                    torch.accelerator.synchronize(self.device)
            run.request.reach(run.end)
        if ready:
            for run, logits in zip(ready, logits_of([r.rows.stop - 1 for r in ready]), strict=True):
                run.request.sample_from(logits)


def _vectors(phase: Phase) -> tuple[tuple[Stored, ...], ...]:
    return phase.biases, phase.norms, (phase.factor,) if phase.factor else ()


def _route(logits: torch.Tensor, phase: Phase) -> Routes:
    """Of equal experts the first is chosen."""
    experts = phase.experts
    assert experts
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.chosen]
    weights = logits.softmax(1).gather(1, chosen)
    if experts.normalised:
        weights /= weights.sum(1, keepdim=True)
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts.count).tolist()
    return Routes(order // experts.chosen, weights.reshape(-1, 1)[order], counts)


def _cpu_has_bf16() -> bool:
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(present for name, present in features.items() if "bf16" in name)
