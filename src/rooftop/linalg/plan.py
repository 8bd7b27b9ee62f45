"""Which kernel takes a piece of work, and in what shape: pure functions of sizes and the card."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from ..runtime.compiler import Source
from ..runtime.integers import ceil_div

CUDA = Path(__file__).with_name("cuda")

BLOCK = 64  # reflectors applied at once, and the side of the update's tiles
NARROW_BLOCK = 16  # for panels too tall for the card's registers at the full width
TILE_ENTRIES = BLOCK * BLOCK
WORKSPACE_BYTES = 48 << 20  # a batch that needs more is updated in pieces
PADDING_BYTES = 8 << 20  # with the workspace, under 64 MB
# Below this TF32 saves next to nothing, and its error is largest beside n eps.
FEWEST_TF32_ROWS = 512
PROJECT_SHARED = 4 * 2 * 64 * 36 * 4
SUBTRACT_SHARED = 2 * 2 * 64 * 68 * 4
UPDATE_BLOCKS_AT_ONCE = 3  # of `project` and `subtract`, that a multiprocessor has registers for
LARGEST_CLUSTER = 8
LANE_ENTRIES = 1 << 24  # with fewer, the host could not keep two lanes busy
ENOUGH_THREADS = 1 << 17  # to hide latency on any card

remembered = functools.lru_cache(maxsize=4096)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _source(name: str, itemsize: int, **constants: int) -> Source:
    return Source(CUDA / f"{name}.cu").where(ITEMSIZE=itemsize, **constants)


def copy(itemsize: int) -> Source:
    return _source("copy", itemsize)


def _most_runs(groups: int, itemsize: int) -> int:
    """A thread has 128 registers for its part of a tile, and 32 for the pivot column."""
    return min(32 // groups, 8) * 4 // itemsize


def panel_width(rows: int, itemsize: int, multiprocessors: int) -> int:
    in_registers = multiprocessors * 128 * _most_runs(BLOCK // 8, itemsize)
    return BLOCK if rows <= in_registers else NARROW_BLOCK


def working_rows(batch: int, rows: int, columns: int, itemsize: int) -> int:
    """Columns of whole 16-byte runs are updated faster, by more than one more copy costs."""
    padding = -rows % 4
    fits = columns < 1 << 17 and itemsize * batch * padding * columns <= PADDING_BYTES
    return rows + padding if fits and min(rows, columns) > 6 * BLOCK else rows


def lanes(batch: int, rows: int, columns: int) -> int:
    """Cuts a large batch into halves that run side by side.

    Each fills the multiprocessors that the other's panels and last waves of blocks leave idle.
    """
    is_large = min(rows, columns) > BLOCK and batch * rows * columns >= LANE_ENTRIES
    return min(batch, 2) if is_large else 1


@dataclass(frozen=True)
class Panel:
    source: Source
    blocks: int
    threads: int
    shared: int
    team_size: int
    letters: int  # in the mailboxes: none unless a team needs them
    exchanges: int  # at most, in any team


@remembered
def panel(
    batch: int, rows: int, columns: int, itemsize: int, multiprocessors: int, has_clusters: bool
) -> Panel:
    groups = _power_of_two(ceil_div(columns, 8))
    warps = min(_power_of_two(max(ceil_div(rows, 32), ceil_div(groups, 4))), 8)
    runs, most = ceil_div(rows, 16 * warps), _most_runs(groups, itemsize)
    alone = 5 * 4 // itemsize  # a block on its own has the registers for a fifth run of floats
    cluster = tiles = 1
    if runs <= max(most, alone):
        runs = runs if runs <= alone else most
    elif has_clusters and groups >= 4 and runs <= LARGEST_CLUSTER * most:
        cluster = _cluster(batch, runs, most, multiprocessors)
        runs = ceil_div(runs, cluster)
    else:
        # Smaller tiles shorten each step, while there are multiprocessors to spare.
        spare = ceil_div(rows, 64 * most) <= min(multiprocessors // batch, 16)
        runs = most // 2 if spare else most
        tiles = ceil_div(rows, 128 * runs)
    is_mailed, team_size = tiles > 1, max(min(tiles, multiprocessors), cluster)
    teams = min(batch, multiprocessors // team_size) if is_mailed else batch
    is_light = team_size == tiles == 1 and runs * (groups + 1) * itemsize <= 80
    shared = itemsize * 8 * groups * (4 * warps + 2 * cluster + 16) + 32
    source = _source(
        "panel_cluster" if cluster > 1 else "panel",
        itemsize,
        WARPS=warps,
        RUNS=runs,
        GROUPS=groups,
        CLUSTER=cluster,
        MAILED=is_mailed,
        STREAMED=tiles > team_size,
        BLOCKS_AT_ONCE=16 // warps if is_light else 1,
        SHARED_BYTES=shared,
    )
    return Panel(
        source,
        blocks=teams * team_size,
        threads=32 * warps,
        shared=shared,
        team_size=team_size,
        letters=teams * 2 * (team_size + 1) * 8 * groups if is_mailed else 0,
        exchanges=ceil_div(batch, teams) * (1 + 2 * columns),
    )


def _cluster(batch: int, runs: int, most: int, multiprocessors: int) -> int:
    """Takes the blocks that a panel needs, and more while they all run at once.

    A cluster lies within one GPC, so some multiprocessors are left over. The largest is slower.
    """
    size = _power_of_two(ceil_div(runs, most))
    while size < min(runs, LARGEST_CLUSTER // 2) and 2 * size * batch <= multiprocessors * 7 // 8:
        size *= 2
    return size


@dataclass(frozen=True)
class Direct:
    source: Source
    blocks: int


@remembered
def direct(batch: int, rows: int, reflectors: int, columns: int, itemsize: int) -> Direct | None:
    """Plans the direct kernel, or returns None if the work is large enough for tiles."""
    if rows > 512 or (rows > BLOCK and reflectors * columns > 1024):
        return None
    if rows > 256 and reflectors > NARROW_BLOCK and batch * columns < 256:
        return None  # so few warps would wait a microsecond for each reflector
    lanes = 8 if rows <= BLOCK else 32
    # Columns side by side share each load of a reflector, once there are threads to spare.
    side_by_side = (
        16 // itemsize if columns >= 4 and batch * columns * lanes > ENOUGH_THREADS else 1
    )
    source = _source(
        "direct",
        itemsize,
        LANES=lanes,
        ROWS=_power_of_two(ceil_div(rows, lanes)),
        COLUMNS=side_by_side,
    )
    return Direct(source, ceil_div(batch * ceil_div(columns, side_by_side) * lanes, 128))


@dataclass(frozen=True)
class Update:
    source: Source
    matrices: int  # in each piece of the batch
    strips: int
    parts: int
    part_rows: int
    ranges: int
    range_rows: int

    @property
    def workspace_entries(self) -> int:
        return self.matrices * (1 + self.strips) * self.parts * TILE_ENTRIES


def update_slots(multiprocessors: int, shared_limit: int) -> int:
    """Counts the blocks of an update that the card holds at once. The driver adds 1 KB to each."""
    fitting = (shared_limit + 1024) // (max(PROJECT_SHARED, SUBTRACT_SHARED) + 1024)
    return multiprocessors * min(fitting, UPDATE_BLOCKS_AT_ONCE)


@remembered
def update(
    batch: int,
    rows: int,
    columns: int,
    itemsize: int,
    aligned: bool,
    tf32: bool,
    slots: int,
    lanes: int = 1,
) -> Update:
    strips, steps = ceil_div(columns, BLOCK), ceil_div(rows, BLOCK)
    pieces = ceil_div(
        batch, max(WORKSPACE_BYTES // lanes // ((1 + strips) * TILE_ENTRIES * itemsize), 1)
    )
    matrices = ceil_div(batch, pieces)

    # One block adds up a strip's parts, so too many of them cost more than they save.
    most_parts = min(math.isqrt(2 * steps), max(4 * slots // (matrices * (1 + strips)), 1))
    part_steps = _steps_a_block(steps, matrices * (1 + strips), slots, most_parts)
    range_steps = _steps_a_block(steps, matrices * strips, slots, slots)
    return Update(
        _source("update", itemsize, VECTOR=16 // itemsize if aligned else 1, TF32=tf32),
        matrices,
        strips,
        parts=ceil_div(steps, part_steps),
        part_rows=BLOCK * part_steps,
        ranges=ceil_div(steps, range_steps),
        range_rows=BLOCK * range_steps,
    )


@dataclass(frozen=True)
class Block:
    """Describes a kernel that gives each matrix its own blocks."""

    source: Source
    threads: int
    shared: int
    scratch_entries: int = 0  # of each matrix
    count: int = 1  # likewise


def substitute_pitch(size: int, solutions: int, itemsize: int) -> int:
    """An odd count of 16-byte runs keeps neighbouring lines in different banks."""
    pack = 16 // itemsize
    return pack * (ceil_div(8 + size + solutions, pack) | 1)


@remembered
def substitute(size: int, solutions: int, itemsize: int, shared_limit: int) -> Block | None:
    """Plans the kernel, or returns None if the triangle and its solutions do not fit a block."""
    warps = ceil_div(size + solutions, 32)
    lines = ceil_div(size, 8) * 8 * substitute_pitch(size, solutions, itemsize)
    shared = itemsize * (lines + 2 * warps)
    fits = warps <= 128 // itemsize and shared <= shared_limit
    return Block(_source("substitute", itemsize), 32 * warps, shared) if fits else None


def invert(size: int, solutions: int, itemsize: int, aligned: bool) -> Block:
    """Plans a block for each strip of the identity and of the solutions."""
    tiles, strips, pack = ceil_div(size, BLOCK), ceil_div(solutions, BLOCK), 16 // itemsize
    source = _source("invert", itemsize, VECTOR=pack if aligned else 1, TF32=False)
    kept = max(tiles - 2, 0) * (tiles - 1 + 2 * strips) // 2
    shared = 2 * BLOCK * (BLOCK + pack) * itemsize
    return Block(source, 128, shared, kept * TILE_ENTRIES, tiles + strips)


def inverting_warps(size: int) -> int:
    return 4 * ceil_div(size, BLOCK)


def settle(rows: int, columns: int, solutions: int, itemsize: int, shared_limit: int) -> Block:
    """Plans the work in shared memory if it fits. `Work` in settle.cu lays it out."""
    entries = columns * (3 + (rows | 1) + solutions) + 8 * rows + 4
    lanes, in_shared = 8 if rows <= 2 * BLOCK else 32, itemsize * entries <= shared_limit
    threads = 64 if columns + solutions <= 16 else 512
    source = _source("settle", itemsize, LANES=lanes, THREADS=threads, IN_SHARED=in_shared)
    if in_shared:
        return Block(source, threads, itemsize * entries)
    return Block(source, threads, 0, entries + entries % 2)


def _steps_a_block(steps: int, strips: int, slots: int, most_cuts: int) -> int:
    """Finds the cut of each strip whose last wave of blocks ends first.

    Starting a block costs a step.
    """

    def duration(length: int) -> int:
        return ceil_div(strips * ceil_div(steps, length), slots) * (length + 1)

    cuts = range(1, min(most_cuts, steps, ceil_div(8 * slots, strips)) + 1)
    return min((ceil_div(steps, count) for count in cuts), key=duration)
