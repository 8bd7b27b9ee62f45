"""The kernel executor: owns the GPU memory, launches the kernel and collects its tokens."""

import math
import time
from collections.abc import Callable

import torch

from ...runtime.card import Card
from ..checkpoint import Weights
from ..options import ROWS, Launch
from ..pages import Capacity
from ..program import Kind, Phase, Program
from ..request import Request
from . import arguments
from .mailbox import ARRIVALS_OFFSET, Mailbox
from .packing import Packed, matrix_elements, pack, padded_size
from .shape import THREADS, TILE, WARPS, Shape, shape_of, workers_for

DEFAULT_STEPS = 1024
PATIENCE_SECONDS = 20  # far above any step, since other programs may take turns on the card
POLL_SECONDS = 20e-6
LOADING_BYTES = 256 << 20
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
        "tallies": arguments.TALLY_BYTES,
    }
    return {name: ROWS * size for name, size in per_row.items()} | {"step": arguments.STEP_BYTES}


def check_fit(program: Program, capacity: Capacity, launch: Launch, card: Card) -> None:
    """Needs only the config, so that it can refuse before any weights are downloaded."""
    shape = shape_of(program.model)
    if (launch.blocks or 1) > card.multiprocessors:
        raise ValueError(
            f"blocks={launch.blocks} cannot be resident together: "
            f"{card.name} has {card.multiprocessors} multiprocessors"
        )
    weights = 2 * sum(matrix_elements(program, shape).values())
    cache = program.model.layers * capacity.pages(shape.page) * shape.kv_heads * shape.page_bytes
    scratch = sum(buffer_sizes(shape, capacity.context).values()) + LOADING_BYTES
    if weights + cache + scratch > (free := card.free_bytes()):
        raise torch.OutOfMemoryError(
            f"the weights ({weights / 1e9:.1f} GB), kv_tokens={capacity.kv_tokens} "
            f"({cache / 1e9:.1f} GB) and scratch memory ({scratch / 1e9:.1f} GB) do not fit "
            f"the {free / 1e9:.1f} GB that are free on {card.name}"
        )


class KernelExecutor:
    def __init__(
        self, program: Program, weights: Weights, capacity: Capacity, launch: Launch, card: Card
    ) -> None:
        model, device = program.model, card.device
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, device, card
        shape = self.shape = shape_of(model)
        self.page_tokens = shape.page
        source = arguments.kernel_source(shape, len(program.phases), card.shared_bytes)
        self._kernel = card.kernel(source, "engine")

        self._packed = pack(program, weights, shape, device)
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
        self.arguments.score_scale = math.log2(math.e) / math.sqrt(model.head_size)
        self.configure(launch)

    def configure(self, launch: Launch) -> None:
        """Nothing that is packed or compiled depends on the launch."""
        self.blocks = launch.blocks or self._card.multiprocessors
        self._per_phase = launch.per_phase
        steps = 1 if launch.per_phase else launch.steps or DEFAULT_STEPS
        shape, context = self.shape, self.capacity.context
        mailbox = self._mailbox = Mailbox(self._card, context, shape.page, steps, shape.vocabulary)
        self.arguments.control = mailbox.uploaded.data_ptr()
        self.arguments.arrivals = mailbox.uploaded.data_ptr() + ARRIVALS_OFFSET
        self.arguments.journal = mailbox.journal.data_ptr()
        self.arguments.journal_width = steps
        self.arguments.stop = mailbox.stop.data_ptr()
        self.arguments.chunk = launch.chunk or ROWS
        self.arguments.program[:] = list(map(self._encode, self.program.phases, self._packed))

    def _encode(self, phase: Phase, packed: Packed) -> arguments.Phase:
        def address(tensor: torch.Tensor | None) -> int | None:
            return None if tensor is None else tensor.data_ptr()

        rows, columns = padded_size(phase, self.shape) if phase.weights else (0, 0)
        is_product = rows and phase.kind is not Kind.EMBED
        is_attention = phase.kind is Kind.ATTENTION
        return arguments.Phase(
            kind=phase.kind,
            index=phase.index,
            columns=columns,
            tiles=rows // TILE,
            workers=workers_for(rows // TILE, self.blocks) if is_product else self.blocks,
            matrix=address(self.cache[phase.index] if is_attention else packed.matrix),
            input=address(self.buffers[INPUTS.get(phase.kind, "normed")]),
            bias=address(packed.bias),
            gain=address(packed.gain),
        )

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        mailbox = self._mailbox
        with self._card.current():
            try:
                mailbox.post(requests)
                self._launch()
                mailbox.read_back()
                while not self._card.is_idle():
                    mailbox.deliver(requests)
                    if interrupted():
                        mailbox.stop.fill_(1)
                    time.sleep(POLL_SECONDS)
            finally:  # whatever happened, the kernel must be gone before its memory is reused
                mailbox.stop.fill_(1)
                self._card.synchronize()
            mailbox.deliver(requests)
            if fault := mailbox.control.fault:
                self.buffers["span_tickets"].zero_()
                raise TimeoutError(self._explain(fault))
        for request, sequence in zip(requests, mailbox.control.sequences, strict=False):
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
