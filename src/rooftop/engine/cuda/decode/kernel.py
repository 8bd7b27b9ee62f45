"""The host's side of engine.cu: its constants, its arguments and its launch."""

import functools
import math
import operator
from typing import assert_never

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, address
from ...options import Launch
from ...program import (
    Advance,
    Attend,
    Buffer,
    Embed,
    EmbedGuess,
    EmbedLayers,
    Epilogue,
    Guess,
    Join,
    Pair,
    Phase,
    Place,
    Product,
    Program,
    Reader,
    Recur,
    Route,
    Sample,
    Settle,
    Tap,
)
from ...weights.formats import BF16, Formats
from ..config import (
    SEQUENCE_ROWS,
    STEP_ROWS,
    TILE,
    WARPS,
    Op,
    Shape,
    constants_of,
    epilogue_constants,
    normed_name,
    score_scale,
    shape_of,
    source,
    workers_for,
)
from ..mailbox import Mailbox
from ..memory import Memory
from ..sampler import structs as sampler
from ..weights import layout
from ..weights.matrix import layout_constants, unit_bytes
from .drafts.forecast import drafting_constants, first_forecast
from .handovers import Handover, plan_handovers
from .structs import Flag, Mark, PhaseArgument, arguments_struct

LOADED_LATENCY = 1.43e-6  # of a copy, while memory runs at its full rate
SLICE_SECONDS = 0.04
THREADS = 32 * (WARPS + 4)
TIMEOUT_SECONDS = 20  # far above any step, since other programs may take turns on the card


def op_of(phase: Phase) -> Op:
    match phase:
        case Advance():
            return Op.ADVANCE
        case Embed():
            return Op.EMBED
        case EmbedLayers():
            return Op.EMBED_LAYERS
        case Product():
            return Op.HEAD if phase.writes is Buffer.LOGITS else Op.PRODUCT
        case Attend():
            return Op.PLACE if isinstance(phase, Place) else Op.ATTEND
        case Recur():
            return Op.RECUR
        case Join():
            return Op.JOIN
        case Sample():
            return Op[phase.stage.name]
        case Settle():
            return Op.SETTLE
        case Tap():
            return Op.TAP
        case Pair():
            return Op.PAIR
        case EmbedGuess():
            return Op.EMBED_GUESS
        case Guess():
            return Op.GUESS
        case _:
            assert_never(phase)


def runs_beside_next(phase: Product) -> bool:
    """A recurrence's rates are a small product, and take the blocks that the large one leaves."""
    return phase.is_aside and phase.reads is Buffer.RESIDUAL


def flags_of(phase: Phase, handover: Handover, shape: Shape) -> Flag:
    holds = {Flag.OWN_EPSILON: shape.epsilon(phase) != shape.model.epsilon}
    if isinstance(phase, Product):
        holds[Flag.SPARSE], holds[Flag.SUMS_EXPERTS] = bool(phase.experts), phase.sums_experts
        holds[Flag.UNNORMED] = not phase.norm and phase.epilogue is not Epilogue.ADD
        holds[Flag.ASIDE], holds[Flag.RESTARTS] = phase.is_aside, phase.restarts
        holds[Flag.FROM_LAST] = runs_beside_next(phase)
        holds[Flag.HAS_FACTORS] = isinstance(phase, Route) and bool(phase.factors)
    elif isinstance(phase, Join):
        holds[Flag.TWO_BRANCHES] = bool(phase.branch_norms)
        holds[Flag.THREE_NORMS] = bool(phase.further_norms)
    elif isinstance(phase, Attend):
        holds[Flag.BORROWS] = phase.mixer.borrows is not None
        holds[Flag.SECOND_VARIANT] = shape.variant_of(phase.mixer) == 1
        holds[Flag.SKIPS_FIRST] = phase.skips_first
        holds[Flag.OF_BLOCK], holds[Flag.SEES_AHEAD] = phase.is_of_block, phase.sees_ahead
    return handover.flags | sum(flag for flag in holds if holds[flag])


def copies_in_flight(copy_bytes: int, card: Card) -> int:
    """Counts the copies that fill the bus. More would delay the hand-overs behind them."""
    if card.is_portable:
        return 3
    needed = card.memory_bandwidth * LOADED_LATENCY / card.multiprocessors
    return min(max(2, math.ceil(needed / copy_bytes)), 8)


def kernel_source(program: Program, formats: Formats, card: Card) -> Source:
    model, shape, held = program.model, shape_of(program), layout.kernel_formats(program, formats)
    phases = program.phases
    sparse = next((phase for phase in program.products() if phase.experts), None)
    experts = sparse and sparse.experts
    slot_units = max(unit_bytes(BF16), *(2 * unit_bytes(f) * f.is_quantised for f in held))
    flags = map(functools.partial(flags_of, shape=shape), phases, plan_handovers(phases))
    return source("decode/engine.cu").where(
        **shape.attention_constants(),
        **shape.recurrence_constants(),
        **layout_constants(held),
        **sampler.CONSTANTS,
        **drafting_constants(program, shape),
        **constants_of(Op, Flag),
        **epilogue_constants(program),
        **{f"MARK_{mark.name}": mark for mark in Mark},
        MARKS=len(Mark),
        OPS=sum({1 << op_of(phase) for phase in phases}),
        FLAGS=functools.reduce(operator.or_, flags),
        PHASES=len(phases),
        STEP_ROWS=STEP_ROWS,
        SEQUENCE_ROWS=SEQUENCE_ROWS,
        HIDDEN=model.hidden,
        HIDDEN_WIDTH=shape.hidden_width,
        SUM_SQUARES_WIDTH=shape.sum_squares_width,
        VOCABULARY=model.vocabulary,
        LAYERS=model.layers,
        LAYER_EMBEDDING_SIZE=model.layer_embedding,
        LAYER_EMBEDDING_WIDTH=shape.layer_embedding_width,
        EXPERTS=experts.count if experts else 0,
        CHOSEN=experts.chosen if experts else 0,
        SUMS_CHOSEN=bool(experts and experts.normalised),
        SHARES_EXPERT=bool(experts and experts.has_shared),
        SHARES_ASIDE=bool(experts and experts.has_shared_aside),
        EXPERT_TILES=layout.expert_rows(sparse) // TILE if sparse else 1,
        EXPERT_COLUMNS=layout.expert_columns(sparse) if sparse else 0,
        TEAM_SIZES=tuple(heads.team for heads in shape.variants),
        PORTABLE=card.is_portable,
        THREADS=THREADS,
        FETCHING_WARPS=3 if card.is_portable else 1,  # one warp's small copies reach only 2 TB/s
        AHEAD=2 if card.is_portable else 0,
        SHARED_BYTES=card.shared_bytes,
        SLOT_BYTES=WARPS * slot_units,
    )


