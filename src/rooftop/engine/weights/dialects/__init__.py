"""Quantised checkpoints as they are published, with a module for each `quant_method`."""

from ...models import Model
from ...models.config import Config, refuse
from . import auto_round, awq, bitsandbytes, compressed_tensors, fp8, gptq, modelopt, mxfp4
from .dialect import Dialect

DIALECTS = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
}


def dialect_of(model: Model) -> Dialect | None:
    if (config := model.quantisation) is None:
        return None
    method = config.get("quant_method", _unnamed_method(config))
    if not isinstance(method, str) or method not in DIALECTS:
        known = ", ".join(map(repr, DIALECTS))
        refuse("quantization_config.quant_method", method, f"; only {known} are")
    return DIALECTS[method](config)


def _unnamed_method(config: Config) -> str | None:
    """The first checkpoints of these two did not name their method."""
    if config.get("load_in_4bit"):
        return "bitsandbytes"
    return "modelopt" if config.get("quant_algo") or config.get("quantization") else None
