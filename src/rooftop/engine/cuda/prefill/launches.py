"""The program's phases as the launches of one pass of prefill, with their arguments made ahead."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from ....runtime.card import Card
from ....runtime.integers import ceil_div
from ...program import Kind, Phase, Program
from ..config import MAX_EXPERTS, TILE, WARPS, Shape, round_up
from ..decode.kernel import scale_of
from ..memory import grouped_rows, stores_products
from ..structures import address, pointers
from ..weights import layout
from ..weights.operands import Operands, writes_residual
from . import attention as prefill_attention
from . import gemm
from . import rows as prefill_rows
from .gemm import Ending

Launch = Callable[[int], None]  # takes the number of rows


class Pass:
    def __init__(
        self,
        program: Program,
        shape: Shape,
        operands: list[Operands],
        caches: list[Tensor],
        buffers: dict[str, Tensor],
        attentions: list[prefill_attention.Attention],
        card: Card,
        blocks: int,
    ) -> None:
        self._shape, self._caches, self._buffers = shape, caches, buffers
        self._attentions, self._card = attentions, card
        self._capacity = len(buffers["scales"]) // 4
        self._gemm = gemm.Gemm(card, {o.matrix.format for o in operands if o.matrix}, blocks)
        self._launches: list[Launch] = []
        gain = None  # of the norm that the residual still awaits
        for phase, own in zip(program.phases, operands, strict=True):
            if phase.kind is Kind.HEAD:
                self._final_norm = self._row_arguments(gain=address(gain))
                self._head = self._product(phase, own)
                break
            if gain is not None:
                self._launches.append(
                    self._by_row("normalise", self._row_arguments(gain=address(gain)))
                )
            self._launches += self._launches_of(phase, own)
            gain = own.gain if writes_residual(phase) else None
        self._normalise = self._by_row("normalise", self._final_norm)

    def run(self, rows: int) -> None:
        """Up to the output layer."""
        for launch in self._launches:
            launch(rows)

    def write_logits(self, residual: Tensor, logits: Tensor) -> None:
        self._final_norm.residual, self._head.output = residual.data_ptr(), logits.data_ptr()
        self._normalise(len(logits))
        self._gemm.launch(self._head, len(logits))

    def sum_softmax(self, logits: Tensor) -> Tensor:
        """Each row's largest logit, and the log of its mass."""
        softmax = logits.new_empty(len(logits), 2)
        given = {"products": logits.data_ptr(), "softmax": softmax.data_ptr()}
        self._by_row("sum_softmax", self._row_arguments(width=logits.shape[1], **given))(
            len(logits)
        )
        return softmax

    def _launches_of(self, phase: Phase, own: Operands) -> Iterator[Launch]:
        model = self._shape.model
        if phase.kind in (Kind.EMBED, Kind.LAYER_EMBED) and own.matrix:
            arguments = self._row_arguments(
                table=own.matrix.argument(),
                gain=address(own.vector),
                scale=phase.scale,
                width=round_up(model.layers * model.layer_embedding, TILE),
            )
            yield self._by_row(
                "embed" if phase.kind is Kind.EMBED else "embed_for_layers", arguments
            )
        elif phase.kind is Kind.JOIN:
            yield self._by_row("join", self._row_arguments(gain=address(own.vector)))
        elif phase.kind is Kind.ATTENTION:
            yield self._attend(phase, own)
        elif phase.experts:
            yield from self._sparse(phase, own)
        elif own.matrix:
            yield partial(self._gemm.launch, self._product(phase, own))

    def _sparse(self, phase: Phase, own: Operands) -> Iterator[Launch]:
        experts, product = phase.experts, self._product(phase, own)
        assert experts
        arguments = self._row_arguments(
            width=layout.expert_rows(phase),
            experts=experts.count,
            chosen=experts.chosen,
            sums_chosen=experts.normalised,
            grouped_capacity=product.capacity,
        )
        if phase.kind is Kind.ROUTE:
            yield partial(self._gemm.launch, product)
            yield self._by_row("route", arguments, rows_a_block=WARPS)
            return
        share, gather = experts.chosen / experts.count, self._by_row("gather", arguments)

        def group(rows: int) -> None:
            arguments.group_rows = self._gemm.tiling_of_groups(rows * share).tokens
            gather(rows)

        if phase.kind is Kind.GATE_UP:
            yield group
        yield lambda rows: self._gemm.launch_groups(product, rows, rows * share)
        if phase.kind is Kind.DOWN:
            yield self._by_row("combine", arguments)

    def _product(self, phase: Phase, own: Operands) -> gemm.Arguments:
        assert own.matrix
        shape, buffers, rows = self._shape, self._buffers, layout.expert_rows(phase)
        is_sparse = phase.stacked is not None
        attended = f"attended {shape.variant_of(phase.attention)}"
        normed, scales = ("grouped", "grouped_scales") if is_sparse else ("normed", "scales")
        source = {Kind.ATTENTION_OUT: attended, Kind.DOWN: "gated"}.get(phase.kind, normed)
        if phase.kind is Kind.HEAD:
            ending, target, width = Ending.LOGITS, "products", shape.model.vocabulary
        elif phase.kind is Kind.GATE_UP:
            ending, target, width = Ending.GATED, "gated", 0
        elif phase.kind is Kind.LAYER_GATE:
            ending, target, width = Ending.OWN_GATED, "gated", shape.model.layers * shape.own_width
        elif is_sparse or stores_products(phase):
            ending, target, width = Ending.STORED, "products", rows
        else:
            ending, target, width = Ending.ADDED, "residual", shape.hidden_width
        return gemm.Arguments(
            matrix=own.matrix.argument(),
            input=buffers[source].data_ptr(),
            output=buffers[target].data_ptr(),
            scales=buffers[scales].data_ptr() if phase.norms else None,
            bias=address(own.vector),
            own=buffers["own"].data_ptr() + 4 * phase.index * shape.own_width,
            groups=buffers["groups"].data_ptr() if is_sparse else None,
            group_count=address(buffers.get("group_count")),
            ending=ending,
            capacity=grouped_rows(phase, self._capacity),
            width=width,
            expert_tiles=rows // TILE,
            is_gelu=phase.activation == "gelu",
            scale=phase.scale,
            cap=phase.cap or 0,
        )

    def _attend(self, phase: Phase, own: Operands) -> Launch:
        attention, variant = phase.attention, self._shape.variant_of(phase.attention)
        assert attention
        arguments = prefill_attention.Arguments(
            **pointers(prefill_attention.Arguments, self._buffers),
            tiles=self._buffers[f"tiles {variant}"].data_ptr(),
            attended=self._buffers[f"attended {variant}"].data_ptr(),
            rotary=address(own.vector),
            gains=address(own.gain),
            cache=self._caches[phase.index].data_ptr(),
            epsilon=self._shape.model.epsilon,
            clip=attention.clip or 0,
            scale=scale_of(phase),
            capacity=self._capacity,
            borrows=attention.borrows is not None,
        )
        return partial(self._attentions[variant].launch, arguments)

    def _row_arguments(self, **given: object) -> prefill_rows.Arguments:
        model = self._shape.model
        common: dict[str, object] = {
            **pointers(prefill_rows.Arguments, self._buffers),
            "epsilon": model.epsilon,
            "capacity": self._capacity,
            "hidden": model.hidden,
            "hidden_width": self._shape.hidden_width,
            "width": round_up(model.hidden, TILE),
            "layers": model.layers,
            "own_size": model.layer_embedding,
        }
        return prefill_rows.Arguments(**common | given)

    def _by_row(
        self, name: str, arguments: prefill_rows.Arguments, rows_a_block: int = 1
    ) -> Launch:
        kernel = self._card.kernel(prefill_rows.SOURCE, name)
        shared = 4 * max(self._shape.energy_width, 2 * MAX_EXPERTS)
        early = not self._card.is_portable

        def launch(rows: int) -> None:
            arguments.row_count = rows
            kernel.launch(
                ceil_div(rows, rows_a_block),
                prefill_rows.THREADS,
                arguments,
                shared=shared,
                early=early,
            )

        return launch
