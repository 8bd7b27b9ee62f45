import re
from dataclasses import replace
from itertools import pairwise

import pytest

from rooftop.bench.engine.drafting import TRIALS
from rooftop.bench.shapes import HYBRID_SHAPES, MOE_SHAPES, NAMED_SHAPES
from rooftop.engine.cuda.config import shape_of
from rooftop.engine.cuda.decode.kernel import kernel_source
from rooftop.engine.cuda.prefill import rows
from rooftop.engine.cuda.prefill.attention import SpanPlan, TilePlan
from rooftop.engine.cuda.prefill.gemm import gemm_sources
from rooftop.engine.cuda.prefill.recurrence import recurrence_source
from rooftop.engine.cuda.prefill.steps import steps_source
from rooftop.engine.models import Drafter, describe
from rooftop.engine.program import compile_program
from rooftop.engine.weights.binding import choose_formats
from rooftop.engine.weights.codes import Scale
from rooftop.engine.weights.formats import (
    BF16,
    FP8,
    INT4,
    MXFP4,
    MXFP8,
    NF4,
    NVFP4,
    PACKED,
    integers,
)
from rooftop.runtime.compiler import Source, cubin

from ..cards import CARDS, H100
from ..checkpoints import CASES, MORE_CASES, WIDE_CASES
from ..machine_code import (
    instructions,
    needs_compiler,
    opcodes,
    ptx_of,
    stack_bytes,
    undefined_registers,
)
from ..marks import slow

pytestmark = needs_compiler

LOOKUP = Drafter()
CARD_OF = {card.architecture: card for card in CARDS.values()}
AT_THE_LIMITS = {
    "deepest": CASES["qwen3"] | {"num_hidden_layers": 111, "head_dim": 256},
    "most-experts": MORE_CASES["qwen3-next"] | {"num_experts": 512, "num_experts_per_tok": 10},
    "largest-group": CASES["qwen3"] | {"num_attention_heads": 128, "hidden_size": 8192},
}
MODELS = NAMED_SHAPES | CASES | MORE_CASES | WIDE_CASES | AT_THE_LIMITS


def float_atomics(code):
    """In PTX, since the machine code spells one on shared memory as a loop round an integer's."""
    return re.findall(r"\b(?:atom|red)\.[\w.:]*\.b?f\d+\w*", ptx_of(code))


def unfenced_copies(code):
    """Finds the bulk copies with no proxy fence since the wait for their slot."""
    found = re.findall(r"mbarrier\.try_wait|fence\.proxy\.async|cp\.async\.bulk", ptx_of(code))
    return [pair for pair in pairwise(found) if pair == ("mbarrier.try_wait", "cp.async.bulk")]


def compiled(source, architecture, spilled=0):
    code = cubin(source, architecture)
    assert stack_bytes(code) <= spilled
    assert not undefined_registers(code)
    assert not float_atomics(code)
    assert not unfenced_copies(code)
    return code


def test_the_checks_of_ptx_can_fail(tmp_path):
    (tmp_path / "wrong.cu").write_text("""
#include <ptx.cuh>
extern "C" __global__ void wrong(float* out) {
  atomicAdd(reinterpret_cast<float*>(ptx::dynamic_shared()), *out);
  ptx::mbarrier_wait_or_trap(8, 0);
  ptx::bulk_load(128, out, 16, 16, ptx::evict_first_policy());
}""")
    code = cubin(Source(tmp_path / "wrong.cu"), "sm_90a")
    assert len(float_atomics(code)) == len(unfenced_copies(code)) == 1


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("3 drafts of a head", "sm_90a"),
        slow("7 drafts of DSpark", "sm_90a"),
        *(slow(name, "sm_86") for name in ("3 drafts of a head", "7 drafts of DSpark")),
    ],
)
def test_drafters_bring_no_spill_and_no_call(name, architecture):
    trial, card = TRIALS[name], CARD_OF[architecture]
    model = describe(trial.config, {})
    program = compile_program(replace(model, drafter=trial.drafter(model)))
    source = kernel_source(program, choose_formats(program, trial.format), card)
    used = opcodes(compiled(source, architecture, spilled=256 * card.is_portable), "engine")
    assert card.is_portable or not [opcode for opcode in used if opcode.startswith("CALL")]


def step_and_attention(name, weight_format, architecture, spilled=0, drafter=LOOKUP):
    """Returns the persistent kernel's opcodes. Compiling checks that shared memory suffices."""
    model = replace(describe(MODELS[name], {}), drafter=drafter)
    program, card = compile_program(model), CARD_OF[architecture]
    shape = shape_of(program)
    for kind, kernel in (TilePlan, "attend"), (SpanPlan, "attend_spans"):
        plan = kind(shape, len(shape.variants) - 1, card)
        needed = plan.shared_bytes if kind is TilePlan else plan.shared_bytes[2]
        assert needed <= card.shared_bytes
        code = compiled(plan.source, architecture, spilled)
        used = [opcode.split(".")[0] for opcode in opcodes(code, kernel)]
        assert ("HMMA" if kind is SpanPlan or card.is_portable else "HGMMA") in used
        assert opcodes(code, kernel).count("WARPGROUP.DEPBAR.LE") <= 5  # else they run one by one
        assert not writes_to_running_operands(code, kernel)
    if program.model.recurrence:
        compiled(recurrence_source(shape), architecture)
    source = kernel_source(program, choose_formats(program, weight_format), card)
    used = opcodes(compiled(source, architecture, spilled), "engine")
    assert {"HMMA.16816.F32.BF16", "LDSM.16.M88.4", "LDSM.16.MT88.4"} <= set(used)
    assert not [opcode for opcode in used if opcode.startswith("BPT")]
    assert not [opcode for opcode in used if opcode.startswith(("RED", "ATOM")) and ".F" in opcode]
    return used


