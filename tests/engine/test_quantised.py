"""Quantised weights. The judge is the same checkpoint dequantised."""

import copy
import math
from pathlib import Path

import pytest
import torch

from rooftop import Engine, Launch
from rooftop.engine.capacity import Capacity
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.models import describe
from rooftop.engine.program import Route, compile_program
from rooftop.engine.reference.executor import TorchExecutor
from rooftop.engine.weights import formats
from rooftop.engine.weights.binding import bind, choose_formats, read_parts
from rooftop.engine.weights.codes import NF4_LEVELS, Scale
from rooftop.engine.weights.formats import BF16, NAMED_FORMATS, as_quantised
from rooftop.engine.weights.sources import open_source

from ..checkpoints import CASES, model_of, random_ids
from ..emulator import KERNELS, SLOW_KERNELS
from ..quantised_checkpoints import IN_LAYERS, save_fp8, save_nf4
from .executors import engine_on
from .judge import Judge
from .test_checkpoint import edit_tensors

IDS = random_ids(200)
DOWN = "model.layers.0.mlp.down_proj.weight"
FORMATS = ["fp8", "nf4", "int4", "nvfp4"]
NESTED = {"bnb_4bit_use_double_quant": True}

# The case, the format and how it is saved. Sizes fall on both sides of the blocks.
PUBLISHED = {
    "fp8": ("llama3", "fp8", {}),
    "fp8-ragged": ("llama-biases", "fp8", {"block": (32, 256)}),
    "fp8-fused": ("phi3", "fp8", {}),
    "fp8-experts": ("qwen3-moe", "fp8", {}),
    "fp8-packed-experts": ("mixtral", "fp8", {"packed": True}),
    "fp8-spared": ("llama3", "fp8", {"spared": ["model.layers.1.self_attn.k_proj"]}),
    "nf4": ("llama3", "nf4", {}),
    "nf4-double": ("llama3", "nf4", NESTED),
    "nf4-ragged": ("llama-biases", "nf4", NESTED),
    "nf4-bf16-storage": ("qwen3", "nf4", {"bnb_4bit_quant_storage": torch.bfloat16}),
    "nf4-fused": ("phi3", "nf4", NESTED),
    "nf4-beside-experts": ("qwen3-moe", "nf4", {}),
    "nf4-head-too": ("llama3", "nf4", {"llm_int8_skip_modules": ["down_proj"]}),
}
ON_KERNEL = [
    pytest.param(name, *kernel.values, marks=kernel.marks)
    for name in PUBLISHED
    for kernel in (KERNELS if name == "fp8" else SLOW_KERNELS)
]


def quantise(matrix, format, device=None):
    return formats.quantise(matrix, NAMED_FORMATS[format], device)


def save(name, folder):
    case, format, options = PUBLISHED[name]
    return {"fp8": save_fp8, "nf4": save_nf4}[format](model_of(case), folder, **options)


def logits_of(model, where="float32"):
    with engine_on(where, model) as engine:
        return engine.logits(IDS)


def bound(model, format="auto"):
    source = open_source(model)
    model = describe(source.config, {})
    return bind(model, read_parts(model, source.tensors()), format)


def formats_for(config, asked="auto"):
    return choose_formats(compile_program(describe(config, {})), asked)


def engine_in(format, model, dtype, context=256):
    program, weights = bound(model, format)
    capacity, cpu = Capacity(context, context), torch.device("cpu")
    return Engine(TorchExecutor(program, weights, capacity, Launch(), cpu, dtype), None)


