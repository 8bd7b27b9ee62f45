"""The PyTorch executor: the same program as the kernel runs, in plain tensor operations.

It promises accuracy, not the same bits. Matrices and KV are in `dtype`, and all else in float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..runtime.progress import with_progress
from .checkpoint import Weights
from .options import Launch
from .pages import Capacity
from .program import Kind, Phase, Program, Stored
from .request import Request

DEFAULT_CHUNK = 256
# Where the CPU has no bf16 arithmetic, widening the matrix first is faster from this many rows on.
WIDEN_FROM_ROWS = 4
WIDENED_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Operands:
    matrix: torch.Tensor
    bias: torch.Tensor | None
    gain: torch.Tensor  # of the norm; for attention [heads + KV heads, head size]


@dataclass(frozen=True)
class Run:
    """The consecutive rows that one request has in a step."""

    request: Request
    rows: slice
    start: int
    end: int
    cells: torch.Tensor  # where positions 0 to end - 1 are in the pool
    visible: torch.Tensor | None  # the causal mask, if there are several rows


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
        self._rotary = model.rope.table(capacity.context).to(device)
        cells = capacity.pages(self.page_tokens) * self.page_tokens
        self.cache = torch.empty(
            (model.layers, cells, 2 * model.kv_heads, model.head_size), dtype=dtype, device=device
        )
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
        gain = stack(phase.norms, torch.float32)
        if phase.kind is Kind.ATTENTION and phase.norms:
            counts = (self._model.heads, self._model.kv_heads)
            gain = torch.cat([g.expand(n, -1) for g, n in zip(gain.chunk(2), counts, strict=True)])
        bias = stack(phase.biases, torch.float32) if phase.biases else None
        return Operands(matrices[phase.weights], bias, gain)

    def update(self, weights: Weights) -> None:
        model = self._model
        for phase, operands in zip(self.program.phases, self._operands, strict=True):
            gains = [operands.gain]
            if phase.kind is Kind.ATTENTION:
                gains = [operands.gain[: model.heads], operands.gain[model.heads :]]
            targets = [*zip(phase.norms, gains, strict=False)]
            for parts, stacked in ((phase.weights, operands.matrix), (phase.biases, operands.bias)):
                if parts and stacked is not None:
                    targets += zip(parts, stacked.split([p.shape[0] for p in parts]), strict=True)
            for part, target in targets:
                if part.name in weights:
                    target.copy_(weights[part.name])

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        runs = self._advance(requests)
        tokens = [token for run in runs for token in run.request.tokens[run.start : run.end]]
        fresh = torch.cat([run.cells[run.start :] for run in runs])
        cos, sin = torch.cat([self._rotary[run.start : run.end] for run in runs]).unbind(-1)
        turn = torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]

        for phase, operands in zip(self.program.phases, self._operands, strict=True):
            if all(request.cancelled for request in requests):
                return  # a step of a long prompt can take seconds
            match phase.kind:
                case Kind.EMBED:
                    residual = operands.matrix[tokens].float()
                case Kind.QKV:
                    x = self._multiply(self._norm(residual, operands), operands)
                case Kind.ATTENTION:
                    x = self._attend(x, phase, operands, turn, runs, fresh)
                case Kind.ATTENTION_OUT | Kind.DOWN:
                    residual += self._multiply(x, operands)
                case Kind.GATE_UP:
                    gate, up = self._multiply(self._norm(residual, operands), operands).chunk(2, -1)
                    x = functional.silu(gate) * up
                case Kind.HEAD:
                    self._finish(runs, residual, operands)
                case Kind.ADVANCE | Kind.TOP_K | Kind.TOP_P | Kind.DRAW:
                    pass  # _advance and _finish do these on the host

    def _advance(self, requests: list[Request]) -> list[Run]:
        runs, row = [], 0
        for request in requests:
            start = request.position
            end = min(len(request.tokens), start + self._chunk)
            positions = torch.arange(end, device=self.device)
            pages = torch.tensor(request.pages, device=self.device)
            cells = pages[positions // self.page_tokens] * self.page_tokens
            cells += positions % self.page_tokens
            visible = positions <= positions[start:, None] if end - start > 1 else None
            runs.append(Run(request, slice(row, row + end - start), start, end, cells, visible))
            row += end - start
        return runs

    def _norm(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        mean_square = x.square().mean(-1, keepdim=True)
        return x * mean_square.add_(self._model.epsilon).rsqrt_() * operands.gain

    def _multiply(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        matrix = operands.matrix
        if self._widens and len(x) >= WIDEN_FROM_ROWS:
            parts = matrix.split(max(1, WIDENED_ELEMENTS // matrix.shape[1]))
            y = torch.cat([functional.linear(x.float(), part.float()) for part in parts], -1)
        elif len(x) == 1:
            y = torch.mv(matrix, x[0].to(self._dtype)).float()[None]
        else:
            y = functional.linear(x.to(self._dtype), matrix).float()
        return y if operands.bias is None else y + operands.bias

    def _attend(
        self,
        qkv: torch.Tensor,
        phase: Phase,
        operands: Operands,
        turn: tuple[torch.Tensor, torch.Tensor],
        runs: list[Run],
        fresh: torch.Tensor,
    ) -> torch.Tensor:
        model, cache = self._model, self.cache[phase.index]
        heads = qkv.unflatten(-1, (-1, model.head_size))
        turned = heads[:, : -model.kv_heads]  # the queries and the keys
        x = self._norm(turned, operands) if phase.norms else turned
        turned.copy_(x * turn[0] + x.roll(model.head_size // 2, -1) * turn[1])
        cache.index_copy_(0, fresh, heads[:, model.heads :].to(self._dtype))

        outputs = []
        for run in runs:
            queries = heads[None, run.rows, : model.heads].transpose(1, 2)
            keys, values = (
                cache.index_select(0, run.cells).float()[None].transpose(1, 2).chunk(2, 1)
            )
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, run.visible, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _finish(self, runs: list[Run], residual: torch.Tensor, operands: Operands) -> None:
        def logits_of(rows: slice | list[int]) -> torch.Tensor:
            return self._multiply(self._norm(residual[rows], operands), operands)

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


def _cpu_has_bf16() -> bool:
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(present for name, present in features.items() if "bf16" in name)
