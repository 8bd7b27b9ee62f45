"""A stable counting sort, which is all of routing and one pass of a radix sort.

A short input takes one launch, in which each key counts the keys that go before it. A long one
takes three: each block counts its keys into bins, the counts are summed along the blocks, and each
block sorts its own keys and moves them behind those of the blocks before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from ..routing import SKIPPED, STRAY, Routing, empty_routing, routing_of_sorted, sort_keys
from .bins import cumsum, local_bins
from .launching import early, launch, strided, take_turn

SHORT = 1024  # ranking compares every pair of keys
RANKED_BY_A_WARP = 4
BLOCK = 512
RADIX_BITS = 8
SCALARS = ["length", "last", "shift", "mask", "flip"]
SKIPPED_ROW, STRAY_ROW = tl.constexpr(SKIPPED), tl.constexpr(STRAY)


@triton.jit
def load_bins(keys, key_stride, index, length, last, shift, mask, flip):
    """Loads the bin of each key. Keys out of range, and places past the end, are in bin `last`."""
    key = tl.load(keys + index.to(tl.int64) * key_stride, index < length, 0)
    digit = ((key.to(tl.int64) >> shift) & mask) ^ flip
    return tl.where((index < length) & (digit >= 0) & (digit < last), digit, last).to(tl.int32)


@triton.jit
def place(keys, key_stride, length, last, order, tokens, positions, top_k, slot, row, is_last):
    """Only a key in bin `last` is read again, to tell a marker from a stray."""
    key = tl.load(keys + slot.to(tl.int64) * key_stride, is_last & (slot < length), 0)
    no_row = tl.where((key == -1) | (key == last), SKIPPED_ROW, STRAY_ROW)
    tl.store(order + row, slot, slot < length)
    tl.store(tokens + row, slot // top_k, slot < length)
    tl.store(positions + slot, tl.where(is_last, no_row, row), slot < length)


@triton.jit(do_not_specialize=[*SCALARS, "top_k"])
def rank_kernel(
    keys, key_stride, length, last, shift, mask, flip,
    order, tokens, positions, offsets, counts, top_k,
    OWN: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program answers for the slots with its numbers, and for the bins with those numbers."""
    take_turn(EARLY)
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own_bin = load_bins(keys, key_stride, own, length, last, shift, mask, flip)
    before_slot = tl.zeros([OWN, CHUNK], tl.int32)
    before_bin = tl.zeros([OWN, CHUNK], tl.int32)
    in_bin = tl.zeros([OWN, CHUNK], tl.int32)
    for start in range(0, length, CHUNK):
        other = start + tl.arange(0, CHUNK)[None, :]
        other_bin = load_bins(keys, key_stride, other, length, last, shift, mask, flip)
        wins_ties = (other < own[:, None]).to(tl.int32)
        before_slot += (other_bin < own_bin[:, None] + wins_ties).to(tl.int32)
        before_bin += (other_bin < own[:, None]).to(tl.int32)
        in_bin += (other_bin == own[:, None]).to(tl.int32)
    row, is_last = tl.sum(before_slot, 1), own_bin == last
    place(keys, key_stride, length, last, order, tokens, positions, top_k, own, row, is_last)
    tl.store(offsets + own, tl.sum(before_bin, 1), own <= last)
    tl.store(counts + own, tl.sum(in_bin, 1), own < last)


@triton.jit(do_not_specialize=SCALARS)
def count_kernel(
    keys, key_stride, length, last, shift, mask, flip,
    table, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    slot = block * BLOCK + tl.arange(0, BLOCK)
    found = tl.histogram(load_bins(keys, key_stride, slot, length, last, shift, mask, flip), BINS)
    bins = tl.arange(0, BINS)
    tl.store(table + bins.to(tl.int64) * tl.num_programs(0) + block, found, bins <= last)


@triton.jit(do_not_specialize=[*SCALARS, "top_k"])
def move_kernel(
    keys, key_stride, length, last, shift, mask, flip,
    order, tokens, positions, offsets, counts, top_k,
    table, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`table[bin, block]` counts the bin's keys in the blocks up to and including that one."""
    block, last_block = tl.program_id(0), tl.num_programs(0) - 1
    bins = tl.arange(0, BINS)
    table += bins.to(tl.int64) * tl.num_programs(0)
    total = tl.load(table + last_block, bins <= last, 0)
    earlier = tl.load(table + block - 1, (bins <= last) & (block > 0), 0)
    here = tl.load(table + block, bins <= last, 0) - earlier

    # With its place in the low bits every key is distinct, which makes the sort stable.
    lane = tl.arange(0, BLOCK)
    own_bin = load_bins(keys, key_stride, block * BLOCK + lane, length, last, shift, mask, flip)
    ranked = tl.sort(own_bin * BLOCK + lane)
    ranked_bin, slot = ranked // BLOCK, block * BLOCK + ranked % BLOCK

    # Other blocks put before a key all that they have in lower bins, and earlier blocks its equals.
    elsewhere = total - here
    ahead = tl.cumsum(elsewhere, 0) - elsewhere + earlier
    row, is_last = lane + tl.gather(ahead, ranked_bin, 0), ranked_bin == last
    place(keys, key_stride, length, last, order, tokens, positions, top_k, slot, row, is_last)
    if block == 0:
        tl.store(offsets + bins, tl.cumsum(total, 0) - total, bins <= last)
        tl.store(counts + bins, total, bins < last)


def _counting_sort(
    keys: Tensor, last: int, shift: int = 0, mask: int = -1, flip: int = 0
) -> Routing:
    """Sorts keys [T, K] by the digit `(key >> shift & mask) ^ flip`, into the bins 0 to `last`."""
    routing, length, top_k = empty_routing(keys, last), keys.numel(), keys.shape[1]
    digits = *strided(keys.reshape(-1)), length, last, shift, mask, flip
    if length <= SHORT:
        programs = ceil_div(max(length, last + 1), RANKED_BY_A_WARP)
        sizes = {"OWN": RANKED_BY_A_WARP, "CHUNK": 64, "num_warps": 1}
        launch(rank_kernel, programs, *digits, *routing, top_k, **sizes, **early(keys))
        return routing
    programs, bins = ceil_div(length, BLOCK), local_bins(last)
    table = keys.new_empty(last + 1, programs, dtype=torch.int32)
    launch(count_kernel, programs, *digits, table, bins, BLOCK, num_warps=8)
    cumsum(table, False, table)
    launch(move_kernel, programs, *digits, *routing, top_k, table, bins, BLOCK, num_warps=8)
    return routing


def sort(x: Tensor, end_bit: int) -> tuple[Tensor, Tensor]:
    order = torch.arange(len(x), dtype=torch.int32, device=x.device)
    for shift in range(0, end_bit, RADIX_BITS):
        bits = min(RADIX_BITS, end_bit - shift)
        mask = (1 << bits) - 1
        sign = 1 << (bits - 1) if shift + bits == 8 * x.itemsize else 0
        moves = _counting_sort(x[:, None], mask, shift, mask, sign).order
        x, order = x.index_select(0, moves), order.index_select(0, moves)
    return x, order


def route(ids: Tensor, experts: int) -> Routing:
    if ids.numel() <= SHORT or local_bins(experts):
        return _counting_sort(ids, experts)
    keys, order = sort(sort_keys(ids, experts), experts.bit_length())
    return routing_of_sorted(keys, order.long(), ids, experts)
