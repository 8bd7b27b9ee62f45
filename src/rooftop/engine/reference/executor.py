"""The PyTorch executor: the same program as the kernel runs, in plain tensor operations.

It promises accuracy, not the same bits. Matrices and KV are in `dtype`, and all else in float32.
"""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import torch
from torch.nn import functional

from ...runtime.card import beside_captures
from ...runtime.progress import with_progress
from ..capacity import Capacity, Room
from ..executor import Plan, Progress, Sampled, Samples, Setup, Stop, Work, no_token_error
from ..kv import KvMemory, try_resize
from ..models import Activation, ClampedGate, Experts
from ..options import Launch
from ..parking import Parking
from ..program import (
    Advance,
    Attend,
    Buffer,
    Drafting,
    Embed,
    EmbedLayers,
    Epilogue,
    Join,
    Phase,
    Product,
    Program,
    Recur,
    Route,
    Sample,
    TensorSpec,
)
from ..weights.binding import Parts, Weights
from ..weights.formats import as_tensor
from .attention import PagedAttention, Run, rms_norm
from .memory import free_bytes, scratch_bytes, state_bytes, token_bytes
from .recurrence import recur
from .sampling import NOT_FINITE, process_for_scoring, sample, score

DEFAULT_CHUNK = 256
# Where the CPU has no bf16 arithmetic, widening the matrix first is faster from this many rows on.
WIDEN_FROM_ROWS = 4
WIDENED_ELEMENTS = 1 << 20
ACTIVATIONS: dict[Activation | None, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Routes:
    """These are a step's choices of an expert by a row, sorted by expert."""

    rows: torch.Tensor
    experts: torch.Tensor
    weights: torch.Tensor
    counts: list[int]  # for each expert


@dataclass
class Step:
    runs: list[Run]
    tokens: list[int]
    attend: Callable[[torch.Tensor, Attend, torch.Tensor], torch.Tensor]
    buffers: dict[Buffer, torch.Tensor]
    routes: Routes | None = None
    layer_embeddings: torch.Tensor | None = None


class TorchExecutor:
    page_tokens = 16
    late_masks = 0  # it makes each one itself

    def __init__(
        self,
        program: Program,
        weights: Weights,
        capacity: Capacity,
        launch: Launch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.name = f"PyTorch on {device}"
        self.program, self.capacity, self.device, self._dtype = program, capacity, device, dtype
        self.chunk = launch.chunk or DEFAULT_CHUNK
        self._model, self._formats = program.model, weights.formats
        self._widens = device.type == "cpu" and not _cpu_has_bf16()
        page_bytes = [self.page_tokens * size for size in token_bytes(program, dtype)]
        self.kv = KvMemory(program, page_bytes, state_bytes(program), device)
        room = self._first_room = capacity.first_room(program, self.page_tokens)
        self._attention = PagedAttention(program, self.kv, room, dtype)
        self._generated: dict[int, tuple[Setup, list[int]]] = {}  # by slot, for the penalties
        self._matrices = {
            name: torch.empty(phase.matrix.shape, dtype=dtype, device=device)
            for name, phase in program.matrices().items()
        }
        self._vectors = {
            tensor.name: torch.empty(math.prod(tensor.shape), dtype=torch.float32, device=device)
            for tensor in program.vectors()
        }
        self._parking = Parking(device, partial(torch.empty, dtype=torch.uint8, device="cpu"))
        self.update(weights.parts)

    def grow(self, room: Room) -> bool:
        with beside_captures(self.device):
            scratch = scratch_bytes(self.program, self.chunk, room.context)
            if self.kv.growth_bytes(room) + scratch > free_bytes(self.device):
                return False
            return try_resize(self._attention.resize, self._attention.room, room)

    def sleep(self, keeps_weights: bool) -> None:
        with beside_captures(self.device):
            if not (keeps_weights and self.device.type == "cpu"):  # where they are already
                self._parking.park(list(self._matrices.values()), keeps_weights)
            self._vacate()

    def wake(self) -> None:
        with beside_captures(self.device):
            try:
                self._parking.restore()
                self._attention.resize(self._first_room)
            except BaseException:
                self._vacate()
                raise
        self._parking.leave()

    def update(self, parts: Parts) -> None:
        with beside_captures(self.device):
            for name, phase in with_progress(list(self.program.matrices().items()), "Loading"):
                pieces = self._matrices[name].split([part.shape[0] for part in phase.matrix.parts])
                for part, piece in zip(phase.matrix.parts, pieces, strict=True):
                    if part.name in parts:
                        piece.copy_(as_tensor(parts[part.name], self._formats[name]))
            for name in self._vectors.keys() & parts.keys():
                self._vectors[name].copy_(as_tensor(parts[name]).flatten())
            self._synchronize()

    def run(
        self, work: list[Work], should_stop: Callable[[], Stop], plan: Plan
    ) -> Generator[Progress, None, None]:
        """Takes one step."""
        with beside_captures(self.device):
            for source, target in (copy for each in work for copy in each.copies):
                torch._foreach_copy_(self.kv.state(target), self.kv.state(source))
            runs = self._runs(work)
            tokens = [token for each in work for token in each.tokens]
            step = Step(runs, tokens, self._attention.for_step(runs), {})
            for phase in self.program.phases:
                if should_stop() is Stop.NOW:
                    return  # a step of a long prompt can take seconds
                if isinstance(phase, Product) and phase.writes is Buffer.LOGITS:
                    yield from self._finish(runs, phase, step)
                else:
                    self._compute(phase, step)

    def _vacate(self) -> None:
        self._attention.release()
        self._parking.vacate()

    def _compute(self, phase: Phase, step: Step) -> None:
        assert not isinstance(phase, Drafting)  # see `drafter_for`
        buffers = step.buffers
        match phase:
            case Embed():
                buffers[phase.writes] = self._look_up(phase, step)
            case EmbedLayers():
                parts = buffers[Buffer.PRODUCTS].unflatten(1, (self._model.layers, -1))
                normed = self._norm(parts, phase.norm)
                step.layer_embeddings = normed + self._look_up(phase, step).view_as(parts)
            case Product():
                buffers[phase.writes] = y = self._product(phase, buffers[phase.reads], step)
                if isinstance(phase, Route):
                    factors = self._vectors[phase.factors.name] if phase.factors else None
                    step.routes = _route(y, phase.among, factors)
            case Attend():
                gains = self._stacked((phase.sinks,) if phase.sinks else phase.norms)
                buffers[phase.writes] = step.attend(buffers[Buffer.PRODUCTS], phase, gains)
            case Recur():
                inputs = buffers[Buffer.PRODUCTS], buffers[Buffer.ASIDE], self._vectors
                buffers[phase.writes] = recur(
                    phase, *inputs, step.runs, self.kv, self._model.epsilon
                )
            case Join():
                branch = buffers[Buffer.PRODUCTS]
                if phase.branch_norms:
                    own, other = phase.branch_norms
                    branch = self._norm(branch, own) + self._norm(buffers[Buffer.ASIDE], other)
                buffers[phase.writes] += self._norm(branch, phase.norm)
                if phase.factor:
                    buffers[phase.writes] *= self._vectors[phase.factor.name]
            case Advance() | Sample():
                pass  # `run` and `_finish` do these on the host
            case _:
                assert_never(phase)

    def _runs(self, work: list[Work]) -> list[Run]:
        runs, row, page = [], 0, self.page_tokens
        for each in work:
            positions = torch.arange(each.end, device=self.device)
            tables = (torch.tensor(table, device=self.device) for table in each.pages)
            cells = [table[positions // page] * page + positions % page for table in tables]
            runs.append(Run(each, slice(row, row := row + len(each.tokens)), cells))
        return runs

    def _look_up(self, phase: Embed | EmbedLayers, step: Step) -> torch.Tensor:
        return self._matrices[phase.matrix.name][step.tokens].float() * phase.scale

    def _stacked(self, vectors: tuple[TensorSpec, ...]) -> torch.Tensor:
        return torch.cat([self._vectors[vector.name] for vector in vectors] or [torch.empty(0)])

    def _norm(self, x: torch.Tensor, gain: TensorSpec) -> torch.Tensor:
        return rms_norm(x, self._model.epsilon) * self._vectors[gain.name]

    def _product(self, phase: Product, x: torch.Tensor, step: Step) -> torch.Tensor:
        matrix, x = (
            self._matrices[phase.matrix.name],
            self._norm(x, phase.norm) if phase.norm else x,
        )
        if phase.experts and (routes := step.routes):
            groups = (x if phase.sums_experts else x[routes.rows]).split(routes.counts)
            pairs = zip(groups, matrix.chunk(phase.experts.count), strict=True)
            y = torch.cat([self._multiply(rows, expert) for rows, expert in pairs if len(rows)])
            if phase.biases:
                y += self._stacked(phase.biases).view(phase.experts.count, -1)[routes.experts]
            if phase.sums_experts:
                sums = y.new_zeros(len(step.tokens), y.shape[1])
                y = sums.index_add_(0, routes.rows, y * routes.weights)
                if phase.experts.has_shared_aside:
                    y += (
                        step.buffers[Buffer.PRODUCTS][:, -1:].sigmoid() * step.buffers[Buffer.ASIDE]
                    )
        else:
            y = self._multiply(x, matrix)
            y = y * phase.scale if phase.scale != 1 else y
            y = y + self._stacked(phase.biases) if phase.biases else y
        return _epilogue(phase, y, step)

    def _multiply(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        if self._widens and len(x) >= WIDEN_FROM_ROWS:
            parts = matrix.split(max(1, WIDENED_ELEMENTS // matrix.shape[1]))
            return torch.cat([functional.linear(x.float(), part.float()) for part in parts], -1)
        if len(x) == 1:
            return torch.mv(matrix, x[0].to(self._dtype)).float()[None]
        # With AMX, PyTorch reads past a row's end and multiplies by zero, which would spread a NaN.
        x = x.to(self._dtype)
        is_nan = ~x.isfinite().all(1, keepdim=True)
        y = functional.linear(x.masked_fill(is_nan, 0), matrix)
        return y.float().masked_fill_(is_nan, torch.nan)

    def _finish(
        self, runs: list[Run], head: Product, step: Step
    ) -> Generator[Progress, None, None]:
        def logits_of(rows: slice | list[int]) -> torch.Tensor:
            return self._product(head, step.buffers[head.reads][rows], step)

        last_rows = [run.rows.stop - 1 for run in runs if run.work.samples]
        last_logits = iter(logits_of(last_rows) if last_rows else ())
        for run in runs:
            work, setup, scores = run.work, run.work.setup, list[Sampled]()
            for positions in work.scored_pieces():
                logits = logits_of([run.rows.start + at - work.position for at in positions])
                scale = process_for_scoring(logits, setup, self._model.suppressed_tokens)
                top, tokens = logits.amax(1), [setup.prompt[at + 1] for at in positions]
                log_mass = (logits - top[:, None]).mul_(scale).exp_().sum(1).log_()
                scores += score(logits, top, log_mass, scale, tokens, setup.sampling.top_logprobs)
            if setup.logits is not None:
                setup.logits[work.position : work.end] = logits_of(run.rows)
                self._synchronize()
            samples = self._sample(work, next(last_logits)) if work.samples else Samples()
            if NOT_FINITE in samples.tokens:
                yield Progress(work, work.end, Samples(), scores, no_token_error(setup))
            else:
                yield Progress(work, work.end, samples, scores)

    def _sample(self, work: Work, logits: torch.Tensor) -> Samples:
        setup, suppressed = work.setup, self._model.suppressed_tokens
        owner, generated = self._generated.get(work.slot, (None, []))
        if owner is not setup:
            self._generated[work.slot] = setup, (generated := list(setup.generated))
        allowed = None
        if setup.matcher:
            setup.matcher.follow(generated, len(generated))
            allowed = setup.matcher.allowed(len(logits))
        sequence = setup.sampling, setup.seed, setup.prompt, generated
        sampled = sample(logits, *sequence, suppressed, allowed, setup.end_tokens)
        generated.append(sampled.token)
        rankings = (sampled.top_logprobs,) if sampled.top_logprobs else ()
        return Samples((sampled.token,), (sampled.logprob,), rankings)

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device).synchronize()


def _epilogue(phase: Product, y: torch.Tensor, step: Step) -> torch.Tensor:
    match phase.epilogue:
        case Epilogue.ADD:
            return step.buffers[Buffer.RESIDUAL] + y
        case Epilogue.STORE:
            return y
        case Epilogue.GATE:
            gate, up = y.chunk(2, -1) if phase.parts_of_each == 2 else (y[:, ::2], y[:, 1::2])
            if isinstance(clamp := phase.activation, ClampedGate):
                gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
                return (up + 1) * gate * (clamp.slope * gate).sigmoid()
            return ACTIVATIONS[phase.activation](gate) * up
        case Epilogue.GATE_EMBEDDING:
            assert step.layer_embeddings is not None
            return ACTIVATIONS[phase.activation](y) * step.layer_embeddings[:, phase.layer]
        case Epilogue.LOGITS:
            return y.div_(phase.cap).tanh_().mul_(phase.cap) if phase.cap else y
        case _:
            assert_never(phase.epilogue)


def _route(logits: torch.Tensor, experts: Experts, factors: torch.Tensor | None) -> Routes:
    """Of equal experts the first is chosen."""
    logits, shared = logits[:, : experts.routed], logits[:, experts.routed : experts.count]
    ranked = logits.argsort(dim=1, descending=True, stable=True)
    chosen = ranked[:, : experts.chosen - experts.has_shared]
    weights = logits.softmax(1).gather(1, chosen)
    if experts.normalised:
        weights /= weights.sum(1, keepdim=True)
    if factors is not None:
        weights *= factors[chosen]
    chosen = functional.pad(chosen, (0, shared.shape[1]), value=experts.routed)
    weights = torch.cat([weights, shared.sigmoid()], 1)
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts.count).tolist()
    return Routes(
        order // experts.chosen, chosen.flatten()[order], weights.reshape(-1, 1)[order], counts
    )


def _cpu_has_bf16() -> bool:
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(present for name, present in features.items() if "bf16" in name)
