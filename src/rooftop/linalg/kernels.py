"""The blocked algorithm of `reference.py`, as scripts of launches.

Tensors here are float32 or float64, one stride steps through their batch, and no size is zero.
Results are fresh and column-major. Nothing waits for the GPU.
"""

import functools
import math
import struct
from collections.abc import Iterator
from itertools import pairwise

from ..runtime.card import Card
from ..runtime.integers import ceil_div
from . import plan
from .replay import NOWHERE, SCRATCH, Launch, Layout, Script, View

LARGEST_COUNT = 1 << 30  # of matrices, rows or columns, which the kernels count in 32 bits
TRANSPOSE_ENTRIES = 64 * 65
IDENTITY = View(NOWHERE)

remembered = functools.lru_cache(maxsize=256)


@remembered
def geqrf(card: Card, a: Layout, tf32: bool) -> Script:
    """Writes the script that factors the tensors (a, factored, tau). `a` may be `factored`."""
    writer, (m, n) = _Writer(card, a), a[0][-2:]
    factored, rows = View.dense(1, m, n), plan.working_rows(writer.batch, m, n, writer.itemsize)
    work = factored if rows == m else writer.scratch(rows, n)
    for _ in writer.lanes(m, n):
        writer.factor(View.of(0, a), work, View.dense(2, min(m, n)), m, n, tf32)
        if work != factored:
            writer.pack(work, factored, m, n)
    return writer.script()


@remembered
def qr(card: Card, a: Layout, columns: int, rows: int, tf32: bool) -> Script:
    """Writes the script for the tensors (a, q, r), where q has `columns` and r has `rows`.

    `a` may lie in either.
    """
    writer, (m, n) = _Writer(card, a), a[0][-2:]
    q, r, k = View.dense(1, m, columns), View.dense(2, rows, n), min(m, n)
    working_rows = plan.working_rows(writer.batch, m, n, writer.itemsize)
    if working_rows == rows:
        work, tau = r, writer.scratch(k, 1)
    else:  # r is written last, so it can hold tau until then
        work, tau = writer.scratch(working_rows, n), r
    for _ in writer.lanes(m, n):
        writer.factor(View.of(0, a), work, tau, m, n, tf32)
        if columns:  # never in TF32, which would cost Q the orthogonality that it is wanted for
            writer.multiply(work, tau, IDENTITY, q, (m, k, columns), False, False)
        writer.pack(work, r, rows, n, only_upper=True)
    return writer.script()


@remembered
def multiply(
    card: Card, v: Layout, tau: Layout, c: Layout | None, columns: int, transpose: bool, tf32: bool
) -> Script:
    """Writes the script for the tensors (v, tau, out, c).

    It leaves Qc or Q'c in `out`, or without c the leading columns of Q. v has its rows 1 apart.
    c may be `out` itself.
    """
    writer, m, k = _Writer(card, v, columns), v[0][-2], tau[0][-1]
    source, out = IDENTITY if c is None else View.of(3, c), View.dense(2, m, columns)
    writer.multiply(
        View.of(0, v), View.of(1, tau, 1), source, out, (m, k, columns), transpose, tf32
    )
    return writer.script()


@remembered
def substitute(card: Card, r: Layout, c: Layout, rcond: float, block: plan.Block) -> Script:
    """Writes the script for the tensors (r, c, x, ranks)."""
    writer, (n, columns) = _Writer(card, r), c[0][-2:]
    views = View.of(0, r), View.of(1, c), View.dense(2, n, columns), writer.ranks(3)
    integers = *_words(rcond), n, columns, plan.substitute_pitch(n, columns, writer.itemsize)
    writer.by_matrix(block, "substitute", views, integers)
    return writer.script()


@remembered
def invert(card: Card, r: Layout, c: Layout) -> Script:
    """Writes the script for the tensors (r, c, x, squares). r has its rows 1 apart."""
    (n, columns), triangle = c[0][-2:], View.of(0, r)
    writer = _Writer(card, r, columns)
    block = plan.invert(n, columns, writer.itemsize, triangle.is_aligned(n))
    views = triangle, View.of(1, c), View.dense(2, n, columns)
    squares = View.dense(3, plan.inverting_warps(n), 2)
    solved = writer.scratch(block.scratch_entries, 1)
    writer.by_matrix(block, "invert", (*views, squares, solved), (n, columns))
    return writer.script()


