"""Which part of the experts' weights a rank holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from .arguments import Arguments, InitFn, check_arguments, parameter_dtype


class Shard(NamedTuple):
    """Experts are divided first. Only with more ranks than experts is their width divided too."""

    ranks: int
    slices: int  # of each expert's width
    experts: slice
    columns: slice

    @property
    def expert_count(self) -> int:
        return int(self.experts.stop - self.experts.start)


def shard_of(args: Arguments) -> Shard:
    check_arguments(args)
    experts, width, ranks, rank = args.moe_num_experts, args.ffn_hidden_size, 1, 0
    if args.moe_expert_model_parallelism:
        ranks = distributed.get_world_size(args.expert_parallel_group)
        rank = distributed.get_rank(args.expert_parallel_group)
    blocks = min(ranks, experts)
    slices = ranks // blocks
    if experts % blocks or ranks % blocks or width % slices:
        raise ValueError(
            f"moe_num_experts={experts} and ffn_hidden_size={width} cannot be divided evenly "
            f"among {ranks} ranks"
        )

    def share(total: int, shares: int, index: int) -> slice:
        return slice(index * total // shares, (index + 1) * total // shares)

    own = share(experts, blocks, rank % blocks), share(width, slices, rank // blocks)
    return Shard(ranks, slices, *own)


def initial_weights(args: Arguments, shard: Shard, initialise: InitFn) -> Tensor:
    """Returns this rank's part of [E, F, H], drawn whole so that any number of ranks agree."""
    shape = args.moe_num_experts, args.ffn_hidden_size, args.hidden_size
    whole = torch.empty(shape, dtype=parameter_dtype(args), device=args.device)
    initialise(whole)
    return whole if shard.ranks == 1 else whole[shard.experts, shard.columns].clone()


def expert_parameter(args: Arguments, values: Tensor) -> nn.Parameter:
    parameter: Any = nn.Parameter(values.contiguous())
    parameter.expert_model_parallel = args.moe_expert_model_parallelism
    return parameter  # type: ignore[no-any-return]


def local_weights(parameter: Tensor, shard: Shard) -> Tensor:
    """Returns this rank's weights.

    Their gradient sums over all ranks' tokens, so it is divided as data parallelism would.
    """
    local: Tensor = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return scale_gradient(local, 1 / shard.ranks if shard.ranks > 1 else None)


def scale_gradient(x: Tensor, scale: float | None) -> Tensor:
    scaled: Tensor = x if scale is None else _ScaleGradient.apply(x, scale)
    return scaled


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None
