"""The host's side of rows.cu."""

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import read_struct
from ...weights.formats import BF16, PACKED
from ..config import TILE, WARPS, Shape, round_up, source
from ..weights.matrix import MatrixArgument, layout_constants
from .steps import Paging, paging_of

THREADS, MOST_THREADS = 32 * WARPS, 1024
TABLE_FORMATS = BF16, PACKED
SOURCE = source("prefill/rows.cu")
ROWS_A_BLOCK = {"route": WARPS}

Arguments = read_struct(SOURCE.path, "Arguments", MatrixArgument, Paging)


def rows_source(shape: Shape) -> Source:
    return SOURCE.where(**layout_constants(TABLE_FORMATS), EXPERT_PLACES=shape.expert_places)


class RowKernels:
    def __init__(self, shape: Shape, buffers: dict[str, Tensor], capacity: int, card: Card) -> None:
        self._card, self._shared = card, 4 * max(shape.sum_squares_width, 2 * shape.expert_places)
        self._hidden, self._source = shape.hidden_width, rows_source(shape)
        self._common = Arguments(
            epsilon=shape.model.epsilon,
            capacity=capacity,
            hidden=shape.model.hidden,
            hidden_width=shape.hidden_width,
            width=round_up(shape.model.hidden, TILE),
            paging=paging_of(shape),
            layers=shape.model.layers,
            layer_embedding_size=shape.model.layer_embedding,
        )
        self._common.point_to(buffers)

    def call(self, name: str, rows: int, **given: object) -> Call:
        return self._call(name, ceil_div(rows, ROWS_A_BLOCK.get(name, 1)), THREADS, rows, given)

    def norm(self, name: str, rows: int, **given: object) -> Call:
        """Trips bound a norm, so it has as many threads as let all rows start at once."""
        most = MOST_THREADS // ceil_div(rows, self._card.multiprocessors) // 32 * 32
        return self._call(name, rows, max(THREADS, min(self._hidden // 4, most)), rows, given)

    def _call(
        self, name: str, blocks: int, threads: int, rows: int, given: dict[str, object]
    ) -> Call:
        arguments = self._common.bytes_with(row_count=rows, threads=threads, **given)
        return Call(self._card.kernel(self._source, name), blocks, threads, arguments, self._shared)
