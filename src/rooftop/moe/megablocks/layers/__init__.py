"""`megablocks.layers`."""

from . import arguments, dmoe, glu, mlp, moe, router

__all__ = ["arguments", "dmoe", "glu", "mlp", "moe", "router"]
