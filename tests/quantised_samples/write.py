"""Writes the samples beside this file again, on a CPU and with no network.

pip install --no-deps nvidia-modelopt==0.49.0 auto-round==0.16.1
pip install omegaconf pulp nvidia-ml-py py-cpuinfo datasets
python -m tests.quantised_samples.write [NAME ...]
"""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..checkpoints import CASES, byte_tokenizer, random_model
from . import DIGESTS, FOLDER, digest

TINY = CASES["llama"] | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 32}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": False}
TINY |= {"architectures": ["LlamaForCausalLM"]}
KEPT = "config.json", "hf_quant_config.json", "model.safetensors"


def modules_of(tensors, suffix):
    """Gives the tensors of each module that has one of this name."""
    modules = [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    return {
        m: {n.removeprefix(f"{m}."): t for n, t in tensors.items() if n.startswith(f"{m}.")}
        for m in modules
    }


def modelopt(folder, preset, more=()):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    settings = copy.deepcopy(getattr(mtq, preset))
    settings["quant_cfg"] += more
    model = mtq.quantize(
        random_model(TINY).bfloat16(), settings, lambda m: m(torch.arange(32)[None])
    )
    export_hf_checkpoint(model, export_dir=folder)
    for module, own in modules_of(load_file(folder / KEPT[-1]), ".weight_scale").items():
        codes, scale = own["weight"], own["weight_scale"]
        if codes.dtype == torch.uint8:
            held = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.bfloat16, codes)
            more = {"double_scale": own["weight_scale_2"], "block_sizes": {-1: 16}}
            yield module, held.dequantize(scale=scale, **more)
        else:
            held = FP8QTensor(codes.shape, torch.float32, codes)
            yield module, held.dequantize(scale=scale.reshape(-1, 1))


def mixed(folder):
    """As NVIDIA mixes them: FP8 in attention and its KV, and NVFP4 in the MLP and output layer."""
    import modelopt.torch.quantization as mtq

    fp8 = {"num_bits": (4, 3), "axis": None}
    nvfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    more = [
        {"quantizer_name": f"{modules}{kind}_quantizer", "cfg": settings, "enable": True}
        for modules, settings in (("*self_attn*", fp8), ("*lm_head*", nvfp4))
        for kind in ("weight", "input")
    ]
    return modelopt(folder, "NVFP4_DEFAULT_CFG", [*more, *mtq.FP8_KV_CFG["quant_cfg"]])


def auto_round(folder, layout, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = random_model(TINY).half()
    writer = AutoRound(
        model, byte_tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    writer.quantize_and_save(str(folder / "out"), format=layout)
    shutil.copytree(next(folder.rglob(KEPT[-1])).parent, folder, dirs_exist_ok=True)
    settings = json.loads((folder / KEPT[0]).read_text())["quantization_config"]
    packing = settings.get("packing_format", settings["quant_method"])
    for module, own in modules_of(load_file(folder / KEPT[-1]), ".qweight").items():
        # In float32 their readers round nothing.
        scales, (groups, rows) = own["scales"].float(), own["scales"].shape
        bits = 32 * own["qzeros"].shape[1] // rows
        if "awq" in packing:
            group = len(own["qweight"]) // groups
            yield module, dequantize_gemm(own["qweight"], own["qzeros"], scales, bits, group).T
            continue
        reader = qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
        columns = len(own["qweight"]) * 32 // bits
        layer = reader.QuantLinear(bits, columns // groups, columns, rows, bias=False)
        layer.qweight, layer.qzeros, layer.scales = own["qweight"], own["qzeros"], scales
        yield module, layer(torch.eye(columns)).T


WIDER = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}}
SPARED = {"model.layers.0.self_attn.o_proj": {"bits": 16}}
SAMPLES = {
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-fp8-rows": partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-w4a16": partial(modelopt, preset="W4A16_NVFP4_CFG"),
    "modelopt-mixed": mixed,
    "gptq": partial(auto_round, layout="auto_gptq", group_size=32, layer_config=WIDER | SPARED),
    "gptq-zeros": partial(auto_round, layout="auto_gptq", group_size=-1, sym=False),
    "awq": partial(auto_round, layout="auto_awq", group_size=32, sym=False),
    "auto-round": partial(auto_round, layout="auto_round", group_size=64, layer_config=SPARED),
    "auto-round-zeros": partial(
        auto_round, layout="auto_round:gptqmodel", group_size=32, sym=False, layer_config=WIDER
    ),
    "auto-round-awq": partial(auto_round, layout="auto_round:auto_awq", group_size=64, sym=False),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SAMPLES:
        with tempfile.TemporaryDirectory() as scratch:
            digests = {f"{m}.weight": digest(values) for m, values in SAMPLES[name](Path(scratch))}
            (FOLDER / name).mkdir(exist_ok=True)
            for file in filter(Path.exists, (Path(scratch, each) for each in KEPT)):
                shutil.copyfile(file, FOLDER / name / file.name)
        (FOLDER / name / DIGESTS).write_text(json.dumps(digests, indent=1) + "\n")
