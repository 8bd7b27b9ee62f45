"""MegaBlocks' layers and operations under their own names, with its state-dict keys."""

from ..native import histogram, replicate_backward, replicate_forward, sort
from . import grouped_gemm_util, layers, ops
from .grouped_gemm_util import backend as gg_backend
from .grouped_gemm_util import ops as gg_ops
from .layers.arguments import Arguments
from .layers.dmoe import ParallelDroplessMLP, dMoE
from .layers.glu import SparseGLU
from .layers.mlp import MLP, SparseMLP
from .layers.moe import MoE, ParallelMLP, get_load_balancing_loss
from .ops import sort as argsort
from .ops import topology as indices
from .totals import cumsum, exclusive_cumsum, inclusive_cumsum

__all__ = [
    "MLP",
    "Arguments",
    "MoE",
    "ParallelDroplessMLP",
    "ParallelMLP",
    "SparseGLU",
    "SparseMLP",
    "argsort",
    "cumsum",
    "dMoE",
    "exclusive_cumsum",
    "get_load_balancing_loss",
    "gg_backend",
    "gg_ops",
    "grouped_gemm_util",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "layers",
    "ops",
    "replicate_backward",
    "replicate_forward",
    "sort",
]
