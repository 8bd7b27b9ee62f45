"""The blocked algorithm of `reference.py`, as launches.

Tensors here are float32 and have one batch dimension, and no size is zero. Results are
column-major. Nothing waits for the GPU.
"""

from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.card import Card
from . import plan

LARGEST_COUNT = 1 << 30  # of matrices, rows or columns, which the kernels count in 32 bits
PROJECT_SHARED = 4 * 2 * 64 * 36 * 4
SUBTRACT_SHARED = 2 * 2 * 64 * 68 * 4
TRANSPOSE_SHARED = 64 * 65 * 4


class View(NamedTuple):
    """The kernels' `Matrices`. Slicing a tensor would cost more than the launch."""

    address: int
    matrix_stride: int
    row_stride: int
    column_stride: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor.data_ptr(), *tensor.stride())

    def at(self, row: int, column: int = 0, matrix: int = 0) -> "View":
        address, matrices, rows, columns = self
        offset = matrix * matrices + row * rows + column * columns
        return View(address + 4 * offset, matrices, rows, columns)

    def is_aligned(self, rows: int) -> bool:
        """Whether every column is made of whole 16-byte runs."""
        steps = self.address // 4 | self.matrix_stride | self.column_stride | rows
        return self.row_stride == 1 and steps % 4 == 0


# Each kernel's `Arguments`: its views, a pointer if it has one, and its integers.
_PANEL, _UPDATE, _DIRECT, _COPY = (
    Struct(layout + "0q").pack for layout in ("12qq7i", "12qq8i", "16q5i", "8q4i")
)
_IDENTITY = View(0, 0, 0)


def factor(card: Card, a: Tensor, factored: Tensor, tau: Tensor, tf32: bool) -> None:
    """Fills `factored` and `tau`. `a` may be `factored` itself."""
    batch, m, n = shape = a.shape
    taus, width = View.of(tau), plan.panel_width(m, card.multiprocessors)
    if n <= width:
        _Launcher(card, shape, tf32).panel(View.of(a), View.of(factored), taus, m, n)
        return

    working = factored
    if padding := plan.working_rows(batch, m, n) - m:
        padded = a.new_empty(batch, n, m + padding).mT
        padded[:, m:] = 0
        working = padded[:, :m]
    copy(card, a, working)
    work, launcher = View.of(working), _Launcher(card, shape, tf32, padding)
    for j in range(0, min(m, n), width):
        corner, factors, count = work.at(j, j), taus.at(j), min(width, m - j)
        launcher.panel(corner, corner, factors, m - j, min(width, n - j))
        if (later := n - j - width) > 0:
            launcher.update(corner, factors, work.at(j, j + width), m - j, count, later, True)
    if padding:
        pack(card, working, factored, only_upper=False)


def multiply(
    card: Card, v: Tensor, tau: Tensor, c: Tensor | None, out: Tensor, transpose: bool, tf32: bool
) -> None:
    """out = Qc or Q'c. Without c, it is Q's leading columns. v has its rows 1 apart."""
    (_, m, n), k = out.shape, tau.shape[1]
    launcher = _Launcher(card, out.shape, tf32)
    vectors, taus, result = View.of(v), View.of(tau), View.of(out)
    source = _IDENTITY if c is None else View.of(c)
    if launcher.direct(vectors, taus, source, result, m, k, n, transpose):
        return
    if c is None:
        out.zero_().diagonal(dim1=1, dim2=2).fill_(1)
    else:
        copy(card, c, out)
    starts = range(0, k, plan.BLOCK)
    for j in starts if transpose else reversed(starts):
        left = j if c is None else 0  # the identity's earlier columns are zero from row j down
        count, target = min(plan.BLOCK, k - j), result.at(j, left)
        launcher.update(vectors.at(j, j), taus.at(j), target, m - j, count, n - left, transpose)


def copy(card: Card, source: Tensor, target: Tensor) -> None:
    batch, m, n = source.shape
    if source.stride(2) >= source.stride(1) or min(m, n) < 16:
        target.copy_(source)  # at the roof already
        return
    blocks = batch * plan.ceil_div(m, 64) * plan.ceil_div(n, 64)
    arguments = _COPY(*View.of(source), *View.of(target), batch, m, n, False)
    card.kernel(plan.COPY, "transpose").launch(blocks, 256, arguments, shared=TRANSPOSE_SHARED)


