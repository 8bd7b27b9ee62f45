"""`megablocks.layers.common`, which custom routers and experts import."""

from torch import Tensor

from ...checks import autocast
from .arguments import parameter_dtype as dtype

__all__ = ["cast_if_autocast_enabled", "dtype"]


def cast_if_autocast_enabled(tensor: Tensor) -> Tensor:
    return autocast(tensor)
