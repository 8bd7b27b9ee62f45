"""The two grouped GEMMs with an activation in their epilogue. `gemm` says what they compute."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from ..activations import Activation
from ..plan import Tiles, most_row_tiles
from .activating import activate, activate_gated
from .launching import early, launch, strided, take_turn
from .tiling import accumulate, choose_tiles, find_tile, row_starts, tile_options


def _pieces(tiles: Tiles, values: int) -> int:
    """Counts an epilogue's pieces of `values` a thread. All at once would not fit its registers."""
    return max(tiles.m * tiles.n // (32 * tiles.warps * values), 1)


@triton.jit
def piece_of(tile, INDEX: tl.constexpr, PIECES: tl.constexpr):
    """Returns one of PIECES equal runs of a tile's columns."""
    if PIECES == 1:
        piece = tile
    else:
        halves = tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2])
        half = tl.split(tl.permute(halves, [0, 2, 1]))[2 * INDEX // PIECES]
        piece = piece_of(half, INDEX % (PIECES // 2), PIECES // 2)
    return piece


@triton.jit(do_not_specialize=["groups"])
def activate_kernel(
    x, x_row_stride, x_k_stride,
    gate, gate_group_stride, gate_k_stride, gate_column_stride,
    up, up_group_stride, up_k_stride, up_column_stride,
    bias, bias_group_stride, bias_part_stride, bias_column_stride,
    pre, hidden, offsets, sources, groups, depth, width, alpha, limit,
    NAME: tl.constexpr, PARTS: tl.constexpr, PAIRED: tl.constexpr, PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """If PAIRED, `gate` has twice the width, and its odd columns are those of up."""
    take_turn(EARLY)
    group, first, end, column_tile = find_tile(offsets, groups, width, BLOCK_M, BLOCK_N)
    if first == end:
        return
    row = first + tl.arange(0, BLOCK_M)
    x_rows = row_starts(x, x_row_stride, sources, row, end)
    if PAIRED:
        either = column_tile * 2 * BLOCK_N + tl.arange(0, 2 * BLOCK_N)
        gates = gate + group * gate_group_stride + either.to(tl.int64) * gate_column_stride
        both, _ = accumulate(
            x_rows, x_k_stride, gates, gate_k_stride, None, None, either < 2 * width, depth, BLOCK_K
        )
        gate_sums, up_sums = tl.split(tl.reshape(both, [BLOCK_M, BLOCK_N, 2]))
    else:
        n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        gates = gate + group * gate_group_stride + n.to(tl.int64) * gate_column_stride
        ups = up
        if up is not None:
            ups = up + group * up_group_stride + n.to(tl.int64) * up_column_stride
        gate_sums, up_sums = accumulate(
            x_rows, x_k_stride, gates, gate_k_stride, ups, up_k_stride, n < width, depth, BLOCK_K
        )

    row_start = row.to(tl.int64)[:, None] * width
    PIECE: tl.constexpr = BLOCK_N // PIECES
    for i in tl.static_range(PIECES):
        column = (column_tile * BLOCK_N + i * PIECE + tl.arange(0, PIECE))[None, :]
        exists = (row < end)[:, None] & (column < width)
        gate_piece, up_piece = piece_of(gate_sums, i, PIECES), piece_of(up_sums, i, PIECES)
        if bias is not None:
            biases = bias + group * bias_group_stride + column.to(tl.int64) * bias_column_stride
            gate_piece += tl.load(biases, column < width, 0.0).to(tl.float32)
            if PARTS == 2:
                up_piece += tl.load(biases + bias_part_stride, column < width, 0.0).to(tl.float32)
        if pre is not None:
            tl.store(pre + PARTS * row_start + column, gate_piece, exists)
            if PARTS == 2:
                tl.store(pre + PARTS * row_start + width + column, up_piece, exists)
        if PARTS == 2:
            value = activate_gated(gate_piece, up_piece, alpha, limit, NAME)[0]
        else:
            value = activate(gate_piece, NAME)[0]
        tl.store(hidden + row_start + column, value, exists)


def multiply_and_activate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offsets: Tensor,
    sources: Tensor,
    bias: Tensor | None,
    activation: Activation,
    pre: Tensor | None,
    hidden: Tensor,
) -> None:
    rows, (groups, depth, width) = len(hidden), gate.shape
    parts = 1 if up is None else 2
    is_paired = up is not None and _alternate_in_memory(gate, up)
    if is_paired:
        gate, up = gate.as_strided((groups, depth, 2 * width), (*gate.stride()[:2], 1)), None
    matrices = [matrix for matrix in (x, gate, up, hidden) if matrix is not None]
    tiles = choose_tiles("forward", rows, groups, parts * width, *matrices)
    tiles = tiles._replace(n=tiles.n // parts)
    launch(
        activate_kernel, most_row_tiles(rows, groups, tiles.m) * ceil_div(width, tiles.n),
        *strided(x), *strided(gate), *strided(up, 3), *strided(bias, 3),
        pre, hidden, offsets, sources, groups, depth, width, activation.alpha, activation.limit,
        activation.name, parts, is_paired, _pieces(tiles, 16), **tile_options(tiles), **early(x),
    )  # fmt: skip


def _alternate_in_memory(gate: Tensor, up: Tensor) -> bool:
    """Tells whether gate and up alternate, so that only together can they be read in vectors."""
    is_next = up.data_ptr() == gate.data_ptr() + gate.itemsize
    return is_next and gate.stride() == up.stride() and gate.stride(2) == 2


@triton.jit(do_not_specialize=["groups"])
def differentiate_kernel(
    dy, dy_row_stride, dy_k_stride,
    down, down_group_stride, down_k_stride, down_column_stride,
    scales, pre, d_pre, scaled_hidden, d_scale_terms,
    offsets, sources, groups, depth, width, alpha, limit,
    NAME: tl.constexpr, PARTS: tl.constexpr, INTERLEAVE: tl.constexpr, PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each column tile leaves its own term of a scale's gradient, so that no atomics are needed."""
    group, first, end, column_tile = find_tile(offsets, groups, width, BLOCK_M, BLOCK_N)
    if first == end:
        return
    row = first + tl.arange(0, BLOCK_M)
    n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    dy_rows = row_starts(dy, dy_row_stride, sources, row, end)
    downs = down + group * down_group_stride + n.to(tl.int64) * down_column_stride
    sums, _ = accumulate(
        dy_rows, dy_k_stride, downs, down_k_stride, None, None, n < width, depth, BLOCK_K
    )

    row_start, row_exists = row.to(tl.int64)[:, None] * width, (row < end)[:, None]
    scale = tl.load(scales + row[:, None], row_exists, 0.0)
    d_scale = tl.zeros([BLOCK_M], tl.float32)
    PIECE: tl.constexpr = BLOCK_N // PIECES
    for i in tl.static_range(PIECES):
        first_column = column_tile * BLOCK_N + i * PIECE
        column = first_column + tl.arange(0, PIECE)[None, :]
        in_pre, exists = PARTS * row_start + column, row_exists & (column < width)
        gate = tl.load(pre + in_pre, exists, 0.0).to(tl.float32)
        if PARTS == 2:
            up = tl.load(pre + in_pre + width, exists, 0.0).to(tl.float32)
            hidden, gate_slope, up_slope = activate_gated(gate, up, alpha, limit, NAME)
        else:
            hidden, gate_slope = activate(gate, NAME)

        d_hidden = piece_of(sums, i, PIECES)
        d_scale += tl.sum(d_hidden * hidden, 1)
        d_hidden *= scale
        tl.store(scaled_hidden + row_start + column, scale * hidden, exists)
        if INTERLEAVE:
            both = tl.interleave(d_hidden * gate_slope, d_hidden * up_slope)
            either = 2 * first_column + tl.arange(0, 2 * PIECE)[None, :]
            tl.store(d_pre + 2 * row_start + either, both, row_exists & (either < 2 * width))
        else:
            tl.store(d_pre + in_pre, d_hidden * gate_slope, exists)
            if PARTS == 2:
                tl.store(d_pre + in_pre + width, d_hidden * up_slope, exists)
    terms = d_scale_terms + row.to(tl.int64) * tl.cdiv(width, BLOCK_N) + column_tile
    tl.store(terms, d_scale, row < end)


def multiply_and_differentiate(
    dy: Tensor,
    down: Tensor,
    offsets: Tensor,
    sources: Tensor,
    scales: Tensor,
    pre: Tensor,
    activation: Activation,
    interleave: bool,
    d_pre: Tensor,
    scaled_hidden: Tensor,
) -> Tensor:
    (rows, parts, _), (groups, depth, width) = pre.shape, down.shape
    tiles = choose_tiles("activation_backward", rows, groups, width, dy, down, scaled_hidden)
    column_tiles = ceil_div(width, tiles.n)
    d_scale_terms = scales.new_empty(rows, column_tiles)
    launch(
        differentiate_kernel, most_row_tiles(rows, groups, tiles.m) * column_tiles,
        *strided(dy), *strided(down), scales, pre, d_pre, scaled_hidden, d_scale_terms,
        offsets, sources, groups, depth, width, activation.alpha, activation.limit,
        activation.name, parts, interleave, _pieces(tiles, 8), **tile_options(tiles),
    )  # fmt: skip
    return d_scale_terms.sum(1)
