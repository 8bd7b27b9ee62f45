"""The program's phases as the launches of a pass."""

from collections.abc import Iterator
from typing import NamedTuple, assert_never

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.structs import Struct, address
from ...models.model import Experts
from ...program import (
    Advance,
    Attend,
    Buffer,
    Embed,
    EmbedGuess,
    EmbedLayers,
    Guess,
    Join,
    Pair,
    Phase,
    Product,
    Program,
    Recur,
    Route,
    Sample,
    Section,
    Settle,
    Stage,
    Tap,
)
from ...weights.formats import Format, Formats
from ..config import TERM, TILE, normed_name, round_up, shape_of
from ..memory import Memory, grouped_rows
from ..weights import layout
from . import gemm
from .attention import WIDEST_HEAD, Attention, Decoders, SpanPlan, TilePlan
from .recurrence import Recurrence, recurrence_source
from .rows import TABLE_FORMATS, RowKernels, rows_source
from .steps import Steps, steps_source


class Size(NamedTuple):
    """A pass's launches depend on these alone. All else is read on the card."""

    rows: int
    decoders: Decoders
    tiles: tuple[int, ...]  # of prompts' queries, for each variant of attention
    chunks: int = 0  # of prompts, if the model is recurrent


def pass_sources(program: Program, formats: Formats, card: Card) -> Iterator[Source]:
    shape = shape_of(program)
    for format in layout.kernel_formats(program, formats):
        yield from gemm.gemm_sources(program, format, card).values()
    for variant in range(len(shape.variants)):
        yield from (plan(shape, variant, card).source for plan in (TilePlan, SpanPlan))
    if program.model.recurrence:
        yield recurrence_source(shape)
    yield from (rows_source(shape), steps_source(program.model.vocabulary))


