"""The host's side of recurrence.cu."""

from collections.abc import Iterator

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import read_struct
from ...models import DeltaNet
from ..config import DELTA_SIZE, WARPS, Shape, source
from ..sampler.structs import CONSTANTS
from .steps import PassPlan

CONVOLVED_ROWS, STAGED_ROWS, SCANNED_COLUMNS = 8, 16, 16
SCANNING_THREADS = 8 * SCANNED_COLUMNS
DECODER_SHARED_BYTES = 4 * (3 * DELTA_SIZE + 4)

SOURCE = source("prefill/recurrence.cu")
Chunk, Arguments = (read_struct(SOURCE.path, name) for name in ("Chunk", "Arguments"))


def scanned_heads(mixer: DeltaNet) -> int:
    return max(count for count in range(1, 5) if mixer.heads // mixer.key_heads % count == 0)


def scan_shared_bytes(mixer: DeltaNet) -> int:
    staged = 4 * (2 * DELTA_SIZE + scanned_heads(mixer) * (SCANNED_COLUMNS + 4))
    return STAGED_ROWS * (2 * staged + 16 * (SCANNING_THREADS + 4))


def recurrence_source(shape: Shape) -> Source:
    mixer = shape.model.recurrence
    assert mixer
    return SOURCE.where(
        **shape.recurrence_constants(),
        **CONSTANTS,
        WARPS=WARPS,
        CONVOLVED_BYTES=shape.convolved_bytes,
        CONVOLVED_ROWS=CONVOLVED_ROWS,
        STAGED_ROWS=STAGED_ROWS,
        SCANNED_COLUMNS=SCANNED_COLUMNS,
        SCANNED_HEADS=scanned_heads(mixer),
        SCAN_SHARED_BYTES=scan_shared_bytes(mixer),
    )


class Recurrence:
    def __init__(self, shape: Shape, buffers: dict[str, Tensor], capacity: int, card: Card) -> None:
        assert shape.model.recurrence
        self._mixer, self._source, self._card = (
            shape.model.recurrence,
            recurrence_source(shape),
            card,
        )
        decoders = buffers["plan"].data_ptr() + PassPlan.decoders.offset
        self._common = Arguments(decoders=decoders, epsilon=shape.model.epsilon, capacity=capacity)
        self._common.point_to(buffers)

    def calls(
        self, states: int, vectors: int | None, rows: int, decodes: bool, chunks: int
    ) -> Iterator[Call]:
        given = {"states": states, "vectors": vectors, "row_count": rows, "chunk_count": chunks}
        arguments, heads = self._common.bytes_with(**given), self._mixer.heads

        def call(name: str, blocks: int, threads: int = 32 * WARPS, shared: int = 0) -> Call:
            return Call(self._card.kernel(self._source, name), blocks, threads, arguments, shared)

        if decodes:
            yield call("recur_decoders", rows * heads, shared=DECODER_SHARED_BYTES)
        if chunks:
            warps = ceil_div(rows, CONVOLVED_ROWS) * self._mixer.channels // DELTA_SIZE
            yield call("convolve", ceil_div(warps, WARPS))
            blocks = chunks * heads // scanned_heads(self._mixer) * DELTA_SIZE // SCANNED_COLUMNS
            yield call("scan", blocks, SCANNING_THREADS, scan_shared_bytes(self._mixer))
            yield call("gate_outputs", ceil_div(rows * heads, WARPS))
