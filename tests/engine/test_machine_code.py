import pytest

from rooftop.bench.shapes import SHAPES
from rooftop.engine.cuda.arguments import kernel_source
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
    model = describe(MODELS[name], {})
    phases = len(compile_program(model).phases)
    code = cubin(kernel_source(shape_of(model), phases, EmulatedCard.shared_bytes), "sm_90a")
    used = set(opcodes(code, "engine"))
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert {"HMMA.16816.F32.BF16", "UBLKCP.S.G", "LDSM.16.M88.4", "LDSM.16.MT88.4"} <= used
    assert any(opcode.startswith("USETMAXREG") for opcode in used)
    assert not [opcode for opcode in used if opcode.startswith(("CALL", "BPT"))]
    assert not [opcode for opcode in used if opcode.startswith(("RED", "ATOM")) and ".F" in opcode]
