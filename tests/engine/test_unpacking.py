"""The kernels unpack integers, NVFP4, MXFP4 and MXFP8 to the bits of their dequantised twins.

On a GPU this needs only torch, transformers and safetensors.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rooftop import Launch, Sampling
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.cuda.config import ROOT, STRIP, TILE
from rooftop.engine.cuda.decode.kernel import kernel_source
from rooftop.engine.cuda.prefill.launches import pass_sources
from rooftop.engine.cuda.weights import matrix as matrices
from rooftop.engine.cuda.weights.matrix import Matrix, MatrixArgument, layout_constants
from rooftop.engine.cuda.weights.pairs import records_of
from rooftop.engine.weights.binding import bind
from rooftop.engine.weights.codes import LEAST_E2M1_SCALE, MOST_E2M1_SCALE, Code, Scale
from rooftop.engine.weights.formats import FP8, GROUPS, MXFP4, MXFP8, NVFP4, Quantised, integers
from rooftop.runtime.compiler import Source, cubin
from rooftop.runtime.structs import read_struct

from ..checkpoints import MORE_CASES, random_ids, random_model
from ..emulator import EMULATED, GPU, KERNELS
from ..machine_code import needs_compiler, opcodes, stack_bytes
from ..quantised_checkpoints import Scheme, save_mixed
from .executors import TARGETS, engine_on, executor_of, poison, widths_of

FORMATS = [
    *(integers(4, group) for group in GROUPS),
    *(
        integers(4, 32, Scale.FLOAT16),
        integers(4, 128, Scale.FLOAT16),
        integers(4, 64, Scale.FLOAT32),
    ),
    *(integers(8, 16), integers(8, 64, Scale.FLOAT16), integers(8, 128, Scale.FLOAT32)),
    *(NVFP4, MXFP4, MXFP8, replace(FP8, group=16)),
]
KERNEL = Path(__file__).with_name("unpack.cu")
UNPACK = Source(KERNEL, root=ROOT).where(**layout_constants(FORMATS))
Arguments = read_struct(KERNEL, "Arguments", MatrixArgument)

# A dense layer and one with experts. Some widths are no multiple of a strip, or of a group.
SMALL = MORE_CASES["qwen3-moe"] | {"mlp_only_layers": [0], "num_experts": 4}
SMALL |= {"num_experts_per_tok": 2, "hidden_size": 160, "moe_intermediate_size": 96}
WIDE = SMALL | {"hidden_size": 992, "intermediate_size": 2208}  # too small to pack, a format less
WIDE |= {"num_attention_heads": 10, "head_dim": 128}
QKV, OUT, HEAD = r".*[qkv]_proj", r".*o_proj", "lm_head"
GATE_UP, DOWN = r".*(gate|up)_proj", r".*down_proj"
# Each format is two kernels to compile, so these have one for each way of unpacking.
MIXES = {
    "int4-nvfp4": {
        f"{QKV}|{DOWN}": Scheme("int4", 32, is_symmetric=False),
        f"{OUT}|{GATE_UP}|{HEAD}": Scheme("nvfp4", 16),
    },
    "fp16-mx": {
        f"{QKV}|{HEAD}": Scheme("int4", 128, torch.float16, is_symmetric=False),
        f"{OUT}|{GATE_UP}": Scheme("mxfp4", 32),
        DOWN: Scheme("mxfp8", 32),
    },
    "int8": {
        f"{QKV}|{DOWN}": Scheme("int8", 128),
        f"{OUT}|{GATE_UP}|{HEAD}": Scheme("int8", 64, torch.float16, is_symmetric=False),
    },
}


def hard_scales(format, count):
    """Of all sizes, and for NVFP4 on both sides of every place where a rounding turns."""
    generator = torch.Generator().manual_seed(0)
    low, high = (
        (-24, 7) if format.scale is Scale.FLOAT16 else (-61, 1) if format == NVFP4 else (-127, 60)
    )
    powers = 2.0 ** torch.randint(low, high, (count,), generator=generator)
    scales = (1 + torch.rand(count, generator=generator)) * powers
    if format == NVFP4:
        sixths = (1 + torch.arange(6 * 128) / (6 * 128.0)).view(torch.int32)
        near = (sixths[:, None] + torch.arange(-2, 3)).int().flatten().view(torch.float32)
        scales[: len(near)] = (near * powers[: len(near)]).clamp(min=LEAST_E2M1_SCALE)
        scales[-4:-2] = torch.tensor([LEAST_E2M1_SCALE, MOST_E2M1_SCALE])
    elif format.code is Code.E2M1:
        scales = powers
    else:  # auto-round's have either sign
        scales[::3] *= -1
    scales[-2:] = torch.tensor([0, torch.nan])
    return scales.to(format.scale.dtype).float()


def hard_matrix(format):
    """It has more than a slab of strips, and each group of 4-bit codes has all of them."""
    rows, columns, generator = 56, 9 * STRIP, torch.Generator().manual_seed(1)
    codes = torch.randint(256, (rows, columns), generator=generator)
    if format.bits == 4:
        shuffled = torch.rand(rows, columns // 16, 16, generator=generator).argsort().flatten(1)
        codes = shuffled[:, ::2] + 16 * shuffled[:, 1::2]
    elif format.code is Code.E4M3:
        codes[codes % 128 == 127] = 0
    scales, zeros = hard_scales(format, rows * format.scales(columns)).view(rows, -1), None
    if format.code in (Code.UINT4, Code.UINT8):
        zeros = torch.randint(1 << format.bits, scales.shape, generator=generator).byte()
        zeros = zeros.fill_(1 << format.bits - 1) if format.scale is Scale.FLOAT32 else zeros
    return Quantised(format, codes.byte(), scales, columns, zeros)


def laid_out(quantised):
    padding = quantised.codes.new_zeros(quantised.columns, dtype=torch.bool)
    matrix = Matrix(len(quantised.codes), padding, quantised.format, TILE)
    planes = quantised.codes, records_of(quantised)
    matrix.write(lambda block: tuple(plane[block.start : block.stop] for plane in planes))
    return matrix, planes


@pytest.mark.parametrize("where", KERNELS)
def test_every_weight_is_rounded_as_the_rule_says(where):
    card = TARGETS[where]()
    kernel, wrong = card.kernel(UNPACK, "unpack"), []
    for format in FORMATS:
        expected = (quantised := hard_matrix(format)).dequantise()
        matrix, _ = laid_out(quantised.to(card.device))
        found = torch.full((2, *expected.shape), 7.0, dtype=torch.bfloat16, device=card.device)
        arguments = Arguments(matrix.argument(FORMATS), found[0].data_ptr(), found[1].data_ptr())
        kernel.launch(expected.numel() // (TILE * STRIP), 32, arguments)
        found = found.cpu()
        if differs := int(((found != expected) & ~(found.isnan() & expected.isnan())).sum()):
            wrong.append((format, differs))
    assert not wrong


@needs_compiler
def test_unpacking_compiles_to_bf16_arithmetic_that_keeps_subnormals():
    used = set(opcodes(code := cubin(UNPACK, "sm_90a"), "unpack"))
    assert stack_bytes(code) == 0
    assert any(opcode.startswith("HFMA2") and "BF16" in opcode for opcode in used)
    assert not [opcode for opcode in used if "FTZ" in opcode and opcode.startswith(("H", "FMUL"))]


def test_a_matrix_can_be_read_back(monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_ELEMENTS", 20_000)
    for format in FORMATS:
        matrix, planes = laid_out(hard_matrix(format))
        read = zip(*map(matrix.read, matrix.blocks()), strict=True)
        for pieces, plane in zip(read, planes, strict=True):
            assert torch.equal(torch.cat(pieces).view(torch.uint8), plane.view(torch.uint8))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folders of a mix and of its twin. For a GPU, all kernels compile side by side."""
    folders = {}

    def save(where, mix):
        settings, mixes = (WIDE, MIXES) if where == "gpu" else (SMALL, [mix])
        if (where, mix) not in folders:
            model = random_model(settings)
            for name in mixes:
                folder = tmp_path_factory.mktemp(name)
                folders[where, name] = folder, save_mixed(model, folder, MIXES[name])
            if where == "gpu":
                compile_all(TARGETS[where](), [f for name in mixes for f in folders[where, name]])
        return folders[where, mix]

    return save


