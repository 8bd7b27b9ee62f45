"""A call's launches, worked out once for each layout of its tensors and then replayed.

Planning them takes longer than a small factorisation runs. A script holds no address and no data.
"""

import math
import struct
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..runtime.card import Card
from ..runtime.kernel import Kernel

# A view lies in one of these, or in the call's n-th tensor, counted from FIRST_TENSOR.
NOWHERE, SCRATCH, FIRST_TENSOR = range(3)
MOST_TENSORS = 4

# Sizes, strides, bytes past a multiple of 16, and the bytes of an entry.
Layout = tuple[tuple[int, ...], tuple[int, ...], int, int]


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.data_ptr() % 16, tensor.itemsize


def batch_stride(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """Returns the one stride that steps through all these dimensions, if there is one."""
    real = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    last = real[-1][1] if real else 0
    spans = (math.prod(size for size, _ in real[i + 1 :]) for i in range(len(real)))
    return last if all(s == last * n for (_, s), n in zip(real, spans, strict=True)) else None


class View(NamedTuple):
    """Describes matrices as the kernels' `Matrices` does."""

    place: int
    offset: int = 0  # from a multiple of 16 bytes
    matrix_stride: int = 0
    row_stride: int = 0
    column_stride: int = 0

    @classmethod
    def of(cls, tensor: int, layout: Layout, dimensions: int = 2) -> "View":
        sizes, strides, misalignment, itemsize = layout
        stride = batch_stride(sizes[:-dimensions], strides[:-dimensions])
        assert stride is not None
        return cls(FIRST_TENSOR + tensor, misalignment // itemsize, stride, *strides[-dimensions:])

    @classmethod
    def dense(cls, tensor: int, rows: int, columns: int = 1) -> "View":
        """Describes a fresh, column-major result."""
        return cls(FIRST_TENSOR + tensor, 0, rows * columns, 1, rows)

    def at(self, row: int, column: int = 0, matrix: int = 0) -> "View":
        step = matrix * self.matrix_stride + row * self.row_stride + column * self.column_stride
        return self._replace(offset=self.offset + step)

    def is_aligned(self, rows: int) -> bool:
        """Tells whether every column is made of aligned runs of four entries."""
        steps = self.offset | self.matrix_stride | self.column_stride | rows
        return self.row_stride == 1 and steps % 4 == 0


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    views: tuple[View, ...]  # the kernel's `Arguments` are these, and then the integers
    integers: tuple[int, ...]
    shared: int = 0
    cooperative: bool = False

    def from_matrix(self, first: int) -> "Launch":
        return self._replace(views=tuple(view.at(0, 0, first) for view in self.views))


class Script:
    """A lane is a series of launches. If there are two, each has a stream of its own."""

    def __init__(
        self, card: Card, lanes: list[list[Launch]], scratch_entries: int, itemsize: int
    ) -> None:
        self._card, self._lanes, self._scratch_entries = card, len(lanes), scratch_entries
        self._launches = []
        arguments, places = bytearray(), [0] * (FIRST_TENSOR + MOST_TENSORS)
        turns = sorted((i, lane) for lane, each in enumerate(lanes) for i in range(len(each)))
        for i, lane in turns:
            kernel, blocks, threads, views, integers, shared, cooperative = lanes[lane][i]
            start = len(arguments)
            for place, offset, *strides in views:
                places[place] |= 1 << 8 * len(arguments)
                arguments += struct.pack("4q", itemsize * offset, *strides)
            arguments += struct.pack(f"{len(integers)}i0q", *integers)
            launch = partial(kernel.launch, blocks, threads, shared=shared, cooperative=cooperative)
            self._launches.append((launch, slice(start, len(arguments)), lane))
        # All the arguments are one long integer, so one product adds an address wherever it is due.
        self._arguments, self._size = int.from_bytes(arguments, "little"), len(arguments)
        self._scratch_places, self._tensor_places = places[SCRATCH], places[FIRST_TENSOR:]

    def run(self, *tensors: Tensor) -> None:
        """Runs the script on the current stream, for tensors of the layouts it was written for."""
        total = self._arguments
        if self._scratch_entries:
            scratch = tensors[0].new_empty(self._scratch_entries)
            total += scratch.data_ptr() * self._scratch_places
        for tensor, places in zip(tensors, self._tensor_places, strict=False):
            total += (tensor.data_ptr() & ~15) * places
        packed = total.to_bytes(self._size, "little")
        if self._lanes == 1:
            for launch, span, _ in self._launches:
                launch(packed[span])
            return
        with self._card.forked() as streams:
            for launch, span, lane in self._launches:
                launch(packed[span], stream=streams[lane])
