"""The gated forms of the experts and of the shared expert."""

from torch import Tensor

from ..grouped_gemm_util.ops import gmm
from .arguments import Arguments
from .mlp import SharedMLP, SparseMLP


class SparseGLU(SparseMLP):
    """w1 is the gate, and v1 the up projection."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.v1 = self._parameter(args.init_method)

    def matrices(self) -> tuple[tuple[Tensor, Tensor], Tensor]:
        return (self._by_expert(self.w1), self._by_expert(self.v1)), self._by_expert(self.w2).mT

    def _hidden(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        up = gmm(x, self._by_expert(self.v1), tokens_per_expert, True)
        return super()._hidden(x, tokens_per_expert) * up


class GroupedGLU(SparseGLU):
    """This is `SparseGLU`, under the name that goes with `mlp_impl="grouped"`."""


class SharedGLU(SharedMLP):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.gate_proj = self._linear(args.hidden_size, args.shared_expert_hidden_size)

    def _hidden(self, x: Tensor) -> Tensor:
        up: Tensor = self.up_proj(x)
        return self.args.activation_fn(self.gate_proj(x)) * up
