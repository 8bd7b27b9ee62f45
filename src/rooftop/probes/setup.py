"""What the probes set up alike: the card, sizes that fit it, data, and checked launch shapes."""

from pathlib import Path

import torch

from ..runtime.card import OLDEST, Card, shared_card
from ..runtime.checks import integer
from ..runtime.compiler import Source
from ..runtime.kernel import Kernel

MIB = 1 << 20
PAGE = 2 * MIB
MOST_PLACED = 4096 * MIB
MAX_BLOCKS = 1 << 16  # of a probe in which every block does the same amount of work
TIMEOUT_NS = 10 * 10**9


def source(name: str) -> Source:
    return Source(Path(__file__).with_name("cuda") / f"{name}.cu")


def current_card() -> Card:
    if not torch.cuda.is_available() or torch.version.hip:
        raise RuntimeError("measuring needs an NVIDIA GPU, and PyTorch sees none")
    card = shared_card(torch.cuda.current_device())
    if card.capability < OLDEST:
        raise RuntimeError(f"measuring needs compute capability 8.0, which {card.name} lacks")
    return card


def memory_size(
    card: Card, size: int | None, default: int, multiple: int, arrays: int = 1, name: str = "size"
) -> int:
    """Returns the bytes of each of `arrays`. The default shrinks to fit half of the free memory."""
    room = card.free_bytes() // arrays
    if size is None:
        size = max(1, min(default, room // 2) // multiple) * multiple
    if integer(name, size, multiple, multiple=multiple) > 0.9 * room:
        raise ValueError(
            f"{name}={size} does not fit: the probe needs {arrays} times that, "
            f"and {card.name} has {card.free_bytes()} bytes free"
        )
    return int(size)


def placements(card: Card, size: int, count: int) -> list[torch.Tensor]:
    """Allocates buffers of `size` bytes on different pages.

    There are `count` near the L2's size, and elsewhere one. The L2 hashes physical addresses, so
    how much of a footprint it holds depends on its pages.
    """
    if not card.l2_bytes // 4 < size <= 2 * card.l2_bytes:
        return [torch.empty(size, dtype=torch.uint8, device=card.device)]
    room = min(count * size, MOST_PLACED, card.free_bytes() // 4)
    step = max(0, room - size) // count // PAGE * PAGE
    pool = torch.empty(size + step * count, dtype=torch.uint8, device=card.device)
    return [pool[number * step :][:size] for number in range(count)]


def block_threads(threads: int, most: int = 1024, multiple: int = 32) -> int:
    return integer("threads", threads, multiple, most, multiple)


def grid_blocks(card: Card, blocks: int | None, per_multiprocessor: int = 1) -> int:
    default = card.multiprocessors * per_multiprocessor
    return default if blocks is None else integer("blocks", blocks, 1, MAX_BLOCKS)


def limited_grid(
    card: Card, kernel: Kernel, blocks: int | None, threads: int, shared: int | None
) -> tuple[int, dict[str, int]]:
    """Returns the blocks, and the parameters that tell of a limit on them by shared memory.

    With such a limit the default is as many blocks as are resident at once.
    """
    if shared is None:
        return grid_blocks(card, blocks), {}
    resident = kernel.resident_blocks(threads, integer("shared", shared, 0, card.shared_bytes))
    return grid_blocks(card, blocks, resident), {"shared": shared, "resident": resident}


def checked_indices(name: str, indices: torch.Tensor, count: int | None = None) -> torch.Tensor:
    """Returns a caller's indices as int64. They must be below `count`, by default their number."""
    if not isinstance(indices, torch.Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be a tensor of int32 or int64, not {indices!r:.60}")
    if indices.ndim != 1 or not len(indices):
        raise ValueError(f"{name} must be a vector that is not empty, not {tuple(indices.shape)}")
    for extreme in indices.aminmax():
        integer(f"each of {name}", int(extreme), 0, (count or len(indices)) - 1)
    return indices.long().contiguous()


def generator(card: Card) -> torch.Generator:
    """Makes a generator of our own, so that the user's random numbers are not disturbed."""
    return torch.Generator(card.device).manual_seed(0)


def noise(card: Card, size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns `size` bytes of normal numbers.

    Zeros would draw less power, and so run at a higher clock.
    """
    if dtype.itemsize == 1:
        values = noise(card, 4 * size)
        return (values if dtype.is_floating_point else (40 * values).clamp(-127, 127)).to(dtype)
    data = torch.empty(size // dtype.itemsize, dtype=dtype, device=card.device)
    return data.normal_(generator=generator(card))


def words(card: Card, count: int = 1, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype, device=card.device)
