"""The tensor cores, on random operands."""

import math

import torch

from ..runtime.card import Card
from ..runtime.checks import integer, one_of
from ..runtime.compiler import Source
from ..runtime.integers import ceil_div
from . import limits
from .harness import rates
from .measurement import Measurement, summarise, unsupported
from .setup import MIB, block_threads, current_card, grid_blocks, memory_size, noise, source, words

# In the order of the kernels' enumerations.
MMA_KINDS = ("fp16", "fp16 with fp16 sums", "bf16", "tf32", "int8", "fp8", "fp64")
WGMMA_KINDS = ("fp16", "bf16", "tf32", "int8", "fp8")
DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "fp64": torch.float64,
}
MMA_PASSES = 8  # over the chains, in one round
WGMMA_UNROLL = 16


def mma_source(kind: str, chains: int) -> Source:
    number = MMA_KINDS.index(one_of("kind", kind, MMA_KINDS))
    return source("mma").where(KIND=number, CHAINS=chains, UNROLL=MMA_PASSES * chains)


def wgmma_source(kind: str) -> Source:
    number = WGMMA_KINDS.index(one_of("kind", kind, WGMMA_KINDS))
    return source("wgmma").where(KIND=number, UNROLL=WGMMA_UNROLL)


def _unit(precision: str) -> str:
    return "OP/s" if precision == "int8" else "FLOP/s"


