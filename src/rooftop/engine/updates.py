"""Carries new weights from the caller's thread to the worker's, a checked group at a time.

An iterator runs in the caller's thread, since it may gather shards or use that thread's stream.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

import torch

from ..runtime.card import beside_captures
from .checkpoint import open_loaded
from .program import Program
from .scheduler import commands
from .scheduler.request import Command, Event
from .scheduler.worker import Worker
from .weights.adapters import without_wrappers
from .weights.binding import Parts, bind_update, canonical, check_whole, read_parts, tie_error

Named = tuple[str, torch.Tensor]
NewWeights = Mapping[str, torch.Tensor] | Iterable[Named] | torch.nn.Module

GROUP_BYTES = 256 << 20  # after which an iterator's group ends, with the layer that it is in
LAYER = re.compile(r"layers\.\d+\.|\w+(?=\.\w+$)")  # or else the module
SUMMED_ROWS = 1024  # at a time


def send_update(worker: Worker, program: Program, weights: NewWeights) -> None:
    """Each group is on the executor before the next is asked for."""
    groups = filter(None, _groups(program, weights))
    if (group := next(groups, None)) is None:
        raise ValueError("the update holds none of the model's tensors")
    sent, events = SimpleQueue[Parts | None](), SimpleQueue[Event]()

    def received() -> Iterator[Parts]:
        while parts := sent.get():
            yield parts
            events.put(Event(command))
        if parts is None:
            raise RuntimeError("the update was broken off")

    def send(parts: Parts) -> None:
        sent.put(parts)
        if (error := events.get().error) is not None:
            worker.check_open()
            raise error
        parts.clear()

    command = Command(
        events=events,
        action=lambda it: commands.update(worker.policy, it, received()),
        break_off=lambda: sent.put(None),
    )
    try:
        worker.submit([command])
        with worker.fed_by_this_thread():
            while group is not None:
                send(group)
                group = next(groups, None)
        send({})
    finally:
        command.cancel()


def _groups(program: Program, weights: object) -> Iterator[Parts]:
    if isinstance(weights, torch.nn.Module):
        model, read = open_loaded(weights)
        if model.quantisation:
            raise ValueError("the model is quantised and has no adapter, so it cannot have changed")
        with beside_captures(next(weights.parameters()).device):
            parts = bind_update(program, read())
            _await(weights.parameters())
        yield parts
    elif isinstance(weights, Mapping):
        yield _bound(program, dict(map(_checked, weights.items())))
    elif isinstance(weights, Iterable) and not isinstance(weights, str | bytes | torch.Tensor):
        for tensors in _gathered(program, map(_checked, weights)):
            yield _bound(program, tensors)
    else:
        raise TypeError(
            "the weights must be a state dict, (name, tensor) pairs or a model, "
            f"not {type(weights).__name__}"
        )


def _checked(pair: Any) -> Named:
    name, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, None)
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise TypeError(f"the weights must map names to tensors, and {name!r:.80} is not one")
    if ".lora_" in name or ".base_layer." in name:
        raise ValueError(f"{name} is a tensor of PEFT; to have it merged, give the model itself")
    check_whole(name, tensor)
    return name, tensor.detach()


def _bound(program: Program, tensors: dict[str, torch.Tensor]) -> Parts:
    on_card = (tensor.device for tensor in tensors.values() if tensor.is_cuda)
    with beside_captures(next(on_card, torch.device("cpu"))):
        parts = bind_update(program, read_parts(program.model, without_wrappers(tensors)))
        _await(tensors.values())
    return parts


def _await(tensors: Iterable[torch.Tensor]) -> None:
    """An optimiser may still be writing them."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def _gathered(program: Program, pairs: Iterable[Named]) -> Iterator[dict[str, torch.Tensor]]:
    """Groups copies of the tensors, since the iterator may give the same buffer again.

    A layer stays together: its tensors share matrices, and each write packs a whole matrix.
    """
    model, held, size, layer = program.model, dict[str, torch.Tensor](), 0, ""
    tied = {f"{model.names.embedding}.weight", f"{model.names.output}.weight"} if model.tied else ()
    seen, table_sums = set[str](), None
    for given, tensor in pairs:
        (name,) = (canonical(model, each) for each in without_wrappers({given: tensor}))
        if name in seen:
            raise ValueError(f"the update holds {name} twice")
        seen.add(name)
        if name in tied and not tensor.is_meta:
            if table_sums is not None:  # its twin may be gone already
                if not torch.equal(table_sums, _row_sums(tensor)):
                    raise tie_error(model)
                continue
            table_sums = _row_sums(tensor)
        before, layer = layer, found[0] if (found := LAYER.search(name)) else ""
        if size >= GROUP_BYTES and layer != before:
            yield held
            held.clear()
            size = 0
        held[name], size = tensor.clone(), size + tensor.nbytes
    yield held


def _row_sums(table: torch.Tensor) -> torch.Tensor:
    """Sums the bits of each row exactly, weighted by column, so that any device agrees."""
    rows = torch.atleast_2d(table).flatten(1)
    columns = torch.arange(1, rows.shape[1] + 1, device=table.device)
    pieces = (piece.bfloat16().view(torch.int16) for piece in rows.split(SUMMED_ROWS))
    return torch.cat([(piece * columns).sum(1) for piece in pieces]).cpu()
