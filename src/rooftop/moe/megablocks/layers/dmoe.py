"""`dMoE`, the dropless layer."""

from .arguments import Arguments
from .glu import GroupedGLU
from .mlp import GroupedMLP
from .moe import MoE, ParallelMLP


class ParallelDroplessMLP(ParallelMLP):
    def _new_mlp(self) -> GroupedMLP:
        return GroupedGLU(self.args) if self.args.mlp_type == "glu" else GroupedMLP(self.args)

    def _capacity(self, tokens: int) -> int:
        return 0


class dMoE(MoE):
    """A router and experts that take every slot that is sent to them."""

    def _init_experts_mlp(self, args: Arguments) -> ParallelMLP:
        return ParallelDroplessMLP(args)
