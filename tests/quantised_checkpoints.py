"""Quantised checkpoints. Each function saves one, and returns the same model dequantised."""

import copy
import json
import re
from typing import NamedTuple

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


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Scheme(NamedTuple):
    kind: str  # int4, int8, nvfp4, mxfp4 or mxfp8
    group: int
    dtype: torch.dtype = torch.bfloat16  # of an integer's scales
    is_symmetric: bool = True

    def settings(self, target):
        is_integer = self.kind.startswith("int")
        weights = {"num_bits": int(self.kind[-1]), "type": "int" if is_integer else "float"}
        weights |= {"strategy": "group", "group_size": self.group, "symmetric": self.is_symmetric}
        layouts = {"mxfp8": "mxfp8-quantized"} | {
            k: f"{k}-pack-quantized" for k in ("nvfp4", "mxfp4")
        }
        return {
            "targets": [target],
            "weights": weights,
            "format": layouts.get(self.kind, "pack-quantized"),
        }


def save_mixed(model, folder, schemes):
    """With random codes, in the tensors of compressed-tensors, which need not be installed.

    `schemes` has one for each pattern of modules. The twin goes to the folder that is returned.
    """
    model.save_pretrained(twin := folder / "twin")
    tensors = {name: t.bfloat16() for name, t in load_file(twin / "model.safetensors").items()}
    published, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if scheme := next((s for p, s in schemes.items() if re.match(p, module)), None):
            del published[name]
            own, tensors[name] = _random_matrix(scheme, *weight.shape, generator)
            published |= {f"{module}.{key}": tensor.contiguous() for key, tensor in own.items()}
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    groups = {f"group_{n}": s.settings(f"re:{p}") for n, (p, s) in enumerate(schemes.items())}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    config = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin


def _random_matrix(scheme, rows, columns, generator):
    bits, grid = int(scheme.kind[-1]), (rows, -(-columns // scheme.group))
    codes = torch.randint(1 << bits, (rows, columns), generator=generator)
    sizes = (0.5 + torch.rand(grid, generator=generator)) / columns**0.5
    zeros = torch.zeros(grid)
    if scheme.kind.startswith("int"):
        scales, levels = (sizes * 3 / 2**bits).to(scheme.dtype), codes
        own = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        own["weight_shape"] = torch.tensor([rows, columns])
        zeros += 1 << bits - 1
        if not scheme.is_symmetric:
            zeros += torch.randint(-3, 4, grid, generator=generator)
            own["weight_zero_point"] = _words(zeros.long().T, bits).T
    elif scheme.kind == "mxfp8":
        codes = codes.masked_fill(codes % 128 == 127, 0).byte().view(torch.float8_e4m3fn)
        powers = (sizes / 100).log2().round()
        scales, levels = 2**powers, codes.float()
        own = {"weight": codes, "weight_scale": (powers + 127).byte()}
    else:
        levels, own = E2M1[codes], {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte()}
        if scheme.kind == "mxfp4":
            powers = (sizes / 3).log2().round()
            scales, own["weight_scale"] = 2**powers, (powers + 127).byte()
        else:
            own["weight_global_scale"] = divisor = 448 / sizes.max().reshape(1) * 3
            own["weight_scale"] = (sizes / 3 * divisor).to(torch.float8_e4m3fn)
            scales = own["weight_scale"].float() / divisor.expand(grid).clone()
    of_column = torch.arange(columns) // scheme.group
    return own, ((levels - zeros[:, of_column]) * scales.float()[:, of_column]).bfloat16()


def _words(codes, bits):
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()
