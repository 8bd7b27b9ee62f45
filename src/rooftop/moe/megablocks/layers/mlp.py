"""The weights of ungated experts in MegaBlocks' two layouts, and the shared expert."""

import torch
from torch import Tensor, nn

from ..grouped_gemm_util.ops import gmm
from .arguments import Arguments, InitFn
from .sharding import expert_parameter, initial_weights, local_weights, shard_of


class MLP(nn.Module):
    """Holds the experts of `MoE`: w1 is [E, H, F], and w2 is [E, F, H]."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.shard = args, shard_of(args)
        w1 = initial_weights(args, self.shard, args.init_method)
        w2 = initial_weights(args, self.shard, args.output_layer_init_method)
        self.w1, self.w2 = expert_parameter(args, w1.mT), expert_parameter(args, w2)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Returns views of the weights as `experts` takes them."""
        return local_weights(self.w1, self.shard).mT, local_weights(self.w2, self.shard).mT

    def forward(self, x: Tensor) -> Tensor:
        """Applies each expert to its part of x, which is [E, capacity, H]."""
        up, down = self.matrices()
        return torch.bmm(self.args.activation_fn(torch.bmm(x, up.mT)), down.mT)


class SparseMLP(nn.Module):
    """Holds the experts of `dMoE`: w1 and w2 are [E * F, H]. No block-sparse matrix is formed."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.shard = args, shard_of(args)
        self.w1 = self._parameter(args.init_method)
        self.w2 = self._parameter(args.output_layer_init_method)

    def _parameter(self, initialise: InitFn) -> nn.Parameter:
        values = initial_weights(self.args, self.shard, initialise)
        return expert_parameter(self.args, values.flatten(0, 1))

    def _by_expert(self, parameter: Tensor) -> Tensor:
        local = local_weights(parameter, self.shard)
        return local.view(self.shard.expert_count, -1, self.args.hidden_size)

    def matrices(self) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor]:
        """Returns views of the weights as `experts` takes them."""
        return self._by_expert(self.w1), self._by_expert(self.w2).mT

    def _hidden(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        return self.args.activation_fn(gmm(x, self._by_expert(self.w1), tokens_per_expert, True))

    def forward(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        """Applies the experts to rows that are sorted by expert."""
        if not isinstance(tokens_per_expert, Tensor):
            raise TypeError(
                "tokens_per_expert must be a tensor of counts, also for mlp_impl='sparse', "
                f"not {type(tokens_per_expert).__name__}"
            )
        hidden = self._hidden(x, tokens_per_expert)
        return gmm(hidden, self._by_expert(self.w2), tokens_per_expert)


class GroupedMLP(SparseMLP):
    """This is `SparseMLP`, under the name that goes with `mlp_impl="grouped"`."""


class SharedMLP(nn.Module):
    """Every token passes through this dense expert."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args = args
        self.up_proj = self._linear(args.hidden_size, args.shared_expert_hidden_size)
        self.down_proj = self._linear(args.shared_expert_hidden_size, args.hidden_size)

    def _linear(self, inputs: int | None, outputs: int | None) -> nn.Module:
        options = {"bias": self.args.bias, "device": self.args.device, **self.args.fc_kwargs}
        return self.args.fc_cls(inputs, outputs, **options)

    def _hidden(self, x: Tensor) -> Tensor:
        return self.args.activation_fn(self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self._hidden(x))
        return y

    def add_experts_sharedexpert(self, shared_expert_out: Tensor, expert_out: Tensor) -> Tensor:
        if self.args.shared_expert_weighted_sum:
            shares = self.args.moe_top_k + 1
            return shared_expert_out / shares + expert_out * (self.args.moe_top_k / shares)
        return shared_expert_out + expert_out
