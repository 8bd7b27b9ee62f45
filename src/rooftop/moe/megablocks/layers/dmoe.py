"""`dMoE`, the dropless layer."""

import torch
from torch import Tensor

from ... import steps, unfused
from ...routing import Routing
from .. import ops
from . import dmlp_registry, mpu
from .arguments import Arguments
from .mlp import SparseMLP
from .moe import MoE, ParallelMLP, stock


class ParallelDroplessMLP(ParallelMLP):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.hidden_size, self.ffn_hidden_size = args.hidden_size, mpu.features_per_rank(args)
        for name in "forward_once", "permute_and_compute":
            variant = f"{args.mlp_impl}_{name}"  # MegaBlocks would call it
            if hasattr(self, variant) and not self._overrides(name):
                raise TypeError(f"{variant} would never be called: override {name} in its place")

    def _new_mlp(self) -> SparseMLP:
        return dmlp_registry.get(self.args)

    def _capacity(self, tokens: int) -> int:
        return 0

    def _bin_size(self, capacity: int, counts: Tensor) -> int:
        return -1  # as MegaBlocks passes it

    def _through_mlp(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Computes the experts by calling `mlp`, as FSDP's hooks need.

        It uses the routing's own maps, which `ops` would rebuild.
        """
        routing = Routing(*steps.route(ids, self.shard.expert_count))
        slots = unfused.sorted_slots(routing)
        rows = self.mlp(unfused.gather(x, routing.positions, slots), routing.counts)
        return unfused.scatter(rows, routing.positions, slots, weights)

    @stock
    def permute_and_compute(
        self,
        x: Tensor,
        tokens_per_expert: Tensor,
        indices: Tensor,
        bin_ids: Tensor,
        expert_weights: Tensor | None,
        bins: Tensor,
        expert_capacity: int,
        top_k: int,
    ) -> Tensor:
        """Sorts the rows by expert, calls `mlp` on them, and sums them for each token."""
        # Skipped slots come after the last bin, where `mlp` may leave anything.
        indices = indices.where(torch.arange(len(indices), device=x.device) < bins[-1], -1)
        rows = ops.gather(x.reshape(-1, x.shape[-1]), indices, bin_ids, bins, top_k)
        rows = self.mlp(rows, tokens_per_expert)
        return ops.scatter(rows, indices, bin_ids, expert_weights, bins, top_k)


class dMoE(MoE):
    """Routes each token to experts that take every slot that is sent to them."""

    def _init_experts_mlp(self, args: Arguments) -> ParallelMLP:
        return ParallelDroplessMLP(args)
