"""Quantised checkpoints as they are published, with a module for each `quant_method`."""

from ...models import Model
from ...models.config import refuse
from . import bitsandbytes, fp8
from .dialect import Dialect

DIALECTS = {"fp8": fp8.read, "bitsandbytes": bitsandbytes.read}


def dialect_of(model: Model) -> Dialect | None:
    if (config := model.quantisation) is None:
        return None
    # The first bitsandbytes checkpoints did not name their method.
    method = config.get("quant_method", "bitsandbytes" if config.get("load_in_4bit") else None)
    if not isinstance(method, str) or method not in DIALECTS:
        known = " and ".join(map(repr, DIALECTS))
        refuse("quantization_config.quant_method", method, f"; only {known} are")
    return DIALECTS[method](config)
