"""Each probe's machine code holds the instructions that it claims to measure."""

import pytest

from rooftop.probes import atomics, cores, harness, latency, memory, shared, sync, tensor
from rooftop.probes.card import SOURCE as CARD_SOURCE
from rooftop.runtime.compiler import cubin

from ..cards import CARDS, on_every_card
from ..machine_code import (
    kernel_names,
    needs_compiler,
    opcodes,
    stack_bytes,
    static_shared_bytes,
    undefined_registers,
)
from ..marks import slow

pytestmark = needs_compiler


def count(source, kernel, opcode, architecture="sm_90a"):
    code = cubin(source, architecture)
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    return sum((found + ".").startswith(opcode + ".") for found in opcodes(code, kernel))


@pytest.mark.parametrize(("width", "suffix"), [slow(4, ""), slow(8, ".64"), (16, ".128")])
@pytest.mark.parametrize(
    ("kind", "loads", "stores"), [("read", 4, 0), ("write", 0, 1), ("copy", 1, 1), ("triad", 2, 1)]
)
def test_streams(kind, loads, stores, width, suffix):
    found = opcodes(cubin(memory.stream_source(kind, width), "sm_90a"), "stream")
    assert found.count(f"LDG.E{suffix}") == loads
    assert found.count(f"STG.E{suffix}") == stores + (kind == "read" and width == 4)  # the sink
    assert ("FFMA" in found) == (kind == "triad")


def fma(double, chains):
    return cores.SOURCE.where(DOUBLE=double, CHAINS=chains, UNROLL=cores.UNROLL)


def shared_reads(width):
    return shared.SOURCE.where(WIDTH=width, UNROLL=shared.UNROLL)


PER_ROUND = 8 * tensor.MMA_PASSES
CLAIMS = [
    (harness.SOURCE, "flush", "LDG.E.128", 4),
    (harness.SOURCE, "hold", "LDG.E.STRONG.SYS", 1),
    (memory.FOOTPRINT, "passes", "LDG.E.128", memory.UNROLL),
    (memory.FOOTPRINT, "gather", "LDG.E.128", memory.UNROLL),
    (memory.FOOTPRINT, "gather_listed", "LDG.E.128", memory.UNROLL),
    (memory.FOOTPRINT, "writes", "STG.E.128", memory.UNROLL),
    (memory.FOOTPRINT, "triads", "LDG.E.128.STRONG.GPU", 2 * memory.UNROLL),  # not from the L1
    (memory.FOOTPRINT, "triads", "STG.E.128", memory.UNROLL),
    (memory.BULK, "bulk_read", "UBLKCP", 1),
    (latency.SOURCE, "chase_global", "LDG.E.64", 2 * latency.UNROLL),
    (latency.SOURCE, "chase_shared", "LDS", 2 * latency.UNROLL + 1),
    (shared_reads(4), "read_shared", "LDS", shared.UNROLL),
    (shared_reads(16), "read_shared", "LDS.128", shared.UNROLL),
    (fma(False, 1), "multiply_add", "FFMA", cores.UNROLL),
    (fma(False, 8), "multiply_add", "FFMA", cores.UNROLL),
    (fma(True, 4), "multiply_add", "DFMA", cores.UNROLL),
    (tensor.mma_source("fp16", 8), "from_registers", "HMMA.16816.F32", PER_ROUND),
    (tensor.mma_source("fp16 with fp16 sums", 8), "from_registers", "HMMA.16816.F16", PER_ROUND),
    (tensor.mma_source("bf16", 8), "from_registers", "HMMA.16816.F32.BF16", PER_ROUND),
    (tensor.mma_source("tf32", 8), "from_registers", "HMMA.1688.F32.TF32", PER_ROUND),
    (tensor.mma_source("int8", 8), "from_registers", "IMMA.16832.S8.S8", PER_ROUND),
    (tensor.mma_source("fp8", 8), "from_registers", "HMMA.16816", 2 * PER_ROUND),  # emulated
    (tensor.mma_source("fp64", 8), "from_registers", "DMMA.16x8x8", PER_ROUND),
    (tensor.mma_source("bf16", 8), "from_memory", "HMMA.16816.F32.BF16", 8),
    (tensor.mma_source("bf16", 8), "from_memory", "LDG.E.128", 8),
    (tensor.mma_source("bf16", 8), "one_tile", "HMMA.16816.F32.BF16", 2),
    (tensor.wgmma_source("fp16"), "warpgroups", "HGMMA.64x256x16.F32", tensor.WGMMA_UNROLL),
    (tensor.wgmma_source("bf16"), "warpgroups", "HGMMA.64x256x16.F32.BF16", tensor.WGMMA_UNROLL),
    (tensor.wgmma_source("tf32"), "warpgroups", "HGMMA.64x256x8.F32.TF32", tensor.WGMMA_UNROLL),
    (tensor.wgmma_source("int8"), "warpgroups", "IGMMA.64x256x32.S8.S8", tensor.WGMMA_UNROLL),
    (tensor.wgmma_source("fp8"), "warpgroups", "QGMMA.64x256x32.F32.E4M3", tensor.WGMMA_UNROLL),
    (tensor.wgmma_source("bf16"), "warpgroups", "WARPGROUP.DEPBAR", 1),  # not serialised
    (atomics.SOURCE, "add_global", "REDG.E.ADD", atomics.UNROLL),
    (atomics.SOURCE, "add_global", "VOTEU", 0),  # not merged within the warp
    (atomics.SOURCE, "add_shared", "ATOMS.ADD", atomics.UNROLL),
    (atomics.FLOAT_SOURCE, "add_global", "REDG.E.ADD.F32", atomics.UNROLL),
    (atomics.FLOAT_SOURCE, "add_shared", "ATOMS.CAST.SPIN", atomics.UNROLL),
    (sync.SOURCE, "barriers", "MEMBAR.ALL.GPU", 2),
    (sync.SOURCE, "barriers", "LDG.E.128", sync.UNROLL),
    (CARD_SOURCE, "stamped", "STG.E.64", 2),
]


@pytest.mark.parametrize(
    ("source", "kernel", "opcode", "expected"), CLAIMS, ids=[f"{c[1]}-{c[2]}" for c in CLAIMS]
)
def test_claim(source, kernel, opcode, expected):
    assert count(source, kernel, opcode) == expected


@on_every_card("probes")
def test_each_card_compiles_what_it_has(card):
    lacking, fp8 = set(), tensor.mma_source("fp8", 8)
    if card.is_portable:
        lacking |= {tensor.wgmma_source(kind) for kind in tensor.WGMMA_KINDS}
    if card.capability < (9, 0):
        lacking.add(memory.BULK)
    if card.capability < (8, 9):
        lacking.add(fp8)
    for source, kernel in {claim[:2] for claim in CLAIMS if claim[0] not in lacking}:
        code = cubin(source, card.architecture)
        assert kernel in kernel_names(code)
        is_tight = source == fp8 and card.architecture == "sm_100"  # emulated, in 128 registers
        assert stack_bytes(code) <= 8 * is_tight, kernel
        assert static_shared_bytes(code) <= card.shared_bytes


def test_the_compiler_rejects_wgmma_on_the_portable_path():
    with pytest.raises(RuntimeError, match=r"wgmma.* not supported"):
        cubin(tensor.wgmma_source("bf16"), CARDS["portable H100"].architecture)
