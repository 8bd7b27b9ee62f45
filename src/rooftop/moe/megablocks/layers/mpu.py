"""`megablocks.layers.mpu`: what optimisers and checkpoint code ask about expert parallelism."""

from torch import Tensor, distributed

from .arguments import Arguments
from .sharding import shard_of


def is_moe_param(tensor: Tensor) -> bool:
    return hasattr(tensor, "expert_model_parallel")


def param_is_expert_model_parallel(param: Tensor) -> bool:
    return bool(getattr(param, "expert_model_parallel", False))


def set_expert_model_parallel_attributes(tensor: Tensor, is_parallel: bool) -> None:
    vars(tensor)["expert_model_parallel"] = is_parallel


def copy_expert_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    if is_moe_param(source_tensor):
        is_parallel = param_is_expert_model_parallel(source_tensor)
        set_expert_model_parallel_attributes(destination_tensor, is_parallel)


def get_expert_parallel_world_size(args: Arguments) -> int:
    return shard_of(args).ranks


def get_expert_parallel_rank(args: Arguments) -> int:
    is_parallel = args.moe_expert_model_parallelism
    return distributed.get_rank(args.expert_parallel_group) if is_parallel else 0


def expert_sharding_degree(args: Arguments) -> int:
    return args.moe_num_experts // experts_per_rank(args)


def hidden_sharding_degree(args: Arguments) -> int:
    return shard_of(args).slices


def experts_per_rank(args: Arguments) -> int:
    return shard_of(args).expert_count


def features_per_rank(args: Arguments) -> int:
    return args.ffn_hidden_size // hidden_sharding_degree(args)
