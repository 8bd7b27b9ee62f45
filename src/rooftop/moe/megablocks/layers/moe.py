"""`MoE`, whose experts have a capacity, and the load-balancing loss."""

from functools import partial

import torch
from torch import Tensor, nn

from ... import native, steps
from ...checks import autocast
from ...layer import experts
from ...parallel import run_on_owners
from ...routing import Routing
from .. import ops
from .arguments import Arguments, parameter_dtype
from .glu import GroupedGLU, SharedGLU
from .mlp import MLP, GroupedMLP, SharedMLP
from .router import LearnedRouter
from .sharding import shard_of

_COUNTS_AND_SCORES: list[tuple[Tensor, Tensor]] = []


def save_load_balancing_loss(loss: tuple[Tensor, Tensor]) -> None:
    _COUNTS_AND_SCORES.append(loss)


def get_load_balancing_loss() -> list[tuple[Tensor, Tensor]]:
    """The tokens per expert and the scores of each forward since the list was cleared."""
    return _COUNTS_AND_SCORES


def clear_load_balancing_loss() -> None:
    _COUNTS_AND_SCORES.clear()


def batched_load_balancing_loss(args: Arguments) -> Tensor | float:
    """`moe_loss_weight` if every layer is perfectly balanced."""
    if args.moe_loss_weight == 0:
        return 0.0
    layers = args.num_layers_per_virtual_pipeline_stage
    if layers is None:
        layers = args.num_layers // args.pipeline_model_parallel_size
    if len(_COUNTS_AND_SCORES) != layers:
        raise ValueError(
            f"num_layers and the pipeline's settings call for {layers} saved forwards, but there "
            f"are {len(_COUNTS_AND_SCORES)}: call clear_load_balancing_loss() after each step"
        )
    terms = [_imbalance(counts, scores, args.moe_top_k) for counts, scores in _COUNTS_AND_SCORES]
    loss = torch.stack(terms).sum() * (args.moe_loss_weight / args.num_layers)
    return loss if args.moe_lbl_in_fp32 else loss.to(_COUNTS_AND_SCORES[0][1].dtype)


def _imbalance(counts: Tensor, scores: Tensor, top_k: int) -> Tensor:
    """In float32: bfloat16 cannot count past 256, nor float16 past 65,504."""
    tokens, expert_count = scores.shape
    scale = expert_count / (max(tokens, 1) ** 2 * top_k)  # a rank may have no tokens
    return (counts * scores.sum(0, dtype=torch.float32)).sum() * scale


def _is_stock(mlp: nn.Module) -> bool:
    """Whether reading its weights is as good as calling it. FSDP gathers them in a hook."""
    hooks = mlp._forward_pre_hooks, mlp._forward_hooks, mlp._backward_pre_hooks, mlp._backward_hooks
    is_changed = any(len(each) for each in hooks) or "forward" in mlp.__dict__
    return type(mlp) in (MLP, GroupedMLP, GroupedGLU) and not is_changed


class ParallelMLP(nn.Module):
    """The experts of a layer, given a router's choices."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.shard = args, shard_of(args)
        self.num_experts, self.top_k = args.moe_num_experts, args.moe_top_k
        self.mlp = self._new_mlp()
        zeros = torch.zeros(args.hidden_size, dtype=parameter_dtype(args), device=args.device)
        self.bias = nn.Parameter(zeros) if args.bias else None

    def _new_mlp(self) -> MLP | GroupedMLP:
        if self.args.moe_capacity_factor is None:
            raise ValueError("moe_capacity_factor must be a number for MoE; 0 drops nothing")
        return MLP(self.args)

    def _capacity(self, tokens: int) -> int:
        """Zero stands for no limit. Across ranks MegaBlocks counts slots as tokens, so K twice."""
        shard = self.shard
        if self.args.moe_expert_model_parallelism:
            tokens *= self.top_k * shard.slices * shard.ranks
        return int(self.args.moe_capacity_factor * (self.top_k * tokens / self.num_experts))

    def load_balancing_loss(self, tokens_per_expert: Tensor, expert_scores: Tensor) -> Tensor:
        return _imbalance(tokens_per_expert, expert_scores, self.top_k).to(expert_scores.dtype)

    def indices_and_bins(self, top_expert: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`indices`, `bin_ids`, `bins` and `tokens_per_expert`, as the functions of `ops` want."""
        ids = top_expert.reshape(-1, 1)
        routing = Routing(*steps.route(ids, self.num_experts))
        return routing.order, ids[routing.order, 0].int(), routing.offsets[1:], routing.counts

    def forward(
        self, x: Tensor, scores: Tensor, expert_weights: Tensor, top_experts: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        args, shard = self.args, self.shard
        rows = autocast(x.reshape(-1, x.shape[-1]))
        ids, weights = top_experts.reshape(-1, self.top_k), expert_weights.reshape(-1, self.top_k)
        if self.training and args.moe_loss_weight > 0:
            save_load_balancing_loss((native.histogram(ids.reshape(-1), self.num_experts), scores))

        compute = partial(self._local_experts, self._capacity(rows.shape[0]))
        if args.moe_expert_model_parallelism:
            # A slice of an expert's width is one more expert, chosen with the same weight.
            count, ids = self.num_experts, ids.long()
            is_known = (ids >= 0) & (ids < count)
            ids = torch.cat([(ids + i * count).where(is_known, -1) for i in range(shard.slices)], 1)
            weights, group = weights.repeat(1, shard.slices), args.expert_parallel_group
            y = run_on_owners(compute, rows, ids, weights, shard.expert_count, group)
        else:
            y = compute(rows, ids, weights)
        y = y.view(x.shape)
        if self.bias is None:
            return y
        return (y, self.bias) if args.return_bias else y + self.bias

    def _local_experts(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not _is_stock(self.mlp):
            return self._through_mlp(capacity, x, ids, weights)
        gate_up, down = self.mlp.matrices()
        if 0 < capacity < ids.numel():
            routing = Routing(*steps.route(ids, down.shape[0]))
            rank = routing.positions - routing.offsets[ids.long().clamp(0, down.shape[0])]
            ids = ids.where(rank < capacity, -1)
        activation, gated = self.args.activation_fn, isinstance(gate_up, tuple)
        return experts(x, gate_up, down, ids, weights, activation=activation, gated=gated)

    def _through_mlp(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Calls `mlp` as MegaBlocks does. Without a capacity, this waits for the GPU."""
        routing, top_k = Routing(*steps.route(ids, self.shard.expert_count)), ids.shape[1]
        bins, size = routing.offsets[1:], capacity or int(routing.counts.max())
        rows = self.mlp(ops.binned_gather(x, routing.order, bins, size, top_k))
        return ops.binned_scatter(rows, routing.order, weights.reshape(-1), bins, top_k)


class MoE(nn.Module):
    """A router and ungated experts, each of which drops the slots beyond its capacity."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.router = LearnedRouter(args)
        self.experts = self._init_experts_mlp(args)
        shared = SharedGLU if args.mlp_type == "glu" else SharedMLP
        self.shared_expert = shared(args) if args.shared_expert else None

    def _init_experts_mlp(self, args: Arguments) -> ParallelMLP:
        return ParallelMLP(args)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """y in the shape of x; or, with `bias` and `return_bias`, y and the bias to add to it."""
        x = autocast(x)
        out: Tensor | tuple[Tensor, Tensor] = self.experts(x, *self.router(x))
        if self.shared_expert is None:
            return out
        add = partial(self.shared_expert.add_experts_sharedexpert, self.shared_expert(x))
        return (add(out[0]), out[1]) if isinstance(out, tuple) else add(out)
