"""MegaBlocks' layers and operations under their own names, with its state-dict keys."""

from . import grouped_gemm_util, layers, ops
from .layers.arguments import Arguments
from .layers.dmoe import ParallelDroplessMLP, dMoE
from .layers.mlp import MLP
from .layers.moe import MoE, ParallelMLP, get_load_balancing_loss

__all__ = [
    "MLP",
    "Arguments",
    "MoE",
    "ParallelDroplessMLP",
    "ParallelMLP",
    "dMoE",
    "get_load_balancing_loss",
    "grouped_gemm_util",
    "layers",
    "ops",
]
