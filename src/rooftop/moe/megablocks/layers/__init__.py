"""`megablocks.layers`."""

from . import arguments, common, dmoe, glu, mlp, moe, mpu, router

__all__ = ["arguments", "common", "dmoe", "glu", "mlp", "moe", "mpu", "router"]
