"""The kernel executor: owns the GPU memory, launches the kernel and collects its tokens."""

import time
from collections.abc import Callable

import torch

from ...runtime.card import Card
from ..checkpoint import Weights
from ..options import ROWS, Launch, WeightFormat
from ..pages import Capacity
from ..program import Kind, Phase, Program
from ..request import Request
from . import arguments, prefill, sequences
from .chunks import divide
from .mailbox import ARRIVALS_OFFSET, Mailbox
from .matrix import Format, MatrixArgument, matrix_bytes
from .operands import Operands, allocate, fill, matrix_phases, padded_size
from .shape import THREADS, WARPS, Shape, shape_of, workers_for
from .structures import address

DEFAULT_STEPS = 1024
PATIENCE_SECONDS = 20  # far above any step, since other programs may take turns on the card
POLL_SECONDS = 20e-6
LOADING_BYTES = 256 << 20
PACKS_FROM_HIDDEN = 2048
INPUTS = {Kind.ATTENTION_OUT: "attended", Kind.DOWN: "gated"}  # all others read "normed"


def buffer_sizes(shape: Shape, context: int) -> dict[str, int]:
    """The bytes of each scratch buffer of arguments.cuh."""
    spans = -(-context // (WARPS * shape.page))
    per_row = {
        "residual": 4 * shape.hidden_width,
        "normed": 2 * shape.hidden_width,
        "energy": 4 * shape.energy_width,
        "qkv": 4 * shape.qkv_width,
        "attended": 2 * shape.attended_width,
        "gated": 2 * shape.gated_width,
        "span_parts": 4 * spans * shape.kv_heads * shape.group * shape.part_width,
        "span_tickets": 4 * shape.kv_heads,
        "logits": 4 * shape.vocabulary,
        "tallies": sequences.TALLY_BYTES,
    }
    return {name: ROWS * size for name, size in per_row.items()} | {"step": sequences.STEP_BYTES}


def choose_format(program: Program, asked: WeightFormat) -> Format:
    """Unpacking lengthens each phase, so it pays only where a step is bound by its bytes."""
    is_large = program.model.hidden >= PACKS_FROM_HIDDEN
    return Format.PACKED if asked == "packed" or (asked == "auto" and is_large) else Format.BF16


def check_fit(
    program: Program, format: Format, capacity: Capacity, launch: Launch, card: Card
) -> None:
    """Needs only the config, so that it can refuse before any weights are downloaded."""
    shape = shape_of(program.model)
    if (launch.blocks or 1) > card.multiprocessors:
        raise ValueError(
            f"blocks={launch.blocks} cannot be resident together: "
            f"{card.name} has {card.multiprocessors} multiprocessors"
        )
    weights = sum(matrix_bytes(*padded_size(p, shape), format) for p in matrix_phases(program))
    cache = program.model.layers * capacity.pages(shape.page) * shape.kv_heads * shape.page_bytes
    scratch = sum(buffer_sizes(shape, capacity.context).values()) + LOADING_BYTES
    scratch += prefill.pass_rows(capacity) * sum(prefill.row_bytes(shape).values())
    if weights + cache + scratch > (free := card.free_bytes()):
        raise torch.OutOfMemoryError(
            f"the weights ({weights / 1e9:.1f} GB), kv_tokens={capacity.kv_tokens} "
            f"({cache / 1e9:.1f} GB) and scratch memory ({scratch / 1e9:.1f} GB) do not fit "
            f"the {free / 1e9:.1f} GB that are free on {card.name}"
        )


class KernelExecutor:
    def __init__(
        self,
        program: Program,
        weights: Weights,
        format: Format,
        capacity: Capacity,
        launch: Launch,
        card: Card,
    ) -> None:
        model, device = program.model, card.device
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, device, card
        shape = self.shape = shape_of(model)
        self.page_tokens = shape.page
        source = arguments.kernel_source(program, format, card.shared_bytes)
        self._kernel = card.kernel(source, "engine")

        self.operands = allocate(program, shape, format, device)
        fill(program, shape, self.operands, weights)
        layer_bytes = capacity.pages(shape.page) * shape.kv_heads * shape.page_bytes
        self.cache = torch.empty(
            (model.layers, layer_bytes // 2), dtype=torch.bfloat16, device=device
        )
        # Zeroed, because the padding meets zero weights and must not be NaN.
        self.buffers = {
            name: torch.zeros(size, dtype=torch.uint8, device=device)
            for name, size in buffer_sizes(shape, capacity.context).items()
        }
        rotary = model.rope.table(capacity.context)
        padding = 0, 0, 0, (shape.head_width - shape.head_size) // 2
        self.buffers["rotary"] = torch.nn.functional.pad(rotary, padding).to(device)
        ends = sorted(model.end_tokens)
        self.buffers["end_tokens"] = torch.tensor(ends, dtype=torch.int32, device=device)

        self.arguments = arguments.new_arguments(len(program.phases))
        for name, buffer in self.buffers.items():
            setattr(self.arguments, name, buffer.data_ptr())
        self.arguments.end_token_count = len(ends)
        self.arguments.patience = PATIENCE_SECONDS * 10**9
        self.arguments.epsilon = model.epsilon
        self.arguments.score_scale = shape.score_scale
        self.prefill = prefill.Prefill(program, format, capacity, self.buffers["rotary"], card)
        self.configure(launch)

    def configure(self, launch: Launch) -> None:
        """No matrix and no kernel depends on the launch."""
        self.blocks = launch.blocks or self._card.multiprocessors
        self._per_phase, self._chunk = launch.per_phase, launch.chunk
        steps = 1 if launch.per_phase else launch.steps or DEFAULT_STEPS
        shape, context = self.shape, self.capacity.context
        mailbox = self._mailbox = Mailbox(self._card, context, shape.page, steps, shape.vocabulary)
        self.arguments.control = mailbox.uploaded.data_ptr()
        self.arguments.arrivals = mailbox.uploaded.data_ptr() + ARRIVALS_OFFSET
        self.arguments.journal = mailbox.journal.data_ptr()
        self.arguments.journal_width = steps
        self.arguments.stop = mailbox.stop.data_ptr()
        self.arguments.chunk = min(launch.chunk or ROWS, ROWS)
        self._bind()

    def update(self, weights: Weights) -> None:
        try:
            fill(self.program, self.shape, self.operands, weights)
        finally:
            self._bind()  # a matrix that no longer packs well has moved
            if self.device.type == "cuda":  # steps run on another stream
                torch.cuda.current_stream(self.device).synchronize()

    def _bind(self) -> None:
        self.arguments.program[:] = list(map(self._encode, self.program.phases, self.operands))
        self.prefill.bind(self.operands, self.cache, self.blocks)

    def _encode(self, phase: Phase, operands: Operands) -> arguments.Phase:
        matrix = MatrixArgument() if operands.matrix is None else operands.matrix.argument()
        if phase.kind is Kind.ATTENTION:
            matrix.data = self.cache[phase.index].data_ptr()
        is_product = matrix.tiles and phase.kind is not Kind.EMBED
        return arguments.Phase(
            matrix=matrix,
            input=address(self.buffers[INPUTS.get(phase.kind, "normed")]),
            bias=address(operands.bias),
            gain=address(operands.gain),
            kind=phase.kind,
            index=phase.index,
            workers=workers_for(matrix.tiles, self.blocks) if is_product else self.blocks,
        )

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
                THREADS,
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
