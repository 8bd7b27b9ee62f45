"""Expert parallelism: rows travel to the ranks that hold their experts, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from . import steps
from .routing import Routing
from .unfused import gather, scatter


def run_on_owners(
    compute: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    local_experts: int,
    group: "distributed.ProcessGroup | None",
) -> Tensor:
    """Rank r holds the experts from `r * local_experts` on. Waits for the GPU once, for the sizes.

    `compute(x, ids, weights)` is the layer on this rank's experts. It is given the rows that
    arrive, in the order of their ranks, as tokens with one choice each.
    """
    ranks = distributed.get_world_size(group)
    routing = Routing(*steps.route(ids, ranks * local_experts))
    arriving = torch.empty_like(routing.counts)
    distributed.all_to_all_single(arriving, routing.counts, group=group)
    counts = torch.stack([routing.counts, arriving]).view(2, ranks, local_experts)
    sent, received = counts.sum(2).tolist()

    slots = routing.order[: sum(sent)]
    rows = AllToAll.apply(gather(x, routing.positions, slots), sent, received, group)
    local_ids = torch.arange(local_experts, device=x.device).repeat(ranks)
    local_ids = local_ids.repeat_interleave(arriving, output_size=len(rows))[:, None]
    rows = compute(rows, local_ids, rows.new_ones(local_ids.shape))
    return scatter(AllToAll.apply(rows, received, sent, group), routing.positions, slots, weights)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), rows.shape[1])
        distributed.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(d_out, *ctx.way_back), None, None, None