@pytest.mark.parametrize(
    ("name", "weight_format"),
    [
        ("Llama-3.1-8B", "packed"),
        ("Qwen3-30B-A3B", "bf16"),
        ("Qwen3.5-35B-A3B", "fp8"),
        *(slow(name, "auto") for name in HYBRID_SHAPES),
        *(slow("Llama-3.1-8B", format) for format in ("bf16", "fp8", "nf4", "int4", "nvfp4")),
        *(slow(name, "auto") for name in ("Qwen3-0.6B", "Llama-3.2-1B", *MOE_SHAPES, "wide-gemma")),
        *(slow(name, "bf16") for name in AT_THE_LIMITS),
    ],
)
@pytest.mark.parametrize("drafter", [LOOKUP, slow(None)], ids=["lookup", "none"])
def test_hoppers_kernel_uses_its_own_units_and_never_spills_or_calls(name, weight_format, drafter):
    used = step_and_attention(name, weight_format, "sm_90a", drafter=drafter)
    assert "UBLKCP.S.G" in used
    assert any(opcode.startswith("USETMAXREG") for opcode in used)
    assert not [opcode for opcode in used if opcode.startswith("CALL")]
    # One branch that a warp might leave divided costs every phase its uniform registers.
    # Each shuffle then gets this guard, and there are 80 or more.
    assert used.count("BRA.DIV") < 40


# With the above, each card, each format and each family.
@pytest.mark.parametrize(
    ("architecture", "name", "weight_format"),
    [
        ("sm_80", "phi3-partial", "fp8"),
        ("sm_86", "gemma4-e2b", "bf16"),
        ("sm_89", "olmoe", "nf4"),
        ("sm_100", "gemma3", "bf16"),
        ("sm_100", "qwen3", "packed"),
        ("sm_120", "mixtral", "bf16"),
        ("sm_120", "mistral-window", "bf16"),
        ("sm_80", "smollm3", "bf16"),
        ("sm_86", "qwen3-next", "bf16"),
        ("sm_89", "gpt-oss", "bf16"),
        ("sm_89", "qwen2-window", "bf16"),
        *(slow(card, "Llama-3.1-8B", "packed") for card in CARD_OF if card != "sm_90a"),
        slow("sm_86", "wide-gemma", "fp8"),
        slow("sm_80", "Qwen3-30B-A3B", "nvfp4"),
        slow("sm_120", "Llama-3.1-8B", "int4"),
    ],
)
def test_other_cards_need_none_of_them(architecture, name, weight_format):
    """Their computing warps have 168 registers, where Hopper's have 224."""
    used = step_and_attention(name, weight_format, architecture, spilled=256)
    assert not [opcode for opcode in used if opcode.startswith(("UBLKCP", "USETMAXREG"))]


def writes_to_running_operands(code, kernel):
    """Finds instructions that write to an operand of a `wgmma` that nothing has waited for.

    The assembler allows this without a word, once the compiler has merged two variables.
    """
    running, found = set(), []
    for instruction in instructions(code, kernel):
        opcode, *operands = re.split(r",? +", instruction)
        if opcode.startswith("HGMMA"):
            running |= {f"R{int(operands[1][1:]) + i}" for i in range(4)}
        elif opcode.startswith("WARPGROUP.DEPBAR") and operands[1] == "0x0":
            running.clear()
        elif operands and operands[0] in running:
            found.append(instruction)
    return found


WITH_FP16_SCALES = integers(4, 32, Scale.FLOAT16), integers(8, 16, Scale.FLOAT16)


@pytest.mark.parametrize(
    "format", [PACKED, *map(slow, (BF16, FP8, NF4, INT4, NVFP4, MXFP4, MXFP8, *WITH_FP16_SCALES))]
)
def test_prefills_products_run_four_at_a_time_without_spills(format):
    program = compile_program(describe(MODELS["Llama-3.1-8B"], {}))
    for source in gemm_sources(program, format, H100).values():
        used = opcodes(code := compiled(source, "sm_90a"), "gemm")
        sizes = dict(source.constants)["TOKENS"]
        assert {used.count(f"HGMMA.64x{tokens}x16.F32.BF16") for tokens in sizes} == {8}
        assert used.count("WARPGROUP.DEPBAR.LE") == 2 * len(sizes)
        assert any("MULTICAST" in opcode for opcode in used)
        assert not writes_to_running_operands(code, "gemm")


@pytest.mark.parametrize(
    ("architecture", "format"),
    [("sm_80", FP8), ("sm_86", BF16), ("sm_120", NF4), slow("sm_80", NVFP4), slow("sm_89", INT4)],
)
def test_prefill_compiles_for_other_cards(architecture, format):
    program = compile_program(describe(MODELS["gemma4-e2b"], {}))
    (source,) = gemm_sources(program, format, CARD_OF[architecture]).values()
    code = compiled(source, architecture)
    assert "HMMA.16816.F32.BF16" in opcodes(code, "gemm")
    compiled(rows.rows_source(shape_of(program)), architecture)
    compiled(steps_source(128256), architecture)
