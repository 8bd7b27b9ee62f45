"""The host's side of gemm.cu: how a product is cut into pieces."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, read_struct
from ...program import Epilogue, Program
from ...weights.formats import BF16, Format
from ..config import MOST_SPLIT_OUTPUTS, ROOT, TILE, WARPS, epilogue_constants, round_up, source
from ..weights.matrix import MatrixArgument, layout_constants, unit_bytes

THREADS = 384
BLOCK_TILES = 16
TOKENS = 32, 64, 96, 128, 160, 192  # two accumulators of 192 fill Hopper's registers
FEW_READERS = 4  # of a weight, which then need not stay in the L2

# These are fitted on an H200. Times are in nanoseconds, and rates are for one.
STRIP_TIME, UNPACKING_TIME, TOKEN_TIME, END_TOKEN_TIME = 330, 220, 3.3, 10
CLUSTER_TIME, LAUNCH_TIME = 20, 2500
BLOCK_RATE, MEMORY_RATE, TERM_RATE = 90, 4000, 1100  # of bytes, bytes and sums

Arguments = read_struct(ROOT / "prefill/gemm_outputs.cuh", "Arguments", MatrixArgument)


class Cut(NamedTuple):
    tokens: int  # input rows of a piece
    shares: int = 1  # blocks that share the segments of one sum

    def together(self, strips: int) -> int:
        """Counts the segments of each share."""
        return ceil_div(min(WARPS, strips), self.shares)

    def terms(self, strips: int) -> int:
        """The first share leaves one term, and the others one for each of their segments."""
        return min(WARPS, strips) - self.together(strips) + 1


def stages_for(format: Format, tokens: int, card: Card) -> int:
    return card.shared_bytes // (256 * tokens + BLOCK_TILES * round_up(unit_bytes(format), 32) + 32)


def tokens_for(format: Format, card: Card) -> list[int]:
    """Lists the sizes of piece that the registers allow, and that leave enough stages."""
    sizes, fewest = (TOKENS[:2], 2) if card.is_portable else (TOKENS, 3)
    return [tokens for tokens in sizes if stages_for(format, tokens, card) >= fewest]


def gemm_source(program: Program, format: Format, card: Card) -> Source:
    return source("prefill/gemm.cu").where(
        **layout_constants([format]),
        **epilogue_constants(program),
        FETCHING_WARPS=1,
        MOST_TOKENS=tokens_for(format, card)[-1],
        PORTABLE=card.is_portable,
        SHARED_BYTES=card.shared_bytes,
    )


def cuts(format: Format, rows: int, tiles: int, strips: int, card: Card) -> list[Cut]:
    """Lists every way in which a product can run."""
    most = strips if rows * tiles * TILE <= MOST_SPLIT_OUTPUTS else 1
    shares = [count for count in (1, 2, 4, 8) if count <= most]
    return [Cut(tokens, count) for tokens in tokens_for(format, card) for count in shares]


class Gemm:
    def __init__(self, program: Program, card: Card, terms: Tensor, blocks: int) -> None:
        self._card, self._terms = card, terms
        self._cluster = 1 if card.is_portable else 2
        self._clusters = max(1, blocks // self._cluster)
        self._source = functools.cache(functools.partial(gemm_source, program, card=card))
        self._chosen: dict[tuple[Format, int, int, int, bool], Cut] = {}

    def cut(self, product: Struct, format: Format, rows: int) -> Cut:
        size = format, rows, product.expert_tiles, product.matrix.strips
        if (key := (*size, product.epilogue == Epilogue.ADD)) not in self._chosen:
            time = functools.partial(self._nanoseconds, *key)
            self._chosen[key] = min(cuts(*size, self._card), key=time)
        return self._chosen[key]

    def cut_of_groups(self, format: Format, mean_rows: float) -> Cut:
        """Most experts should fit one piece, and smaller pieces allow more stages."""
        options = tokens_for(format, self._card)
        return Cut(next((n for n in options if n >= 3 * mean_rows), options[-1]))

    def call(self, product: Struct, format: Format, rows: int, cut: Cut) -> Call:
        pieces = self._pieces(rows, product.expert_tiles, cut)
        clusters = self._clusters if product.groups else min(pieces, self._clusters)
        kernel = self._card.kernel(self._source(format), "gemm")
        arguments = self._arguments(product, format, rows, cut)
        return Call(kernel, clusters * self._cluster, THREADS, arguments, self._card.shared_bytes)

    def calls(self, product: Struct, format: Format, rows: int) -> Iterator[Call]:
        """Yields the launches that run a product to its end."""
        yield (call := self.call(product, format, rows, cut := self.cut(product, format, rows)))
        if cut.shares > 1:
            blocks = ceil_div(rows, 8) * ceil_div(product.expert_tiles, 8)
            kernel = self._card.kernel(self._source(format), "add_terms")
            yield Call(kernel, blocks, 128, call.arguments)

    def _arguments(self, product: Struct, format: Format, rows: int, cut: Cut) -> bytes:
        across = ceil_div(rows, cut.tokens)
        return product.bytes_with(
            rows=rows,
            terms=self._terms.data_ptr(),
            tokens=cut.tokens,
            across=across,
            shares=cut.shares,
            together=cut.together(product.matrix.strips),
            stages=stages_for(format, cut.tokens, self._card),
            is_read_once=bool(product.groups) or across <= FEW_READERS,
        )

    def _pieces(self, rows: int, tiles: int, cut: Cut) -> int:
        down = ceil_div(tiles, self._cluster * BLOCK_TILES)
        return down * ceil_div(rows, cut.tokens) * cut.shares

    def _nanoseconds(
        self, format: Format, rows: int, tiles: int, strips: int, adds: bool, cut: Cut
    ) -> float:
        """The terms of a product that `adds` to the residual need no launch of their own."""
        unit, covered = unit_bytes(format), round_up(rows, TOKENS[0])
        pieces = self._pieces(rows, tiles, cut)
        rounds = ceil_div(pieces, self._clusters)
        tokens = covered / ceil_div(rows, cut.tokens) if rounds > 1 else min(cut.tokens, covered)
        multiplying = STRIP_TIME + UNPACKING_TIME * (format != BF16) + TOKEN_TIME * tokens
        a_strip = max(multiplying, (BLOCK_TILES * unit + 256 * tokens) / BLOCK_RATE)
        ends = cut.together(strips) if cut.shares > 1 else 1
        a_piece = ceil_div(strips, cut.shares) * a_strip + ends * END_TOKEN_TIME * tokens
        reading = tiles * strips * unit / MEMORY_RATE
        whole: float = ((rounds * a_piece) ** 4 + reading**4) ** 0.25  # the longer, or a bit more
        adding = LAUNCH_TIME * (not adds) + cut.terms(strips) * rows * tiles * TILE / TERM_RATE
        return whole + CLUSTER_TIME * min(pieces, self._clusters) + adding * (cut.shares > 1)
