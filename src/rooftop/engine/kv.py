"""The memory of the KV pool and the recurrent states. Each layer has its own, so it can grow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .capacity import Room
from .program import Program


class Companion(NamedTuple):
    """Each page of one cache group has so many bytes of this beside its KV."""

    name: str
    group: int
    page_bytes: int


class KvMemory:
    def __init__(
        self,
        program: Program,
        page_bytes: Sequence[int],
        state_bytes: int,
        device: torch.device,
        companions: Sequence[Companion] = (),
    ) -> None:
        """The sizes are those in one layer: of a page of each cache group, and of a state."""
        self._companions = companions
        self._program, self._page_bytes, self.device = program, page_bytes, device
        self._state_bytes, self._recurrent = state_bytes, program.model.recurrent_layers
        self._lenders = {n: a.borrows for n, a in program.model.attentions.items()}
        # These are bytes, page after page or state after state.
        self.layers: dict[int | str, torch.Tensor] = {}

    def of(self, layer: int) -> torch.Tensor:
        """Returns the memory that a layer reads, which may be an earlier layer's."""
        lender = self._lenders.get(layer)
        return self.layers[layer if lender is None else lender]

    def sizes(self, room: Room) -> dict[int | str, int]:
        groups = zip(self._program.caches, room.pages, self._page_bytes, strict=True)
        sizes: dict[int | str, int] = {
            n: pages * size for c, pages, size in groups for n in c.layers
        }
        sizes.update((name, room.pages[group] * size) for name, group, size in self._companions)
        return sizes | dict.fromkeys(self._recurrent, room.states * self._state_bytes)

    def state(self, number: int) -> list[torch.Tensor]:
        """Lists a state's memory in each recurrent layer."""
        return [self.layers[n].view(-1, self._state_bytes)[number] for n in self._recurrent]

    def growth_bytes(self, room: Room) -> int:
        """Returns the most memory that `resize` takes at any moment, beyond what it has."""
        moves = [(len(self.layers[n]), size) for n, size in self.sizes(room).items()]
        moves = [(old, new) for old, new in moves if old != new]
        return sum(new - old for old, new in moves) + max((old for old, _ in moves), default=0)

    def resize(self, room: Room) -> None:
        """Keeps the pages' contents, and gives each layer's old memory back before the next."""
        for layer, size in self.sizes(room).items():
            if layer not in self.layers:
                self.layers[layer] = self._allocate(size)
            elif size != len(self.layers[layer]):
                moved, kept = self._allocate(size), min(size, len(self.layers[layer]))
                moved[:kept] = self.layers[layer][:kept]
                self.layers[layer] = moved
                if self.device.type == "cuda":
                    torch.cuda.current_stream(self.device).synchronize()
                    torch.cuda.empty_cache()

    def _allocate(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            if self.device.type == "cpu":  # whose allocator has no error of its own
                raise torch.OutOfMemoryError(f"the KV pool does not fit: {error}") from None
            raise


def try_resize(resize: Callable[[Room], None], old: Room, new: Room) -> bool:
    """Returns what it took if the memory runs out midway. A part that stays larger does no harm."""
    with contextlib.suppress(torch.OutOfMemoryError):
        resize(new)
        return True
    with contextlib.suppress(torch.OutOfMemoryError):
        resize(old)
    return False
