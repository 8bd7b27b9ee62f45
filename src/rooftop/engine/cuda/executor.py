"""The kernel executor: owns the GPU memory, launches the kernel and collects its tokens."""

import time
from collections.abc import Callable

import torch

from ...runtime.card import Card
from ..options import ROWS, Launch
from ..program import Kind, Phase, Program
from ..scheduler.pages import Capacity
from ..scheduler.request import Request
from ..weights.binding import Bound
from . import memory
from .chunks import divide
from .config import TILE, shape_of, workers_for
from .decode import kernel as arguments
from .decode.mailbox import ARRIVALS_OFFSET, Mailbox
from .prefill.runner import Prefill
from .structures import address, pointers
from .weights import layout
from .weights.matrix import Format, MatrixArgument
from .weights.operands import Operands, allocate, fill

DEFAULT_STEPS = 1024
PATIENCE_SECONDS = 20  # far above any step, since other programs may take turns on the card
POLL_SECONDS = 20e-6


class KernelExecutor:
    def __init__(
        self,
        program: Program,
        weights: Bound,
        plain: Format,
        capacity: Capacity,
        launch: Launch,
        card: Card,
    ) -> None:
        model, device = program.model, card.device
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, device, card
        shape = self.shape = shape_of(program)
        self.page_tokens = shape.page
        self._kernel = card.kernel(arguments.kernel_source(program, plain, card), "engine")

        self.operands = allocate(program, shape, plain, capacity.context, device)
        fill(program, self.operands, weights)
        sizes = memory.cache_bytes(shape, capacity)
        self.cache = torch.empty(sum(sizes) // 2, dtype=torch.bfloat16, device=device)
        own, lenders = (
            self.cache.view(torch.uint8).split(sizes),
            (x.attention.borrows for x in model.stack),
        )
        self._caches = [own[n if lender is None else lender] for n, lender in enumerate(lenders)]
        self.buffers = memory.zeroed(memory.step_bytes(program, shape, capacity.context), device)
        ends = sorted(model.end_tokens)
        self.buffers["end_tokens"] = torch.tensor(ends, dtype=torch.int32, device=device)

        self.arguments = arguments.new_arguments(len(program.phases))
        for name, pointer in pointers(self.arguments, self.buffers).items():
            setattr(self.arguments, name, pointer)
        self.arguments.end_token_count = len(ends)
        self.arguments.patience = PATIENCE_SECONDS * 10**9
        self.arguments.epsilon, self.arguments.cap = model.epsilon, model.logit_cap or 0
        self.arguments.clip = model.stack[0].attention.clip or 0
        self.prefill = Prefill(program, shape, capacity, card)
        self.configure(launch)

    def configure(self, launch: Launch) -> None:
        """No matrix and no kernel depends on the launch."""
        self.blocks = launch.blocks or self._card.multiprocessors
        self._per_phase, self._chunk = launch.per_phase, launch.chunk
        steps = 1 if launch.per_phase else launch.steps or DEFAULT_STEPS
        shape, context = self.shape, self.capacity.context
        mailbox = self._mailbox = Mailbox(
            self._card, context, shape.page, steps, shape.model.vocabulary
        )
        self.arguments.control = mailbox.uploaded.data_ptr()
        self.arguments.arrivals = mailbox.uploaded.data_ptr() + ARRIVALS_OFFSET
        self.arguments.journal = mailbox.journal.data_ptr()
        self.arguments.journal_width = steps
        self.arguments.stop = mailbox.stop.data_ptr()
        self.arguments.chunk = min(launch.chunk or ROWS, ROWS)
        self._bind()

    def update(self, weights: Bound) -> None:
        try:
            fill(self.program, self.operands, weights)
        finally:
            self._bind()  # a matrix that no longer packs well has moved
            if self.device.type == "cuda":  # steps run on another stream
                torch.cuda.current_stream(self.device).synchronize()

    def _bind(self) -> None:
        self.arguments.program[:] = list(map(self._encode, self.program.phases, self.operands))
        self.prefill.bind(self.operands, self._caches, self.blocks)

    def _encode(self, phase: Phase, operands: Operands) -> arguments.Phase:
        matrix = MatrixArgument() if operands.matrix is None else operands.matrix.argument()
        attended = f"attended {self.shape.variant_of(phase.attention)}"
        rows = {Kind.ATTENTION: attended, Kind.ATTENTION_OUT: attended, Kind.DOWN: "gated"}
        if phase.kind is Kind.ATTENTION:
            matrix.data = self._caches[phase.index].data_ptr()
        return arguments.Phase(
            matrix=matrix,
            rows=address(self.buffers[rows.get(phase.kind, "normed")]),
            vector=address(operands.vector),
            gain=address(operands.gain),
            kind=phase.kind,
            flags=arguments.flags_of(phase, self.shape),
            index=phase.index,
            workers=self._workers(phase),
            scale=arguments.scale_of(phase),
        )

    def _workers(self, phase: Phase) -> int:
        if phase.kind is Kind.JOIN:
            return min(ROWS, self.blocks)
        routes = phase.kind is Kind.GATE_UP and phase.experts  # which every block must
        if routes or not phase.weights or phase.kind in (Kind.EMBED, Kind.LAYER_EMBED):
            return self.blocks
        return workers_for(layout.expert_rows(phase) // TILE, self.blocks)

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        """A pass of prefill if one is due, and then steps: only one, if a prompt is waiting."""
        chunks, stepping = divide(requests, self._chunk)
        residuals = {c.request: self.prefill.last_residual(c) for c in chunks if c.yields_token}
        stepping += residuals
        steps = None if len(stepping) == len(requests) else 1 + bool(residuals)
        with self._card.current():
            try:
                if chunks:
                    self.prefill.run(chunks)
                if stepping:
                    self._mailbox.post(stepping, residuals, steps)
                    self._step(stepping, interrupted)
            finally:  # whatever happened, the kernels must be gone before their memory is reused
                self._mailbox.stop.fill_(1)
                self._card.synchronize()
            if stepping:
                self._collect(stepping)
        for chunk in chunks:
            if not chunk.yields_token:
                chunk.request.reach(chunk.end)

    def _step(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        self._launch()
        self._mailbox.read_back()
        while not self._card.is_idle():
            self._mailbox.deliver(requests)
            if interrupted():
                self._mailbox.stop.fill_(1)
            time.sleep(POLL_SECONDS)

    def _collect(self, requests: list[Request]) -> None:
        self._mailbox.deliver(requests)
        if fault := self._mailbox.control.fault:
            self.buffers["span_tickets"].zero_()
            raise TimeoutError(self._explain(fault))
        for request, sequence in zip(requests, self._mailbox.control.sequences, strict=False):
            request.reach(sequence.position)

    def _launch(self) -> None:
        phases = len(self.program.phases)
        # The step's token is appended by the ADVANCE that follows it.
        ranges = [(p, p + 1) for p in (*range(phases), 0)] if self._per_phase else [(0, phases)]
        for self.arguments.first, self.arguments.last in ranges:
            self._kernel.launch(
                self.blocks,
                arguments.THREADS,
                self.arguments,
                shared=self._card.shared_bytes,
                cooperative=True,
            )

    def _explain(self, fault: int) -> str:
        block, phase = (fault >> 16) - 1, fault & 0xFFFF
        return (
            f"the kernel gave up: {self.arguments.patience / 1e9:g} s into a step, block {block} "
            f"was still waiting in phase {phase} ({self.program.phases[phase].kind.name})"
        )