def pack(card: Card, source: Tensor, target: Tensor, only_upper: bool) -> None:
    """As many of the leading rows as the dense `target` has. `source` has its rows 1 apart."""
    arguments = _COPY(*View.of(source), *View.of(target), *target.shape, only_upper)
    card.kernel(plan.COPY, "pack").launch(plan.ceil_div(target.numel(), 2048), 256, arguments)


class _Launcher:
    """The launches of one call, and the scratch memory that they share."""

    def __init__(self, card: Card, shape: torch.Size, tf32: bool, padding: int = 0) -> None:
        """Every column is followed by `padding` zeros, which the kernels may read and write."""
        batch, m, n = shape
        if max(shape) > LARGEST_COUNT:
            raise ValueError(f"each size may be at most 2**30, and they are {batch} x {m} x {n}")
        self._card, self._batch, self._tf32 = card, batch, tf32 and m >= plan.FEWEST_TF32_ROWS
        self._padding = padding
        self._tiles: Tensor | None = None
        self._mailboxes: Tensor | None = None
        self._exchanges = 0

    def panel(self, source: View, target: View, tau: View, rows: int, columns: int) -> None:
        shape = plan.panel(self._batch, rows, columns, self._card.multiprocessors)
        mailboxes = self._mailboxes_of(shape.mailbox_words) if shape.mailbox_words else 0
        aligned = source.is_aligned(rows + self._padding), target.is_aligned(rows + self._padding)
        sizes = self._batch, rows, columns, shape.team_size
        arguments = _PANEL(*source, *target, *tau, mailboxes, *sizes, *aligned, self._exchanges)
        self._card.kernel(shape.source, "panel").launch(
            shape.blocks, shape.threads, arguments, shared=shape.shared, cooperative=bool(mailboxes)
        )
        self._exchanges += shape.exchanges

    def direct(
        self, v: View, tau: View, source: View, target: View, m: int, k: int, n: int, forward: bool
    ) -> bool:
        """Launches nothing, and says so, if the work is large enough for tiles."""
        if shape := plan.direct(self._batch, m, k, n):
            arguments = _DIRECT(*v, *source, *target, *tau, self._batch, m, k, n, forward)
            self._card.kernel(shape.source, "direct").launch(shape.blocks, 128, arguments)
        return shape is not None

    def update(self, v: View, tau: View, c: View, m: int, k: int, n: int, forward: bool) -> None:
        """Applies k reflectors, at most a block of them, to m x n entries in place."""
        if self.direct(v, tau, c, c, m, k, n, forward):
            return
        aligned = v.is_aligned(m + self._padding) and c.is_aligned(m + self._padding)
        shape = plan.update(self._batch, m, n, aligned, self._tf32, self._card.multiprocessors)
        project = self._card.kernel(shape.source, "project")
        weigh = self._card.kernel(shape.source, "weigh_forward" if forward else "weigh_backward")
        subtract = self._card.kernel(shape.source, "subtract")
        tiles, strips = self._tiles_of(shape.workspace_bytes), shape.strips
        cuts = shape.parts, shape.part_rows, shape.ranges, shape.range_rows
        for first in range(0, self._batch, shape.matrices):
            count = min(shape.matrices, self._batch - first)
            if first:
                v, c, tau = (view.at(0, 0, shape.matrices) for view in (v, c, tau))
            args = _UPDATE(*v, *c, *tau, tiles, m, k, n, strips, *cuts)
            project.launch(count * (1 + strips) * shape.parts, 128, args, shared=PROJECT_SHARED)
            weigh.launch(count * strips, 256, args, shared=plan.TILE_BYTES)
            subtract.launch(count * strips * shape.ranges, 128, args, shared=SUBTRACT_SHARED)

    def _tiles_of(self, size: int) -> int:
        if self._tiles is None or self._tiles.numel() < size:
            self._tiles = None  # first, so that the two never exist together
            self._tiles = torch.empty(size, dtype=torch.uint8, device=self._card.device)
        return self._tiles.data_ptr()

    def _mailboxes_of(self, words: int) -> int:
        if self._mailboxes is None or self._mailboxes.numel() < words:
            self._mailboxes = torch.zeros(words, dtype=torch.int64, device=self._card.device)
        return self._mailboxes.data_ptr()