class Launches:
    def __init__(
        self, program: Program, memory: Memory, buffers: dict[str, Tensor], card: Card, blocks: int
    ) -> None:
        shape = self._shape = shape_of(program)
        program = program.until(Section.DRAFTER)
        self._program, self._memory, self._operands = program, memory, memory.operands
        self._buffers, self._capacity = buffers, len(buffers["scales"]) // 4
        self._gemm = gemm.Gemm(program, card, buffers["terms"], blocks)
        self._rows = RowKernels(shape, buffers, self._capacity, card)
        self._steps = Steps(program, buffers, card, blocks)
        self._attentions = [
            Attention(shape, variant, buffers, self._capacity, card, blocks)
            for variant in range(len(shape.variants))
        ]
        if shape.model.recurrence:
            self._recurrence = Recurrence(shape, buffers, self._capacity, card)
        phases = enumerate(program.phases)
        self._products = {n: self._product(n, p) for n, p in phases if isinstance(p, Product)}
        self._head = next(n for n, p in enumerate(program.phases) if p.writes is Buffer.LOGITS)
        self._expert_formats = {held for each, held in self._products.values() if each.groups}

    def body(self, size: Size) -> list[Call]:
        """Lists the launches up to the output layer."""
        calls = [self._steps.begin(size.rows)]
        if size.decoders:
            calls += [attention.list_spans() for attention in self._attentions]
        for number in range(self._head):
            calls += self._phase(number, size)
        return calls

    def head(self, rows: int, stages: frozenset[Stage]) -> list[Call]:
        """Lists the calls that take each sequence's last row to its next token."""
        norm = self._final_norm(rows, sources=self._buffers["last_rows"].data_ptr())
        product = self._gemm.calls(*self._products[self._head], rows)
        return [norm, *product, *self._steps.sample(rows, stages)]

    def context(self, rows: int) -> list[Call]:
        """Lists the calls that give a learned drafter its KV, and then leave no residual."""
        size = Size(rows, Decoders.NONE, (0,) * len(self._attentions))
        numbers = (n for n, phase in enumerate(self._program.phases) if phase.section)
        return [call for number in numbers for call in self._phase(number, size)]

    def logits(self, residual: Tensor, logits: Tensor) -> list[Call]:
        """Lists the calls that fill `logits`, from this row of the residual on."""
        head, format = self._products[self._head]
        arguments = gemm.Arguments.from_buffer_copy(head.bytes_with(output=logits.data_ptr()))
        norm = self._final_norm(len(logits), residual=residual.data_ptr())
        return [norm, *self._gemm.calls(arguments, format, len(logits))]

    def softmax(self, logits: Tensor, softmax: Tensor, scale: float) -> Call:
        """The launch finds each row's largest logit, and the log of its mass."""
        given = {"products": logits.data_ptr(), "softmax": softmax.data_ptr(), "scale": scale}
        return self._rows.call("sum_softmax", len(logits), width=logits.shape[1], **given)

    def _final_norm(self, rows: int, **given: int) -> Call:
        gain = address(self._operands.gains[self._head - 1])
        return self._rows.norm("normalise", rows, gain=gain, **given)

    def _phase(self, number: int, size: Size) -> Iterator[Call]:
        phase, rows, model = self._program.phases[number], size.rows, self._shape.model
        vector, gain = (
            address(self._operands.vectors[number]),
            address(self._operands.gains[number]),
        )
        match phase:
            case Embed() | EmbedLayers():
                yield self._rows.call(
                    "embed" if isinstance(phase, Embed) else "embed_for_layers",
                    rows,
                    table=self._operands.matrices[phase.matrix.name].argument(TABLE_FORMATS),
                    gain=vector,
                    scale=phase.scale,
                    width=round_up(model.layers * model.layer_embedding, TILE),
                )
            case Product() if phase.writes is Buffer.RESIDUAL or phase.sums_experts:
                if phase.restarts:
                    yield self._rows.call("clear_residual", rows)
                yield from self._add(phase, *self._products[number], rows, gain)
                return
            case Product() if phase.experts or isinstance(phase, Route):
                yield from self._sparse(phase, *self._products[number], rows, gain)
            case Product() if _leaves_terms(phase):
                product, format = self._products[number]
                cut = self._gemm.cut(product, format, rows, leaves_terms=True)
                yield self._gemm.call(product, format, rows, cut)
            case Product():
                yield from self._gemm.calls(*self._products[number], rows)
            case Attend():
                variant = self._shape.variant_of(phase.mixer)
                pages, tiles = self._memory.pages_of(phase.layer or 0), size.tiles[variant]
                terms = self._terms_of_projections(number - 1, rows)
                yield from self._attentions[variant].calls(
                    phase, pages, vector, gain, rows, tiles, size.decoders, **terms
                )
            case Recur():
                states, decodes = self._memory.pages_of(phase.layer or 0), bool(size.decoders)
                yield from self._recurrence.calls(states, vector, rows, decodes, size.chunks)
            case Join():
                yield self._rows.call("join", rows, gain=vector, has_two=bool(phase.branch_norms))
                for norm in range(1, 1 + len(phase.further_norms)):
                    normed = self._buffers[normed_name(norm)].data_ptr()
                    own = (gain or 0) + 4 * norm * self._shape.hidden_width
                    yield self._rows.norm("normalise", rows, gain=own, normed=normed)
            case Tap():
                yield self._rows.call("tap", rows, first_column=phase.number * model.hidden)
            case Pair():
                table = self._operands.matrices[phase.matrix.name].argument(TABLE_FORMATS)
                yield self._rows.call("pair", rows, table=table, gain=vector, scale=phase.scale)
            case Advance() | Sample() | Settle() | EmbedGuess() | Guess():
                pass  # `Steps` has the first two, and no pass has drafts
            case _:
                assert_never(phase)
        if phase.writes is Buffer.RESIDUAL and number + 1 < self._head:
            yield self._rows.norm("normalise", rows, gain=gain)

    def _terms_of_projections(self, number: int, rows: int) -> dict[str, int | None]:
        product, format = self._products[number]
        cut = self._gemm.cut(product, format, rows, leaves_terms=True)
        if cut.shares == 1 or not _leaves_terms(self._program.phases[number]):
            return {}
        terms = self._buffers["terms"].data_ptr()
        count = cut.terms(product.matrix.strips)
        return {"products": terms, "term_count": count, "bias": product.bias}

    def _add(
        self, phase: Product, product: Struct, format: Format, rows: int, gain: int | None
    ) -> Iterator[Call]:
        """The norm after a product also adds the terms that it has left."""
        if experts := phase.experts:
            cut = self._cut_of_groups(experts, rows)
            name = "combine_aside" if phase.is_aside else "combine_and_normalise"
            given = {"chosen": experts.chosen, "grouped_capacity": product.capacity}
            given |= {"experts": experts.count, "shares_aside": experts.has_shared_aside}
        else:
            cut = self._gemm.cut(product, format, rows, leaves_terms=True)
            name = "add_and_normalise" if cut.shares > 1 else "normalise"
            terms = self._buffers["terms"].data_ptr()
            given = {"products": terms, "term_count": cut.terms(product.matrix.strips)}
        yield self._gemm.call(product, format, rows, cut)
        yield self._rows.norm(name, rows, gain=gain, epsilon=self._shape.epsilon(phase), **given)

    def _sparse(
        self, phase: Product, product: Struct, format: Format, rows: int, factors: int | None
    ) -> Iterator[Call]:
        experts = phase.among if isinstance(phase, Route) else phase.experts
        assert experts
        cut = self._cut_of_groups(experts, rows)
        given = {
            "width": product.expert_tiles * TILE,
            "experts": experts.count,
            "chosen": experts.chosen,
            "sums_chosen": experts.normalised,
            "shares_expert": experts.has_shared,
            "grouped_capacity": product.capacity,
            "group_rows": cut.tokens,
        }
        if isinstance(phase, Route):
            yield from self._gemm.calls(product, format, rows)
            yield self._rows.call("route", rows, gain=factors, **given)
        else:
            normed = self._buffers[self._shape.input_name(phase)].data_ptr()
            yield self._rows.call("gather", rows, normed=normed, **given)
            yield self._gemm.call(product, format, rows, cut)

    def _cut_of_groups(self, experts: Experts, rows: int) -> gemm.Cut:
        """Both of the experts' products walk the same groups, though their formats may differ."""
        mean_rows = rows * experts.chosen / experts.count
        return min(self._gemm.cut_of_groups(held, mean_rows) for held in self._expert_formats)

    def _product(self, number: int, phase: Product) -> tuple[Struct, Format]:
        shape, buffers = self._shape, self._buffers
        matrix = self._operands.matrices[phase.matrix.name]
        source, scales = shape.input_name(phase), "scales"
        if phase.experts and not phase.sums_experts:
            source, scales = "grouped", "grouped_scales"
        layer_width, operand = shape.layer_embedding_width, None
        match phase.writes:
            case _ if phase.sums_experts:  # the next kernel adds them up
                target, width = "grouped", shape.hidden_width
            case Buffer.RESIDUAL:
                target, width = "residual", shape.hidden_width
                operand = buffers[target].data_ptr()
            case Buffer.GATED:
                target, width = "gated", shape.model.layers * layer_width
                operand = (
                    buffers["layer_embeddings"].data_ptr() + 4 * (phase.layer or 0) * layer_width
                )
            case Buffer.LOGITS:
                target, width = "products", shape.model.vocabulary
            case Buffer.ASIDE:
                target, width = "aside", layout.expert_rows(phase)
            case _:
                target, width = "products", layout.expert_rows(phase)
        arguments = gemm.Arguments(
            matrix=matrix.argument([matrix.format]),
            input=buffers[source].data_ptr(),
            output=buffers[target].data_ptr(),
            scales=buffers[scales].data_ptr() if phase.norm else None,
            bias=address(self._operands.vectors[number]),
            operand=operand,
            groups=buffers["groups"].data_ptr() if phase.experts else None,
            group_count=address(buffers.get("group_count")),
            epilogue=TERM if phase.sums_experts else phase.epilogue,
            capacity=grouped_rows(phase, self._capacity),
            width=width,
            expert_tiles=layout.expert_rows(phase) // TILE,
            scale=phase.scale,
            cap=phase.cap or 0,
        )
        return arguments, matrix.format


def _leaves_terms(phase: Phase) -> bool:
    """Tells whether these are projections whose terms attention can add, a head at a time."""
    mixer = phase.mixer if isinstance(phase, Product) and phase.reads is Buffer.RESIDUAL else None
    return (
        mixer is not None
        and mixer.norm != "projection"
        and not mixer.is_gated
        and mixer.head_size <= WIDEST_HEAD
    )
