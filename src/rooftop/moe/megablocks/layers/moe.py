"""`MoE`, whose experts have a capacity, and the load-balancing loss."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ... import native, steps
from ...checks import autocast
from ...layer import experts
from ...parallel import run_on_owners
from ...routing import STRAY, Routing
from .. import ops
from .arguments import Arguments, parameter_dtype
from .capacity import within_capacity
from .glu import GroupedGLU, SharedGLU, SparseGLU
from .mlp import MLP, GroupedMLP, SharedMLP, SparseMLP
from .router import LearnedRouter
from .sharding import shard_of

Method = TypeVar("Method", bound=Callable[..., object])

_COUNTS_AND_SCORES: list[tuple[Tensor, Tensor]] = []


def save_load_balancing_loss(loss: tuple[Tensor, Tensor]) -> None:
    _COUNTS_AND_SCORES.append(loss)


def get_load_balancing_loss() -> list[tuple[Tensor, Tensor]]:
    """Returns the tokens per expert and the scores of each forward since the list was cleared."""
    return _COUNTS_AND_SCORES


def clear_load_balancing_loss() -> None:
    _COUNTS_AND_SCORES.clear()


def batched_load_balancing_loss(args: Arguments) -> Tensor | float:
    """Returns the balancing loss, which is `moe_loss_weight` if all layers are perfectly even."""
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
    """Measures imbalance in float32: bfloat16 cannot count past 256, nor float16 past 65,504."""
    tokens, expert_count = scores.shape
    scale = expert_count / (max(tokens, 1) ** 2 * top_k)  # a rank may have no tokens
    return (counts * scores.sum(0, dtype=torch.float32)).sum() * scale


def _is_stock(mlp: nn.Module) -> bool:
    """Tells whether reading an MLP's weights is as good as calling it.

    FSDP gathers them in a hook.
    """
    hooks = mlp._forward_pre_hooks, mlp._forward_hooks, mlp._backward_pre_hooks, mlp._backward_hooks
    is_changed = any(len(each) for each in hooks) or "forward" in mlp.__dict__
    return type(mlp) in (MLP, SparseMLP, GroupedMLP, SparseGLU, GroupedGLU) and not is_changed


def _with_strays_marked(y: Tensor, positions: Tensor) -> Tensor:
    """A token with a stray id gets NaN, which a method that we did not write would not give it."""
    has_stray = (positions == STRAY).any(1, keepdim=True)
    return y + y.new_zeros(has_stray.shape).masked_fill(has_stray, torch.nan)


# The methods of this package that the fused layer stands in for, by name.
_STOCK: dict[str, list[object]] = {}


def stock(method: Method) -> Method:
    _STOCK.setdefault(method.__name__, []).append(method)
    return method


class ParallelMLP(nn.Module):
    """Runs the experts of a layer, given a router's choices.

    `forward` calls `forward_once`, or across ranks `parallel_forward_once`, and these call
    `indices_and_bins`, `permute_and_compute` and `mlp`. While none of the last three is changed,
    the fused layer stands in for them.
    """

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.shard = args, shard_of(args)
        self.num_experts, self.top_k = args.moe_num_experts, args.moe_top_k
        self.sort_end_bit = max((self.num_experts - 1).bit_length(), 1)
        self.mlp = self._new_mlp()
        zeros = torch.zeros(args.hidden_size, dtype=parameter_dtype(args), device=args.device)
        self.bias = nn.Parameter(zeros) if args.bias else None

    def _new_mlp(self) -> MLP | SparseMLP:
        if self.args.moe_capacity_factor is None:
            raise ValueError("moe_capacity_factor must be a number for MoE; 0 drops nothing")
        return MLP(self.args)

    def _overrides(self, name: str) -> bool:
        return name in self.__dict__ or getattr(type(self), name) not in _STOCK[name]

    def expert_capacity(self, tokens: int) -> int:
        """Returns the most slots that an expert takes. Zero stands for no limit."""
        slots = self.top_k * tokens * self.shard.ranks
        return int(self.args.moe_capacity_factor * (slots / self.num_experts))

    def load_balancing_loss(self, tokens_per_expert: Tensor, expert_scores: Tensor) -> Tensor:
        return _imbalance(tokens_per_expert, expert_scores, self.top_k).to(expert_scores.dtype)

    def forward(
        self, x: Tensor, scores: Tensor, expert_weights: Tensor, top_experts: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        args, x = self.args, autocast(x)
        is_parallel = args.moe_expert_model_parallelism
        once = "parallel_forward_once" if is_parallel else "forward_once"
        counts = None  # a launch, which inference can do without
        if self._overrides("forward_fn") or self._overrides(once):
            positions = self._route(top_experts.reshape(-1, self.top_k)).positions
            y, counts = self.forward_fn(x, expert_weights, top_experts)
            y = _with_strays_marked(y.reshape(-1, x.shape[-1]), positions)
        else:
            y = self._experts(x, expert_weights, top_experts, is_parallel)
        if self.training and args.moe_loss_weight > 0:
            counts = self._counts(top_experts) if counts is None else counts
            save_load_balancing_loss((counts, scores))
        y = y.view(x.shape)
        if self.bias is None:
            return y
        return (y, self.bias) if args.return_bias else y + self.bias

    @stock
    def forward_fn(
        self, x: Tensor, expert_weights: Tensor, top_experts: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.args.moe_expert_model_parallelism:
            return self.parallel_forward_once(x, expert_weights, top_experts)
        return self.forward_once(x, expert_weights, top_experts)

    @stock
    def forward_once(
        self, x: Tensor, expert_weights: Tensor, top_experts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the weighted sums of the experts' outputs, [T, H], and the slots per expert."""
        return self._experts(x, expert_weights, top_experts, False), self._counts(top_experts)

    @stock
    def parallel_forward_once(
        self, x: Tensor, expert_weights: Tensor, top_experts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Does the work of `forward_once` on the ranks that hold the experts."""
        return self._experts(x, expert_weights, top_experts, True), self._counts(top_experts)

    @stock
    def indices_and_bins(self, top_expert: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns `indices`, `bin_ids`, `bins` and `tokens_per_expert`, as `ops` wants them."""
        ids = top_expert.reshape(-1, 1)
        routing = self._route(ids)
        return routing.order, ids[routing.order, 0].int(), routing.offsets[1:], routing.counts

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
        """Gathers each expert's rows, calls `mlp` on them, and sums them for each token."""
        rows = ops.binned_gather(x.reshape(-1, x.shape[-1]), indices, bins, expert_capacity, top_k)
        return ops.binned_scatter(self.mlp(rows), indices, expert_weights, bins, top_k)

    def _route(self, ids: Tensor) -> Routing:
        return Routing(*steps.route(ids, self.num_experts))

    def _counts(self, ids: Tensor) -> Tensor:
        return native.histogram(ids.reshape(-1), self.num_experts)

    def _experts(self, x: Tensor, weights: Tensor, ids: Tensor, is_parallel: bool) -> Tensor:
        x, shard = autocast(x.reshape(-1, x.shape[-1])), self.shard
        ids, weights = ids.reshape(-1, self.top_k), weights.reshape(-1, self.top_k)
        if not is_parallel:
            return self._local_experts(self._capacity(x.shape[0]), x, ids, weights)
        if shard.slices > 1:
            # A slice of an expert's width is one more expert, chosen with the same weight. As ids,
            # SKIPPED is a marker and STRAY a stray, whatever the number of experts.
            positions = self._route(ids).positions
            slices = [ids.long() + i * self.num_experts for i in range(shard.slices)]
            ids = torch.cat([each.where(positions >= 0, positions) for each in slices], 1)
            weights = weights.repeat(1, shard.slices)
        # Across ranks MegaBlocks counts slots as tokens, so K twice.
        compute = partial(self._local_experts, self._capacity(ids.numel()))
        group = self.args.expert_parallel_group
        return run_on_owners(compute, x, ids, weights, shard.expert_count, group)

    def _local_experts(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._overrides("indices_and_bins") or self._overrides("permute_and_compute"):
            return self._step_by_step(capacity, x, ids, weights)
        if not _is_stock(self.mlp):
            return self._through_mlp(capacity, x, ids, weights)
        gate_up, down = self.mlp.matrices()
        ids = within_capacity(ids, down.shape[0], capacity)
        activation, gated = self.args.activation_fn, isinstance(gate_up, tuple)
        return experts(x, gate_up, down, ids, weights, activation=activation, gated=gated)

    def _through_mlp(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._step_by_step(capacity, x, ids, weights)

    def _step_by_step(self, capacity: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        positions, held = self._route(ids).positions, self.shard.expert_count
        indices, bin_ids, bins, counts = self.indices_and_bins(ids.flatten())
        bins, counts = bins[:held], counts[:held]  # rows from other ranks come with local ids
        weights = weights.where(positions >= 0, 0).flatten()
        size, top_k = self._bin_size(capacity, counts), ids.shape[1]
        y = self.permute_and_compute(x, counts, indices, bin_ids, weights, bins, size, top_k)
        return _with_strays_marked(y.reshape(x.shape), positions)

    def _capacity(self, tokens: int) -> int:
        return self.expert_capacity(tokens)

    def _bin_size(self, capacity: int, counts: Tensor) -> int:
        """Returns the capacity or, without one, waits for the GPU to find the largest count."""
        return capacity or int(counts.max())


class MoE(nn.Module):
    """Routes each token to ungated experts, each of which drops the slots beyond its capacity."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.router = LearnedRouter(args)
        self.experts = self._init_experts_mlp(args)
        shared = SharedGLU if args.mlp_type == "glu" else SharedMLP
        self.shared_expert = shared(args) if args.shared_expert else None

    def _init_experts_mlp(self, args: Arguments) -> ParallelMLP:
        return ParallelMLP(args)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Returns y in the shape of x; with `bias` and `return_bias`, y and the bias to add."""
        x = autocast(x)
        out: Tensor | tuple[Tensor, Tensor] = self.experts(x, *self.router(x))
        if self.shared_expert is None:
            return out
        add = partial(self.shared_expert.add_experts_sharedexpert, self.shared_expert(x))
        return (add(out[0]), out[1]) if isinstance(out, tuple) else add(out)
