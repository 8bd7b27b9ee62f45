"""gpt-oss's checkpoints, in which only the experts are quantised."""

import torch

from ...models.config import Config
from ..formats import MXFP4, Format, Part
from .dialect import Dialect, Spellings, Tensors, is_within, modules_with, take
from .matrices import take_microscaled

BLOCK_BYTES = MXFP4.code_bytes(MXFP4.group)


def read(config: Config) -> Dialect:
    def expects(module: Spellings) -> Format | None:
        return MXFP4 if is_within(module, ["experts"]) else None

    def gather(tensors: Tensors) -> dict[str, Part]:
        return {name: _experts(tensors, name) for name in modules_with(tensors, "_blocks")}

    return Dialect([MXFP4], expects, gather)


def _experts(tensors: Tensors, name: str) -> Part:
    """They become one tall matrix. Its rows are outputs already, unlike those of its bf16 form."""
    blocks, scales = take(tensors, f"{name}_blocks"), take(tensors, f"{name}_scales")
    is_sound = blocks.ndim == 4 and blocks.shape == (*scales.shape, BLOCK_BYTES)
    if not is_sound or {blocks.dtype, scales.dtype} != {torch.uint8}:
        raise ValueError(
            f"{name}_blocks is {blocks.dtype} of shape {tuple(blocks.shape)}, and its scales are "
            f"{scales.dtype} of shape {tuple(scales.shape)}; they must be bytes, "
            f"[experts, rows, blocks, {BLOCK_BYTES}] and [experts, rows, blocks]"
        )
    codes = blocks.flatten(0, 1).flatten(1)
    return take_microscaled({f"{name}.weight_scale": scales.flatten(0, 1)}, name, codes, MXFP4)