@pytest.mark.parametrize(("name", "where"), [*((n, "torch") for n in PUBLISHED), *ON_KERNEL])
def test_a_published_checkpoint_is_its_dequantised_twin(name, where, tmp_path, caplog):
    judged = save(name, tmp_path)
    logits = logits_of(tmp_path, where)
    assert "Converting" not in caplog.text
    Judge(judged, IDS).check(where, logits)
    assert torch.equal(logits, logits_of(judged, where))
    assert not torch.equal(logits, logits_of(model_of(PUBLISHED[name][0]), where))


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("fp8", "- 8888 8888 -"),
        ("fp8-spared", "- 8888 -888 -"),
        ("nf4-head-too", "- 444- 444- 4"),
        ("nf4-ragged", "- ---- ---- -"),
    ],
)
def test_a_phase_keeps_the_codes_if_all_its_matrices_have_them(name, formats, tmp_path):
    save(name, tmp_path)
    program, weights = bound(tmp_path)
    marks = {"bf16": "-", "fp8": "8", "nf4": "4"}
    found = "".join(marks[format.name] for format in weights.formats.values())
    assert found == formats.replace(" ", "")
    for matrix, phase in program.matrices().items():
        format = weights.formats[matrix]
        for part in (weights.parts[p.name] for p in phase.matrix.parts if format.is_quantised):
            assert as_quantised(part, format) is part
    assert set(bound(tmp_path, "bf16")[1].formats.values()) == {BF16}


@pytest.mark.parametrize("format", FORMATS)
def test_quantising_while_loading_changes_the_layers_matrices_only(format):
    model = model_of("olmoe")
    judged = copy.deepcopy(model)
    for name, weight in judged.named_parameters():
        if IN_LAYERS.search(name):
            weight.copy_(quantise(weight.flatten(0, -2), format).dequantise().view_as(weight))
    with engine_in(format, model, torch.float32) as engine:
        logits = engine.logits(IDS)
    Judge(judged, IDS).check("float32", logits)
    assert not Judge(model, IDS).accepts("float32", logits)
    program, weights = bound(model, format)
    routers = (phase.matrix for phase in program.phases if isinstance(phase, Route))
    assert {weights.formats[router.name] for router in routers} == {BF16}


def weights_of_all_sizes(rows, columns):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(rows, columns, generator=generator) * torch.logspace(-9, 6, rows)[:, None]
    matrix[1] = 0
    return matrix.bfloat16()


@pytest.mark.parametrize("columns", [1, 127, 256, 321])
@pytest.mark.parametrize("format", ["fp8", "nf4"])
def test_every_weight_takes_the_nearest_level(format, columns, monkeypatch):
    monkeypatch.setattr(formats, "PIECE_ELEMENTS", 1000)
    matrix = weights_of_all_sizes(11, columns)
    fp8 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double() / 448
    levels, block = {
        "fp8": (torch.cat([fp8, -fp8]), 128),
        "nf4": (torch.tensor(NF4_LEVELS), 64),
    }[format]
    result = quantise(matrix, format)
    values = result.dequantise()
    for exact, got in zip(matrix.double().split(block, 1), values.split(block, 1), strict=True):
        choices = exact.abs().amax(1)[:, None, None] * levels
        least = (choices - exact[..., None]).abs().amin(-1)
        assert ((got - exact).abs() <= least + got.abs() * 2**-8).all()
    assert result[3:7].shape == (4, columns)
    assert torch.equal(result[3:7].dequantise(), values[3:7])


@pytest.mark.parametrize(
    ("format", "worst"),
    [
        *((formats.integers(4, 32, scale), 1 / 13) for scale in Scale),
        *((formats.integers(8, 128, scale), 1 / 90) for scale in Scale),
        (formats.NVFP4, 1 / 5),
        (formats.MXFP4, 1 / 4),
        (formats.MXFP8, 1 / 26),
    ],
)
def test_no_weight_moves_by_more_than_half_a_step(format, worst):
    """`worst` is that share of its group's largest weight, with room for the roundings to bf16."""
    sizes = torch.logspace(-2, 0, 11)[:, None]
    matrix = (torch.randn(11, 321, generator=torch.Generator().manual_seed(0)) * sizes).bfloat16()
    matrix[1], matrix[2] = 0, matrix[2].abs()
    errors = formats.quantise(matrix, format).dequantise().float() - matrix
    for error, exact in zip(*(t.split(format.group, 1) for t in (errors, matrix)), strict=True):
        assert (error.abs().amax(1) <= worst * exact.float().abs().amax(1)).all()


