"""The settings of a layer, with MegaBlocks' names, order and defaults."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....runtime.checks import integer, one_of

InitFn = Callable[[Tensor], object]
DEFAULT_ACTIVATION_FN = partial(torch.nn.functional.gelu, approximate="tanh")
DEFAULT_INIT_FN = partial(torch.nn.init.normal_, mean=0.0, std=0.02)


def _current_device() -> int | torch.device:
    return torch.cuda.current_device() if torch.cuda.is_available() else torch.device("cpu")


@dataclasses.dataclass
class Arguments:
    hidden_size: int = 1024
    ffn_hidden_size: int = 4096
    num_layers: int = 1
    bias: bool = True
    return_bias: bool = True
    activation_fn: Callable[[Tensor], Tensor] = DEFAULT_ACTIVATION_FN

    moe_num_experts: int = 1
    moe_top_k: int = 1
    moe_capacity_factor: float = 1
    moe_normalize_expert_weights: float | None = None
    moe_loss_weight: float = 0.1
    moe_jitter_eps: float | None = None
    moe_lbl_in_fp32: bool = False

    moe_expert_model_parallelism: bool = False
    expert_parallel_group: "torch.distributed.ProcessGroup | None" = None
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None

    memory_optimized_mlp: bool = False
    mlp_type: str = "mlp"
    mlp_impl: str = "grouped"

    fp16: bool = True
    bf16: bool = False
    device: int | str | torch.device = dataclasses.field(default_factory=_current_device)
    init_method: InitFn = DEFAULT_INIT_FN
    output_layer_init_method: InitFn = DEFAULT_INIT_FN

    uniform_expert_assignment: bool = False

    shared_expert: bool = False
    fc_cls: Callable[..., torch.nn.Module] = torch.nn.Linear
    fc_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    remat_act_fn: bool = True
    shared_expert_hidden_size: int | None = None
    shared_expert_weighted_sum: bool = False

    moe_zloss_weight: float = 0
    moe_zloss_in_fp32: bool = False

    def __post_init__(self) -> None:
        if self.shared_expert_hidden_size is None:
            self.shared_expert_hidden_size = self.ffn_hidden_size


def check_arguments(args: Arguments) -> None:
    """Checks the arguments when a layer is built.

    It waits until then because fields are often set one by one after `from_megatron`.
    """
    one_of("mlp_type", args.mlp_type, ("mlp", "glu"))
    one_of("mlp_impl", args.mlp_impl, ("grouped", "sparse"))
    for name in ("hidden_size", "ffn_hidden_size", "moe_num_experts"):
        integer(name, getattr(args, name), 1)
    integer("moe_top_k", args.moe_top_k, 1, args.moe_num_experts)
    optional = ("moe_jitter_eps", "moe_capacity_factor")  # dMoE reads no capacity
    for name in ("moe_loss_weight", "moe_zloss_weight", *optional):
        value = getattr(args, name)
        if value is None and name in optional:
            continue
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, at least 0, not {value!r:.40}")
    if not callable(args.activation_fn):
        raise TypeError(f"activation_fn must be callable, not {args.activation_fn!r:.40}")


def from_megatron(megatron_args: object) -> Arguments:
    """Copies the attributes that have the names of fields."""
    names = [field.name for field in dataclasses.fields(Arguments)]
    return Arguments(**{n: getattr(megatron_args, n) for n in names if hasattr(megatron_args, n)})


def parameter_dtype(args: Arguments) -> torch.dtype | None:
    """Returns the dtype that the flags ask for. `fp16` wins, and is on by default."""
    return torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
