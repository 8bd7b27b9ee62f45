"""The latency of one dependent load, in cycles of the multiprocessor."""

import torch

from ..runtime.card import Card
from ..runtime.checks import integer
from .harness import harness_of
from .measurement import Measurement, summarise
from .setup import checked_indices, current_card, generator, memory_size, placements, source, words

UNROLL, ROUNDS, SAMPLES = 64, 16, 7
WARMING_THREADS = 256
PLACEMENTS = 128  # at the L2's edges, one differs from the next by 10%
SOURCE = source("latency").where(UNROLL=UNROLL)


def ring(order: torch.Tensor) -> torch.Tensor:
    """Returns each node's successor on the one cycle that visits them in `order`."""
    return torch.empty_like(order).index_put_((order,), order.roll(-1))


def _order(card: Card, nodes: int, successors: torch.Tensor | None) -> torch.Tensor:
    """Lists the nodes in the order of a random ring, or of the caller's from node 0."""
    if successors is None:
        return torch.randperm(nodes, generator=generator(card), device=card.device)
    following, order = checked_indices("successors", successors).tolist(), [0]
    if len(following) != nodes:
        raise ValueError(f"successors must have the {nodes} nodes of size, not {len(following)}")
    while len(order) <= nodes and following[order[-1]] != 0:
        order.append(following[order[-1]])
    if len(order) != nodes:
        raise ValueError("successors must be one cycle through all the nodes")
    return torch.tensor(order, device=card.device)


def _per_hop(cycles: torch.Tensor) -> list[float]:
    return [count / (ROUNDS * UNROLL) for count in cycles.tolist()]


def global_latency(
    size: int, *, stride: int = 128, successors: torch.Tensor | None = None
) -> Measurement:
    """Times a chase through `size` bytes of global memory, with a node every `stride` bytes.

    It goes at random, or from each node to the one that `successors` gives.
    """
    card, stride = current_card(), integer("stride", stride, 8, multiple=8)
    size = memory_size(card, size, 0, stride, arrays=2 + 48 // stride)  # with the shuffle's memory
    nodes = integer("size / stride", size // stride, 1, 2**31 - 1)
    order = _order(card, nodes, successors)
    offsets, order = stride * ring(order), order.int()

    # Two laps bring the caches to their steady state. Far past the L2 every hop misses.
    hops = 3 * ROUNDS * UNROLL * SAMPLES
    never_hits = nodes > hops and nodes * min(stride, 128) > 2 * card.l2_bytes and stride >= 128
    places = placements(card, size, PLACEMENTS)
    cycles = words(card, max(SAMPLES, len(places)), torch.int64)
    kernel, sink = card.kernel(SOURCE, "chase_global"), words(card)
    for memory, own in zip(places, cycles.tensor_split(len(places)), strict=True):
        memory.view(torch.int64).view(nodes, -1)[:, 0] = memory.data_ptr() + offsets
        harness_of(card).evictor()()
        laps = 0 if never_hits else 2
        kernel.launch(
            1, WARMING_THREADS, memory, order, nodes, stride, laps, ROUNDS, len(own), own, sink
        )
    return summarise("global latency", _per_hop(cycles), "cycles", {"size": size})


def shared_latency(size: int = 4096, *, successors: torch.Tensor | None = None) -> Measurement:
    """Times a chase through `size` bytes of shared memory, with a node in each word.

    It goes at random, or from each node to the one that `successors` gives.
    """
    card = current_card()
    nodes = integer("size", size, 4, card.shared_bytes, multiple=4) // 4
    following, cycles = ring(_order(card, nodes, successors)), words(card, SAMPLES, torch.int64)
    arguments = following, nodes, ROUNDS, SAMPLES, cycles, words(card)
    card.kernel(SOURCE, "chase_shared").launch(1, 1, *arguments, shared=size)
    return summarise("shared latency", _per_hop(cycles), "cycles", {})
