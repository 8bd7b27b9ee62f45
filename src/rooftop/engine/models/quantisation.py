"""A config's quantization_config."""

from dataclasses import dataclass
from typing import Literal

from .config import Config, refuse

Format = Literal["bf16", "fp8", "nf4"]

BLOCK: dict[Format, int] = {"fp8": 128, "nf4": 64}  # the columns that share a scale
BITS: dict[Format, int] = {"fp8": 8, "nf4": 4}  # of a code


@dataclass(frozen=True)
class Quantisation:
    format: Format
    spared: tuple[str, ...]  # modules that the config says were left as they were
    block: tuple[int, int] = (1, 1)  # FP8's rows and columns; nf4 states its own beside each tensor

    def spares(self, name: str) -> bool:
        return any(f".{module}." in f".{name}" for module in self.spared)


def read_quantisation(config: Config) -> Quantisation:
    def only(key: str, supported: object, default: object) -> None:
        if (value := config.get(key, default)) != supported:
            refuse(f"quantization_config.{key}", value, f"; only {supported!r} is")

    method = config.get("quant_method")
    if method == "fp8":
        only("fmt", "e4m3", "e4m3")
        only("activation_scheme", "dynamic", "dynamic")
        only("scale_fmt", "float", "float")
        only("expert_dtype", "fp8", "fp8")
        return Quantisation("fp8", _modules(config, "modules_to_not_convert"), _block(config))
    # The first bitsandbytes checkpoints did not name their method.
    if method != "bitsandbytes" and not (method is None and config.get("load_in_4bit")):
        refuse("quantization_config.quant_method", method, "; only 'fp8' and 'bitsandbytes' are")
    only("load_in_8bit", False, False)
    only("bnb_4bit_quant_type", "nf4", "fp4")
    return Quantisation("nf4", _modules(config, "llm_int8_skip_modules"))


def _block(config: Config) -> tuple[int, int]:
    key, width = "weight_block_size", BLOCK["fp8"]
    if (block := config.with_defaults(weight_block_size=(128, 128)).get(key)) is None:
        refuse(f"quantization_config.{key}", None, ": FP8 needs block scales")
    if not isinstance(block, list | tuple) or len(block) != 2:
        config.reject(key, "a list of 2 whole numbers")
    rows, columns = (Config({key: size}).count(key) for size in block)
    if columns % width:
        refuse(f"quantization_config.{key}", block, f": its width must be a multiple of {width}")
    return rows, columns


def _modules(config: Config, key: str) -> tuple[str, ...]:
    names = config.get(key, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        config.reject(key, "a list of names")
    return tuple(name.replace("language_model.", "", 1) for name in names)