def compile_all(card, folders):
    kernels, of_passes = [], []
    for folder in folders:
        checkpoint = open_checkpoint(folder)
        asked = "auto" if checkpoint.model.quantisation else "bf16"
        program, weights = bind(checkpoint.model, checkpoint.parts(), asked)
        kernels.append(kernel_source(program, weights.formats, card))
        of_passes += pass_sources(program, weights.formats, card)
    card.compile(dict.fromkeys(kernels + of_passes))


def results_of(engine, where):
    """Lists those of decoding one row and many, of prefill, and of a wide step."""
    executor, is_gpu = executor_of(engine), where == "gpu"
    ids, logits = random_ids(700 if is_gpu else 35), []
    for length, chunk in (
        ((40, 1), (40, 16), (700, 100), (700, None)) if is_gpu else ((11, 16), (35, None))
    ):
        executor_of(engine).configure(Launch(chunk=chunk))
        poison(engine)
        logits.append(engine.logits(ids[:length]).cpu())
    assert all(torch.equal(each, logits[-1][: len(each)]) for each in logits)
    widths, prompts = widths_of(engine), [[token] for token in range(70 if is_gpu else 17)]
    sampling = Sampling(max_tokens=2, ignore_eos=True, logprobs=True, seed=0)
    answers = [engine.generate(prompts[0], sampling), *engine.generate_batch(prompts, sampling)]
    assert max(widths) > executor.narrow_rows
    return logits[-1], answers


SLOW = [*EMULATED.marks, pytest.mark.slow]


@pytest.mark.parametrize(
    ("where", "mix"),
    [
        pytest.param("emulated", "int4-nvfp4", marks=EMULATED.marks),
        *(pytest.param("emulated", mix, marks=SLOW) for mix in ("fp16-mx", "int8")),
        *(pytest.param("small", mix, marks=SLOW) for mix in MIXES),
        *(pytest.param("gpu", mix, marks=GPU.marks) for mix in MIXES),
    ],
)
def test_a_mixed_checkpoint_gives_its_twins_bits_on_every_path(where, mix, saved):
    folder, twin = saved(where, mix)
    options = {"max_context": 800, "kv_tokens": 8192, "max_sequences": 70}
    with engine_on(where, folder, **options) as engine:
        logits, answers = results_of(engine, where)
        held = {m.format.name for m in executor_of(engine).memory.operands.matrices.values()}
    assert held - {"bf16", "packed"} == {scheme.kind for scheme in MIXES[mix].values()}
    with engine_on(where, twin, weight_format="bf16", **options) as engine:
        expected, expected_answers = results_of(engine, where)
    assert logits.std(0).min() > 0.01
    assert torch.equal(logits, expected)
    assert answers == expected_answers
