"""The host's side of gemm.cu: how a product is cut into pieces, and its launches."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, read_struct
from ...program import Program
from ...weights.formats import BF16, Format
from ..config import MOST_SPLIT_OUTPUTS, ROOT, TILE, WARPS, epilogue_constants, round_up, source
from ..weights.matrix import MatrixArgument, layout_constants, unit_bytes
from .gemm_stages import (
    BLOCK_TILES,
    parked_sums,
    rings_for,
    shared_places,
    tokens_for,
    unit_stride,
)

THREADS = 384
FEW_READERS = 4  # of a weight, which then need not stay in the L2

# These are fitted on an H200. Times are in nanoseconds, and rates are for one.
STRIP_TIME, UNPACKING_TIME, TOKEN_TIME = 300, 200, 1.8  # for each strip
END_TOKEN_TIME, PARKED_SUM_TIME = 6, 8.5
CLUSTER_TIME, SHARING_TIME, LAUNCH_TIME, RELAY_TIME = 17, 800, 2000, 2400
BLOCK_RATE, MEMORY_RATE, TERM_RATE = 88, 4600, 870  # of bytes, bytes and sums

Arguments = read_struct(ROOT / "prefill/gemm_outputs.cuh", "Arguments", MatrixArgument)


class Cut(NamedTuple):
    tokens: int  # input rows of a piece
    shares: int = 1  # blocks that share the segments of one sum
    relays: bool = False

    def together(self, strips: int) -> int:
        """Counts the segments of each share."""
        return ceil_div(min(WARPS, strips), self.shares)

    def terms(self, strips: int) -> int:
        """The first share leaves one term, and the others one for each of their segments."""
        return min(WARPS, strips) - self.together(strips) + 1


def gemm_sources(program: Program, format: Format, card: Card) -> dict[int, Source]:
    """Returns a kernel for each number of rings."""
    sizes = {n: list(own) for n, own in itertools.groupby(tokens_for(format, card), rings_for)}
    return {
        rings: source("prefill/gemm.cu").where(
            **layout_constants([format]),
            **epilogue_constants(program),
            FETCHING_WARPS=1,
            UNIT_STRIDE=unit_stride(format),
            RINGS=rings,
            TOKENS=tuple(tokens),
            MOST_TOKENS=tokens[-1],
            SUM_REGISTERS=tokens[-1] - parked_sums(format, tokens[-1]),
            PORTABLE=card.is_portable,
        )
        for rings, tokens in sizes.items()
    }


class Gemm:
    def __init__(self, program: Program, card: Card, terms: Tensor, blocks: int) -> None:
        self._card, self._terms = card, terms
        self._batons = terms.new_zeros(blocks, dtype=torch.int32)
        self._cluster = 1 if card.is_portable else 2
        self._clusters = max(1, blocks // self._cluster)
        self._sources = functools.cache(functools.partial(gemm_sources, program, card=card))
        self._places = functools.cache(functools.partial(shared_places, card=card))
        self._chosen: dict[tuple[Format, int, int, int, bool], Cut] = {}

    def cut(self, product: Struct, format: Format, rows: int, leaves_terms: bool = False) -> Cut:
        """Terms that are left to the next kernel need no launch of their own."""
        size = format, rows, product.expert_tiles, product.matrix.strips
        if (key := (*size, leaves_terms)) not in self._chosen:
            time = functools.partial(self._nanoseconds, *key)
            self._chosen[key] = min(self.cuts(*size), key=time)
        return self._chosen[key]

    def cuts(self, format: Format, rows: int, tiles: int, strips: int) -> Iterator[Cut]:
        """Yields every way in which a product can run."""
        most = strips if rows * tiles * TILE <= MOST_SPLIT_OUTPUTS else 1
        for tokens in tokens_for(format, self._card):
            yield from (Cut(tokens, shares) for shares in (1, 2, 4, 8) if shares <= most)
            relay = Cut(tokens, relays=True)
            batons = 4 * self._clusters * self._cluster * BLOCK_TILES * TILE * tokens
            if (
                ceil_div(rows, tokens) <= min(FEW_READERS, self._clusters)
                and self._pieces(rows, tiles, relay) > self._clusters
                and batons <= self._terms.nbytes
            ):
                yield relay

    def cut_of_groups(self, format: Format, mean_rows: float) -> Cut:
        """Even a popular expert should fit one piece, but smaller pieces allow more stages."""
        options = [n for n in tokens_for(format, self._card) if rings_for(n) == 1]
        return Cut(next((n for n in options if n >= 3 * mean_rows and n % 32 == 0), options[-1]))

    def call(self, product: Struct, format: Format, rows: int, cut: Cut) -> Call:
        pieces = self._pieces(rows, product.expert_tiles, cut)
        clusters = self._clusters if product.groups else min(pieces, self._clusters)
        if leg := self._leg(rows, product.expert_tiles, product.matrix.strips, cut):
            across, segments = ceil_div(rows, cut.tokens), min(WARPS, product.matrix.strips)
            clusters = across * ceil_div(pieces // across * segments, leg)
        kernel = self._card.kernel(self._sources(format)[rings_for(cut.tokens)], "gemm")
        arguments = self._arguments(product, format, rows, cut)
        return Call(kernel, clusters * self._cluster, THREADS, arguments, self._card.shared_bytes)

    def calls(self, product: Struct, format: Format, rows: int) -> Iterator[Call]:
        """Yields the launches that run a product to its end."""
        yield (call := self.call(product, format, rows, cut := self.cut(product, format, rows)))
        if cut.shares > 1:
            blocks = ceil_div(rows, 8) * ceil_div(product.expert_tiles, 8)
            kernel = self._card.kernel(self._sources(format)[1], "add_terms")
            yield Call(kernel, blocks, 128, call.arguments)

    def _arguments(self, product: Struct, format: Format, rows: int, cut: Cut) -> bytes:
        across = ceil_div(rows, cut.tokens)
        return product.bytes_with(
            rows=rows,
            terms=self._terms.data_ptr(),
            batons=self._batons.data_ptr(),
            leg=self._leg(rows, product.expert_tiles, product.matrix.strips, cut),
            tokens=cut.tokens,
            across=across,
            down=ceil_div(product.expert_tiles, self._cluster * BLOCK_TILES),
            shares=cut.shares,
            together=cut.together(product.matrix.strips),
            **self._places(format, cut.tokens)[1],
            is_read_once=bool(product.groups) or across <= FEW_READERS,
        )

    def _pieces(self, rows: int, tiles: int, cut: Cut) -> int:
        down = ceil_div(tiles, self._cluster * BLOCK_TILES)
        return down * ceil_div(rows, cut.tokens) * cut.shares

    def _leg(self, rows: int, tiles: int, strips: int, cut: Cut) -> int:
        """Counts the segments of each cluster in a relay, which are at least those of one piece."""
        if not cut.relays:
            return 0
        across = ceil_div(rows, cut.tokens)
        line = self._pieces(rows, tiles, cut) // across * min(WARPS, strips)
        return ceil_div(line, self._clusters // across)

    def _nanoseconds(
        self, format: Format, rows: int, tiles: int, strips: int, leaves_terms: bool, cut: Cut
    ) -> float:
        unit, covered = unit_bytes(format), round_up(rows, 8)
        pieces = self._pieces(rows, tiles, cut)
        legs = self._leg(rows, tiles, strips, cut) / min(WARPS, strips)
        rounds = legs or ceil_div(pieces, self._clusters)
        is_mixed = rounds > 1 and not cut.relays  # each cluster then gets of the shorter pieces too
        tokens = covered / ceil_div(rows, cut.tokens) if is_mixed else min(cut.tokens, covered)
        if rings_for(cut.tokens) == 2:  # whose kernel has no narrower products
            tokens = cut.tokens
        multiplying = STRIP_TIME + UNPACKING_TIME * (format != BF16) + TOKEN_TIME * tokens
        a_strip = max(multiplying, (BLOCK_TILES * unit + 256 * tokens) / BLOCK_RATE)
        ends = cut.together(strips) if cut.shares > 1 else 1
        a_piece = ceil_div(strips, cut.shares) * a_strip + ends * END_TOKEN_TIME * tokens
        a_piece += cut.together(strips) * PARKED_SUM_TIME * parked_sums(format, cut.tokens)
        reading = tiles * strips * unit / MEMORY_RATE
        whole: float = ((rounds * a_piece) ** 4 + reading**4) ** 0.25  # the longer, or a bit more
        whole += CLUSTER_TIME * min(pieces, self._clusters) + RELAY_TIME * cut.relays
        adding = SHARING_TIME + cut.terms(strips) * rows * tiles * TILE / TERM_RATE
        return whole + (adding + LAUNCH_TIME * (not leaves_terms)) * (cut.shares > 1)
