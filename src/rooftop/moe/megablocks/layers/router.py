"""The learned router, and the z-loss on its logits."""

import warnings

import torch
from torch import Tensor, nn

from .arguments import Arguments, check_arguments, parameter_dtype

_LOGITS: list[Tensor] = []


def clear_router_zloss() -> None:
    _LOGITS.clear()


def batched_router_zloss(args: Arguments) -> Tensor | int:
    """Returns one loss for each forward since the last `clear_router_zloss`."""
    if args.moe_zloss_weight == 0:
        warnings.warn("moe_zloss_weight is 0, so no logits were saved", stacklevel=2)
        return 0
    if not _LOGITS:
        raise ValueError("no router has run since the last clear_router_zloss()")
    squares = [logits.float().logsumexp(1).square() for logits in _LOGITS]
    losses = torch.stack([each.sum() / max(len(each), 1) for each in squares])
    losses = args.moe_zloss_weight * losses
    return losses if args.moe_zloss_in_fp32 else losses.to(_LOGITS[0].dtype)


class LearnedRouter(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        check_arguments(args)
        self.args, experts = args, args.moe_num_experts
        self.layer = nn.Linear(
            args.hidden_size, experts, bias=False, dtype=parameter_dtype(args), device=args.device
        )
        with torch.no_grad():
            args.init_method(self.layer.weight)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the scores [T, E], and the weights and ids [T, K] of the best."""
        args = self.args
        if x.shape[-1:] != (args.hidden_size,):
            raise ValueError(
                f"x must end in hidden_size={args.hidden_size}, not have the shape {list(x.shape)}"
            )
        if self.training:
            x = jittered(x, args.moe_jitter_eps)
        logits = self.layer(x.reshape(-1, x.shape[-1]))
        if args.moe_zloss_weight != 0:
            _LOGITS.append(logits)
        scores = logits.softmax(-1)
        weights, ids = scores.topk(args.moe_top_k)
        if args.uniform_expert_assignment:
            ids = evenly_assigned(ids, scores.shape[1])
        return scores, normalised(weights, args.moe_normalize_expert_weights), ids


def jittered(x: Tensor, eps: float | None) -> Tensor:
    return x if eps is None else x * torch.empty_like(x).uniform_(1 - eps, 1 + eps)


def normalised(weights: Tensor, p: float | None) -> Tensor:
    return weights / weights.norm(p, -1, keepdim=True) if p else weights


def evenly_assigned(ids: Tensor, experts: int) -> Tensor:
    return torch.arange(ids.numel(), device=ids.device).view(ids.shape) % experts