@remembered
def settle(card: Card, a: Layout, b: Layout, x: Layout, rcond: float, only_upper: bool) -> Script:
    """Writes the script for the tensors (a, b, x, ranks)."""
    sizes = a[0][-2], a[0][-1], b[0][-1]
    writer = _Writer(card, a, b[0][-1])
    block = plan.settle(*sizes, writer.itemsize, card.shared_bytes)
    views = View.of(0, a), View.of(1, b), View.of(2, x), writer.ranks(3)
    scratch = writer.scratch(block.scratch_entries, 1)
    writer.by_matrix(block, "settle", (*views, scratch), (*_words(rcond), *sizes, only_upper))
    return writer.script()


class _Writer:
    """Collects the launches of one call, and lays out the scratch memory that they share."""

    def __init__(self, card: Card, layout: Layout, columns: int = 0) -> None:
        *batch, m, n = layout[0]
        self.batch, self.itemsize = math.prod(batch), layout[3]
        if max(self.batch, m, n, columns) > LARGEST_COUNT:
            sizes = f"{self.batch} x {m} x {max(n, columns)}"
            raise ValueError(f"each size may be at most 2**30, and they are {sizes}")
        self._card, self._launches = card, list[Launch]()
        self._lanes, self._side_by_side = list[list[Launch]](), 1
        self._entries = 0  # of scratch memory that lasts for the whole call
        self._tile_entries = 0  # after those, for one update at a time

    def script(self) -> Script:
        entries = self._entries + self._tile_entries
        return Script(self._card, self._lanes or [self._launches], entries, self.itemsize)

    def lanes(self, m: int, n: int) -> Iterator[None]:
        """Makes each turn of the caller's loop write for one part of the batch, in a lane."""
        whole, is_mailed = self.batch, any(panel.letters for panel in self._panels(m, n).values())
        # Teams with mailboxes count on having the whole card.
        self._side_by_side = count = 1 if is_mailed else plan.lanes(whole, m, n)
        for first, end in pairwise(whole * i // count for i in range(count + 1)):
            self.batch, self._launches = end - first, []
            yield
            self._lanes.append([launch.from_matrix(first) for launch in self._launches])
            self._entries, self._tile_entries = self._entries + self._tile_entries, 0

    def ranks(self, tensor: int) -> View:
        """Describes an int64 for each matrix, in the entries that views count."""
        return View.dense(tensor, 8 // self.itemsize)

    def scratch(self, rows: int, columns: int, batch: int | None = None) -> View:
        assert not self._tile_entries
        view = View(SCRATCH, self._entries, rows * columns, 1, rows)
        self._entries += ceil_div((batch or self.batch) * rows * columns, 64) * 64
        return view

    def factor(self, a: View, work: View, tau: View, m: int, n: int, tf32: bool) -> None:
        """`work` is dense. If its columns are longer than m, their ends are kept at zero."""
        width = plan.panel_width(m, self.itemsize, self._card.multiprocessors)
        panels, padding = self._panels(m, n), work.column_stride - m
        mailboxes, exchanges = View(NOWHERE), 0
        if entries := 2 * max(panel.letters for panel in panels.values()):
            mailboxes = self.scratch(entries, 1, batch=1)
            self.pack(IDENTITY, mailboxes, entries, 1, source_rows=0, batch=1)
        if n > width:
            self._copy(a, work, m, n)
            a = work

        for j, panel in panels.items():
            source, corner, rows, columns = a.at(j, j), work.at(j, j), m - j, min(width, n - j)
            aligned = source.is_aligned(rows + padding), corner.is_aligned(rows + padding)
            integers = self.batch, rows, columns, panel.team_size, *aligned, exchanges
            kernel, views = (
                self._card.kernel(panel.source, "panel"),
                (source, corner, tau.at(j), mailboxes),
            )
            is_mailed = panel.letters > 0
            launch = Launch(kernel, panel.blocks, panel.threads, views, integers, panel.shared)
            self._launches.append(launch._replace(cooperative=is_mailed))
            exchanges += panel.exchanges * is_mailed
            if (later := n - j - width) > 0:
                sizes, c = (rows, min(width, rows), later), work.at(j, j + width)
                self._update(corner, tau.at(j), c, sizes, True, self._rounds(m, tf32), padding)

    def multiply(
        self,
        v: View,
        tau: View,
        c: View,
        out: View,
        sizes: tuple[int, int, int],
        transpose: bool,
        tf32: bool,
    ) -> None:
        """`sizes` are the rows, the reflectors and the columns."""
        if self._direct(v, tau, c, out, sizes, transpose):
            return
        m, k, n = sizes
        self._copy(c, out, m, n)
        starts, rounds = range(0, k, plan.BLOCK), self._rounds(m, tf32)
        for j in starts if transpose else reversed(starts):
            left = j if c == IDENTITY else 0  # its earlier columns are zero from row j down
            block = m - j, min(plan.BLOCK, k - j), n - left
            self._update(v.at(j, j), tau.at(j), out.at(j, left), block, transpose, rounds)

    def pack(
        self,
        source: View,
        target: View,
        rows: int,
        columns: int,
        *,
        source_rows: int | None = None,
        only_upper: bool = False,
        batch: int | None = None,
    ) -> None:
        """Fills a dense target. Rows past `source_rows` become zero."""
        batch, kept = batch or self.batch, rows if source_rows is None else source_rows
        kernel, blocks = (
            self._card.kernel(plan.copy(self.itemsize), "pack"),
            ceil_div(batch * rows * columns, 2048),
        )
        integers = batch, rows, columns, kept, only_upper
        self._launches.append(Launch(kernel, blocks, 256, (source, target), integers))

    def by_matrix(
        self, block: plan.Block, name: str, views: tuple[View, ...], integers: tuple[int, ...]
    ) -> None:
        kernel = self._card.kernel(block.source, name)
        self._launches.append(
            Launch(kernel, self.batch * block.count, block.threads, views, integers, block.shared)
        )

    def _panels(self, m: int, n: int) -> dict[int, plan.Panel]:
        """Plans each panel, by its first column."""
        card = self._card
        width = plan.panel_width(m, self.itemsize, card.multiprocessors)
        facts = self.itemsize, card.multiprocessors // self._side_by_side, not card.is_portable
        starts = range(0, min(m, n), width)
        return {j: plan.panel(self.batch, m - j, min(width, n - j), *facts) for j in starts}

    def _copy(self, source: View, target: View, m: int, n: int) -> None:
        rows = target.column_stride
        if source.column_stride >= source.row_stride or min(m, n) < 16:
            self.pack(source, target, rows, n, source_rows=m)
            return
        kernel = self._card.kernel(plan.copy(self.itemsize), "transpose")
        blocks, integers = (
            self.batch * ceil_div(rows, 64) * ceil_div(n, 64),
            (self.batch, rows, n, m, False),
        )
        self._launches.append(
            Launch(
                kernel, blocks, 256, (source, target), integers, TRANSPOSE_ENTRIES * self.itemsize
            )
        )

    def _direct(
        self, v: View, tau: View, c: View, out: View, sizes: tuple[int, int, int], forward: bool
    ) -> bool:
        """Adds the direct kernel, or returns False if the work is large enough for tiles."""
        if shape := plan.direct(self.batch, *sizes, self.itemsize):
            kernel, integers = (
                self._card.kernel(shape.source, "direct"),
                (self.batch, *sizes, forward),
            )
            self._launches.append(Launch(kernel, shape.blocks, 128, (v, c, out, tau), integers))
        return shape is not None

    def _update(
        self,
        v: View,
        tau: View,
        c: View,
        sizes: tuple[int, int, int],
        forward: bool,
        tf32: bool,
        padding: int = 0,
    ) -> None:
        """Applies at most a block of reflectors in place."""
        if self._direct(v, tau, c, c, sizes, forward):
            return
        m, _, n = sizes
        aligned = v.is_aligned(m + padding) and c.is_aligned(m + padding)
        slots = plan.update_slots(self._card.multiprocessors, self._card.shared_bytes)
        shape = plan.update(
            self.batch, m, n, self.itemsize, aligned, tf32, slots, self._side_by_side
        )
        self._tile_entries = max(self._tile_entries, shape.workspace_entries)
        integers = (
            *sizes,
            shape.strips,
            shape.parts,
            shape.part_rows,
            shape.ranges,
            shape.range_rows,
        )
        weigh = "weigh_forward" if forward else "weigh_backward"
        steps = (
            ("project", (1 + shape.strips) * shape.parts, 128, plan.PROJECT_SHARED),
            (weigh, shape.strips, 256, plan.TILE_ENTRIES * self.itemsize),
            ("subtract", shape.strips * shape.ranges, 128, plan.SUBTRACT_SHARED),
        )
        for first in range(0, self.batch, shape.matrices):
            count = min(shape.matrices, self.batch - first)
            views = *(view.at(0, 0, first) for view in (v, c, tau)), View(SCRATCH, self._entries)
            for name, blocks, threads, shared in steps:
                kernel = self._card.kernel(shape.source, name)
                self._launches.append(
                    Launch(kernel, count * blocks, threads, views, integers, shared)
                )

    def _rounds(self, rows: int, tf32: bool) -> bool:
        return tf32 and self.itemsize == 4 and rows >= plan.FEWEST_TF32_ROWS


def _words(value: float) -> tuple[int, ...]:
    """Passes a double first among a launch's integers."""
    return struct.unpack("2i", struct.pack("d", min(value, 1e38)))
