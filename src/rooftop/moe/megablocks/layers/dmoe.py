"""`dMoE`, the dropless layer."""

from torch import Tensor

from ... import steps, unfused
from ...routing import Routing
from .arguments import Arguments
from .glu import GroupedGLU
from .mlp import GroupedMLP
from .moe import MoE, ParallelMLP


class ParallelDroplessMLP(ParallelMLP):
    def _new_mlp(self) -> GroupedMLP:
        return GroupedGLU(self.args) if self.args.mlp_type == "glu" else GroupedMLP(self.args)

    def _capacity(self, tokens: int) -> int:
        return 0

    def _through_mlp(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = Routing(*steps.route(ids, self.shard.expert_count))
        slots = unfused.sorted_slots(routing)
        rows = self.mlp(unfused.gather(x, routing.positions, slots), routing.counts)
        return unfused.scatter(rows, routing.positions, slots, weights)


class dMoE(MoE):
    """A router and experts that take every slot that is sent to them."""

    def _init_experts_mlp(self, args: Arguments) -> ParallelMLP:
        return ParallelDroplessMLP(args)