def test_weights_beyond_the_range_of_nvfp4_are_refused():
    with pytest.raises(ValueError, match=r"nvfp4 holds weights below 23.9, .* one of 30"):
        quantise(torch.full((1, 16), 30.0), "nvfp4")


def test_nf4_is_that_of_bitsandbytes():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    matrix = weights_of_all_sizes(40, 192)[2:]
    codes, state = bitsandbytes.functional.quantize_4bit(matrix, quant_type="nf4")
    ours = quantise(matrix, "nf4")
    assert torch.equal(ours.codes.flatten(), codes.flatten())
    assert torch.equal(ours.scales.flatten(), state.absmax)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_quantises_to_the_same_bits(format):
    matrix = weights_of_all_sizes(300, 1000) * (2**-20 if format == "nvfp4" else 1)
    there = quantise(matrix, format, torch.device("cuda")).dequantise()
    assert there.is_cuda
    assert torch.equal(there.cpu(), quantise(matrix, format).dequantise())


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_is_not_quantised_away(format):
    matrix = torch.ones(2, 64)
    matrix[0, 5] = math.nan
    assert quantise(matrix, format).dequantise().isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method = 'hqq'"),
        ({"bits": 4}, "quant_method = None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme = 'static'"),
        ({"quant_method": "fp8", "weight_block_size": None}, "needs block scales"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "a multiple of 128"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "a list of 2"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "a list of names"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit = True"),
        ({"load_in_4bit": True}, "bnb_4bit_quant_type = 'fp4'"),
    ],
)
def test_other_quantisations_are_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        formats_for(CASES["llama"] | {"quantization_config": settings})


def test_one_format_is_not_turned_into_the_other():
    config = CASES["llama"] | {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(ValueError, match=r"weight_format='nf4' needs .* this one is in fp8"):
        formats_for(config, "nf4")


@pytest.mark.parametrize(
    ("name", "suffix", "tensor", "named"),
    [
        ("fp8", "_scale_inv", None, "lacks .*down_proj.weight_scale_inv"),
        ("fp8", "_scale_inv", torch.ones(2, 2), r"weight_block_size says .* \(1, 2\)"),
        ("fp8", "", torch.ones(128, 256), "does not use: .*weight_scale_inv"),
        ("nf4-double", ".nested_absmax", None, "lacks .*nested_absmax"),
        ("nf4", ".absmax", torch.ones(3), r"absmax has shape \(3,\)"),
        ("nf4", ".quant_map", torch.ones(16), "levels of nf4"),
        ("nf4", ".quant_state.bitsandbytes__nf4", torch.ones(3).byte(), "is damaged"),
        ("nf4", "", torch.ones(5, 1).byte(), "5 bytes of codes"),
    ],
)
def test_a_wrong_part_is_named(name, suffix, tensor, named, tmp_path):
    save(name, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {DOWN + suffix: tensor})
    with pytest.raises(ValueError, match=named):
        bound(tmp_path)


@pytest.mark.slow
@pytest.mark.network
def test_what_the_formats_cost_in_perplexity(smollm):
    """Prints the figures of docs/models.md."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = open_checkpoint(smollm).tokenizer.encode(" ".join(text.split()))
    perplexities = {}
    for format in ("bf16", *FORMATS):
        with engine_in(format, smollm, torch.bfloat16, len(ids)) as engine:
            perplexities[format] = math.exp(-sum(engine.score(ids)) / (len(ids) - 1))
    print(len(ids), "tokens", perplexities)
    assert perplexities["fp8"] < 1.05 * perplexities["bf16"] < perplexities["nf4"]
    assert max(perplexities.values()) < 2 * perplexities["bf16"]
