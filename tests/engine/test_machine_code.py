import pytest

from rooftop.bench.shapes import SHAPES
from rooftop.engine.cuda.arguments import kernel_source
from rooftop.engine.cuda.gemm import TILINGS, gemm_source
from rooftop.engine.cuda.matrix import Format
from rooftop.engine.cuda.prefill import prefill_source
from rooftop.engine.cuda.shape import shape_of
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program
from rooftop.runtime.compiler import cubin

from ..checkpoints import CASES
from ..emulator import EmulatedCard
from ..machine_code import needs_compiler, opcodes, stack_bytes, undefined_registers

pytestmark = needs_compiler

AT_THE_LIMITS = {
    "deepest-and-widest-heads": {"num_hidden_layers": 110, "head_dim": 256},
    "largest-group": {"num_attention_heads": 128, "head_dim": 16, "hidden_size": 8192},
}
MODELS = (
    SHAPES | {"qwen2": CASES["qwen2"]} | {k: CASES["qwen3"] | v for k, v in AT_THE_LIMITS.items()}
)


@pytest.mark.parametrize("name", MODELS)
def test_the_kernel_uses_the_intended_units_and_never_spills_or_calls(name):
    program = compile_program(describe(MODELS[name], {}))
    format = Format.BF16 if name == "Qwen3-0.6B" else Format.PACKED
    code = cubin(kernel_source(program, format, EmulatedCard.shared_bytes), "sm_90a")
    used = set(opcodes(code, "engine"))
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert {"HMMA.16816.F32.BF16", "UBLKCP.S.G", "LDSM.16.M88.4", "LDSM.16.MT88.4"} <= used
    assert any(opcode.startswith("USETMAXREG") for opcode in used)
    assert not [opcode for opcode in used if opcode.startswith(("CALL", "BPT"))]
    assert not [opcode for opcode in used if opcode.startswith(("RED", "ATOM")) and ".F" in opcode]

    between = cubin(prefill_source(shape_of(program.model), format), "sm_90a")
    assert stack_bytes(between) == 0
    assert not undefined_registers(between)
    assert "HMMA.16816.F32.BF16" in opcodes(between, "attend")


@pytest.mark.parametrize("format", Format, ids=repr)
@pytest.mark.parametrize("tiling", TILINGS, ids=repr)
def test_prefills_products_run_eight_at_a_time_without_spills(tiling, format):
    code = cubin(gemm_source(tiling, format, EmulatedCard.shared_bytes), "sm_90a")
    used = opcodes(code, "gemm")
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    products = used.count(f"HGMMA.64x{tiling.tokens}x16.F32.BF16")
    assert products == 8 * used.count("WARPGROUP.DEPBAR.LE") > 0
