"""Mixture of experts: a fused dropless layer, a transformers backend and a MegaBlocks drop-in."""

from . import megablocks, native
from .activations import ClampedSwiGLU
from .layer import experts
from .transformers_backend import register

__all__ = ["ClampedSwiGLU", "experts", "megablocks", "native", "register"]