class PersistentKernel:
    def __init__(self, program: Program, formats: Formats, card: Card) -> None:
        self._program, self._shape, self._card = program, shape_of(program), card
        self._formats = layout.kernel_formats(program, formats)
        self._kernel = card.kernel(kernel_source(program, formats, card), "engine")
        model, self._handovers = program.model, plan_handovers(program.phases)
        self.arguments = arguments_struct(len(program.phases))(
            timeout_ns=TIMEOUT_SECONDS * 10**9,
            slice_ns=round(SLICE_SECONDS * 1e9),
            epsilon=model.epsilon,
            drafter_epsilon=self._shape.epsilon(program.phases[-1]),
            clip=self._shape.clip,
            cap=model.logit_cap or 0,
        )
        if model.drafter:
            with card.current():
                self.forecast = first_forecast(program).to(card.device)
            self.arguments.drafting = self.forecast.data_ptr()

    def bind(self, memory: Memory, mailbox: Mailbox, launch: Launch) -> None:
        """Points the kernel at the memory, and must be repeated whenever that has moved."""
        self.blocks, self._per_phase = launch.blocks or self._card.multiprocessors, launch.per_phase
        self.arguments.point_to(memory.step_buffers | memory.paged_buffers | mailbox.buffers)
        self.arguments.fixed_drafts = launch.drafts or 0
        further = (memory.step_buffers.get(normed_name(number)) for number in (1, 2))
        self.arguments.further_normed[:] = list(map(address, further))
        numbers = range(len(self._program.phases))
        self.arguments.program[:] = [self._encode(number, memory) for number in numbers]

    def launch(self) -> None:
        phases = len(self._program.phases)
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

    def explain(self, fault: int) -> str:
        block, phase = (fault >> 16) - 1, fault & 0xFFFF
        return (
            f"the kernel gave up: {self.arguments.timeout_ns / 1e9:g} s into a step, block {block} "
            f"was still waiting in phase {phase} ({self._program.phases[phase].label})"
        )

    def _encode(self, number: int, memory: Memory) -> Struct:
        phase, shape, buffers = self._program.phases[number], self._shape, memory.step_buffers
        handover = self._handovers[number]
        encoded = PhaseArgument(
            vector=address(memory.operands.vectors[number]),
            gain=address(memory.operands.gains[number]),
            op=op_of(phase),
            flags=flags_of(phase, handover, shape),
            blanked=handover.blanked,
            index=phase.round if isinstance(phase, Sample) else phase.layer or 0,
            workers=self._workers(number),
        )
        if isinstance(phase, Tap):
            encoded.index = phase.number
        if isinstance(phase, Reader):
            matrix = memory.operands.matrices[phase.matrix.name]
            encoded.matrix, encoded.scale = matrix.argument(self._formats), phase.scale
            encoded.matrix.tiles //= layout.fold_of(phase)
            encoded.matrix.strips *= layout.fold_of(phase)
            units = min(WARPS, encoded.matrix.strips) << matrix.format.is_quantised
            encoded.queue = copies_in_flight(units * unit_bytes(matrix.format), self._card)
        if isinstance(phase, Product):
            encoded.epilogue = phase.epilogue
            is_twin = Flag.TWIN in handover.flags and phase.reads is Buffer.RESIDUAL
            encoded.rows = buffers["twin_normed" if is_twin else shape.input_name(phase)].data_ptr()
        elif isinstance(phase, Attend):
            encoded.matrix.data = memory.pages_of(phase.layer or 0)
            encoded.rows = buffers[shape.attended_name(phase.mixer)].data_ptr()
            encoded.scale = score_scale(phase.mixer)
            encoded.queue = copies_in_flight(WARPS * unit_bytes(BF16), self._card)
        elif isinstance(phase, Recur):
            encoded.matrix.data = memory.pages_of(phase.layer or 0)
            encoded.rows = buffers["gated"].data_ptr()
            encoded.gain = address(buffers.get(f"kept {phase.layer}"))
        return encoded

    def _workers(self, number: int) -> int:
        phase = self._program.phases[number]
        if isinstance(phase, Join | Pair | Place | EmbedGuess):
            return min(STEP_ROWS * (1 + isinstance(phase, Pair)), self.blocks)
        # Every block must route, which it does in the first product with experts.
        if not isinstance(phase, Product) or (phase.experts and not phase.sums_experts):
            return self.blocks
        tiles, blocks = layout.expert_rows(phase) // (layout.fold_of(phase) * TILE), self.blocks
        if runs_beside_next(phase):
            blocks = min(blocks, max(blocks - self._workers(number + 1), ceil_div(tiles, WARPS)))
        return workers_for(tiles, blocks)
