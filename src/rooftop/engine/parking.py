"""Where the weights are while an engine sleeps, for either executor."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

SPARE = 1 / 32  # of the host's memory, since packed matrices change their size a little


class Parking:
    """Takes the memory from under some tensors, and later gives them new memory.

    The host's copy is kept from one sleep to the next, since pinning it takes longer than copying.
    """

    def __init__(self, device: torch.device, allocate: Callable[[int], Tensor]) -> None:
        self._device, self._allocate = device, allocate
        self._host: Tensor | None = None
        self._parked: list[tuple[Tensor, torch.Size]] = []
        self._copies: Sequence[Tensor] = ()  # parts of the host's memory

    def park(self, tensors: Sequence[Tensor], keeps: bool, spared: int = 0) -> None:
        """Notes the tensors, and copies them to the host if it `keeps` them. None changes yet.

        While some are parked, it can only be asked to discard them. The first `spared` of them
        are kept in any case.
        """
        if keeps:
            self._copies = self._copied(tensors)
        else:
            kept = self._copies[:spared] or map(_bytes_of, tensors[:spared])
            self._host, self._copies = None, [each.to("cpu", copy=True) for each in kept]
        self._parked = self._parked or [(tensor, tensor.shape) for tensor in tensors]

    def vacate(self) -> None:
        """Empties the parked tensors, and gives the card all memory that PyTorch has cached."""
        for tensor, _ in self._parked:
            tensor.set_()  # type: ignore[call-overload]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        """Queues the copies back. What was not kept is zero."""
        for (tensor, shape), copy in zip_longest(self._parked, self._copies):
            tensor.resize_(shape)
            if copy is None:
                tensor.zero_()
            else:
                _bytes_of(tensor).copy_(copy, non_blocking=True)

    def leave(self) -> None:
        """Lets go of the restored tensors, which their owner may now replace."""
        self._parked, self._copies = [], ()

    def _copied(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        sizes = [tensor.nbytes for tensor in tensors]
        if self._host is None or len(self._host) < sum(sizes):
            self._host = None  # before the larger one is taken
            self._host = self._allocate(int(sum(sizes) * (1 + SPARE)))
        copies: Sequence[Tensor] = self._host[: sum(sizes)].split(sizes)
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(_bytes_of(tensor), non_blocking=True)
        return copies


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
