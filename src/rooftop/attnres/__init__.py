"""Attention Residuals: a softmax over earlier blocks in place of the residual sum."""

from .functions import attn_res, mix
from .module import AttnRes

__all__ = ["AttnRes", "attn_res", "mix"]
