"""Quantised checkpoints. Each function saves one, and returns the same model dequantised."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

IN_LAYERS = re.compile(r"layers\..*_proj(\.weight)?$")


def save_fp8(model, folder, block=(128, 128), packed=False, spared=()):
    """As Qwen publishes them. `packed` keeps the experts in three dimensions."""
    model.save_pretrained(folder, save_original_format=not packed)
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    published = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if IN_LAYERS.search(name) and not any(module in name for module in spared):
            published[name], published[f"{name}_scale_inv"] = _to_fp8(tensor, *block)
    save_file(tensors, path, {"format": "pt"})
    judged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    judged = copy.deepcopy(judged)  # it may be a view of the file

    save_file(published, path, {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings |= {"weight_block_size": block, "modules_to_not_convert": ["lm_head", *spared]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return judged.requires_grad_(False)


def _to_fp8(tensor, height, width):
    """Leaves the dequantised values in the tensor."""
    codes, scales = torch.empty_like(tensor, dtype=torch.float8_e4m3fn), []
    for rows, row_codes in zip(tensor.split(height, -2), codes.split(height, -2), strict=True):
        scales.append([])
        for block, target in zip(rows.split(width, -1), row_codes.split(width, -1), strict=True):
            scale = block.abs().amax((-2, -1), keepdim=True) / 448
            target.copy_(block / scale)
            block.copy_((target.float() * scale).bfloat16())
            scales[-1].append(scale)
    return codes, torch.cat([torch.cat(row, -1) for row in scales], -2)


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile for 20 s
def save_nf4(model, folder, **options):
    """By transformers and bitsandbytes themselves."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model.save_pretrained(folder / "full")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **options
    )
    quantised = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "full", quantization_config=settings, dtype=torch.bfloat16, device_map="cpu"
    )
    quantised.save_pretrained(folder)
    judged = copy.deepcopy(model)
    for name, weight in quantised.named_parameters():
        if state := getattr(weight, "quant_state", None):
            values = bitsandbytes.functional.dequantize_4bit(weight.data, state)
            judged.get_parameter(name).copy_(values)
    return judged
