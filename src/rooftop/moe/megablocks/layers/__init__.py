"""`megablocks.layers`."""

from . import arguments, common, dmlp_registry, dmoe, glu, mlp, moe, mpu, router
from .gpt_oss import (
    MegaBlocksMoeMLP,
    MegaBlocksMoeMLPWithSharedExpert,
    create_shared_expert_weights,
)

__all__ = [
    "MegaBlocksMoeMLP",
    "MegaBlocksMoeMLPWithSharedExpert",
    "arguments",
    "common",
    "create_shared_expert_weights",
    "dmlp_registry",
    "dmoe",
    "glu",
    "mlp",
    "moe",
    "mpu",
    "router",
]