def mma_rate(
    kind: str = "bf16", *, chains: int = 8, blocks: int | None = None, threads: int = 512
) -> Measurement:
    """Measures `mma.sync` from registers, with `chains` independent sums in each warp.

    Kinds: fp16, "fp16 with fp16 sums", bf16, tf32, int8, fp8 and fp64.
    """
    card, threads, chains = (
        current_card(),
        block_threads(threads, 512),
        integer("chains", chains, 1, 8),
    )
    code, grid, precision = mma_source(kind, chains), grid_blocks(card, blocks), kind.split()[0]
    name, parameters = f"mma {kind}", {"chains": chains, "warps": threads // 32}
    if kind == "fp8" and card.capability < (8, 9):
        return unsupported(name, _unit(precision), parameters)
    dtype, rounds = DTYPES[precision], 64 if kind == "fp64" else 512
    operands = noise(card, (2 + chains) * 32 * 32, dtype).view(2 + chains, -1)
    operands[1] = (-operands[0].double()).to(dtype)
    kernel, sink = card.kernel(code, "from_registers"), words(card)
    depth = max(8, 32 // dtype.itemsize)
    operations = 2 * 16 * 8 * depth * chains * MMA_PASSES * rounds * grid * threads // 32
    samples = rates(
        card, operations, lambda: kernel.launch(grid, threads, operands, rounds, 0, sink)
    )
    limit = limits.operation_rate(card, precision)
    return summarise(name, samples, _unit(precision), parameters, limit)


def mma_from_memory(size: int, *, blocks: int | None = None, threads: int = 512) -> Measurement:
    """Measures bf16 `mma.sync`, each with a new 16 x 16 operand from global memory.

    The operands come from `size` bytes.
    """
    card, tile, chains = current_card(), 16 * block_threads(threads, 512), 8
    size, grid = memory_size(card, size, 0, tile), grid_blocks(card, blocks)
    per_round = grid * tile * chains
    rounds = ceil_div(max(2 * size, 16 * MIB * min(grid, card.multiprocessors)), per_round)
    kernel = card.kernel(mma_source("bf16", chains), "from_memory")
    arguments = noise(card, size, torch.bfloat16), size // tile, rounds, words(card)
    operations = rounds * per_round // 512 * (2 * 16 * 8 * 16)
    samples = rates(card, operations, lambda: kernel.launch(grid, threads, *arguments))
    limit = limits.operation_rate(card, "bf16")
    return summarise("mma from memory", samples, "FLOP/s", {"size": size}, limit)


def mma_tile_error(
    kind: str = "bf16", *, a: torch.Tensor | None = None, b: torch.Tensor | None = None
) -> Measurement:
    """Measures the largest error of one 16 x 16 product in bf16 or fp16, against float64.

    The caller's `a` and `b` are first rounded to that type. Their product is `a @ b`.
    """
    card, kind = current_card(), one_of("kind", kind, ("bf16", "fp16"))
    for name, tile in ("a", a), ("b", b):
        if not (tile is None or (isinstance(tile, torch.Tensor) and tile.shape == (16, 16))):
            raise ValueError(f"{name} must be a tensor of 16 x 16, not {tile!r:.60}")
    left, right = noise(card, 1024, DTYPES[kind]).view(2, 16, 16)
    for own, given in (left, a), (right.T, b):
        if given is not None and not own.copy_(given.detach()).isfinite().all():
            raise ValueError(f"a and b must be finite in {kind}")
    product = torch.full((16, 16), torch.nan, dtype=torch.float32, device=card.device)
    card.kernel(mma_source(kind, 8), "one_tile").launch(1, 32, left, right, product)
    tolerance = 1e-5 if a is None and b is None else math.inf  # the caller's may cancel
    error = _checked_error(card, "mma.sync", product, left.double() @ right.double().T, tolerance)
    return summarise(f"mma {kind} tile error", [error], "", {})


def wgmma_rate(kind: str = "bf16", *, blocks: int | None = None, threads: int = 256) -> Measurement:
    """Measures Hopper's `wgmma` on 64 x 256 tiles. The kinds are fp16, bf16, tf32, int8 and fp8."""
    card, threads = current_card(), block_threads(threads, 256, multiple=128)
    code, grid = wgmma_source(kind), grid_blocks(card, blocks)
    name, parameters = f"wgmma {kind}", {"warps": threads // 32}
    if card.is_portable:
        return unsupported(name, _unit(kind), parameters)
    dtype, rounds = DTYPES[kind], 256
    left, right = (
        noise(card, (64 + 256) * 128, dtype).view(-1, 128 // dtype.itemsize).split([64, 256])
    )
    # From [warp, half, row, step, side, lane] to each thread's four registers of each step.
    fragments = left.view(torch.int32).view(4, 2, 8, 4, 2, 4).permute(3, 0, 2, 5, 4, 1).contiguous()
    sums = words(card, grid * threads, torch.int32 if kind == "int8" else torch.float32)
    kernel = card.kernel(code, "warpgroups")

    kernel.launch(grid, threads, fragments, right, 2, sums)
    firsts = (left.double() @ right.double().T).view(4, 2, 8, -1)[:, 0, :, 0:8:2].flatten()
    _checked_error(card, name, sums.view(-1, 128), firsts * (2 * WGMMA_UNROLL // 4), 0.02)

    operations = (
        2 * 64 * 256 * (32 // dtype.itemsize) * WGMMA_UNROLL * rounds * grid * threads // 128
    )
    samples = rates(
        card, operations, lambda: kernel.launch(grid, threads, fragments, right, rounds, sums)
    )
    return summarise(name, samples, _unit(kind), parameters, limits.operation_rate(card, kind))


def cublas_rate(size: int = 8192) -> Measurement:
    """Measures PyTorch's product of two bf16 matrices of `size` x `size`, as a yardstick."""
    card, size = current_card(), integer("size", size, 1)
    matrix_bytes = memory_size(card, 2 * size * size, 0, 2, arrays=3, name="2 * size**2")
    a, b, c = noise(card, 3 * matrix_bytes, torch.bfloat16).view(3, size, size)
    samples = rates(card, 2 * size**3, lambda: torch.mm(a, b.T, out=c))
    limit = limits.operation_rate(card, "bf16")
    return summarise("cuBLAS bf16", samples, "FLOP/s", {"n": size}, limit)


def _checked_error(
    card: Card, name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float
) -> float:
    error = ((got - expected).abs().max() / expected.abs().max().clamp(min=1e-300)).item()
    if not error <= tolerance:
        raise RuntimeError(f"{card.name} gave a wrong product in {name}: its error is {error:.2g}")
    return error
