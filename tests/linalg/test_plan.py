import pytest
from hypothesis import given
from hypothesis import strategies as st

from rooftop.linalg import kernels, plan
from rooftop.runtime.compiler import cubin

from ..cards import on_every_card
from ..machine_code import (
    needs_compiler,
    opcodes,
    stack_bytes,
    static_shared_bytes,
    undefined_registers,
)
from ..marks import slow

counts = st.integers(0, 20).flatmap(lambda power: st.integers(1, 2 << power))
cards, itemsizes = st.sampled_from([3, 58, 108, 132]), st.sampled_from([4, 8])


@given(counts, counts, st.integers(1, 64), itemsizes, cards, st.booleans())
def test_a_panel_covers_its_rows_and_its_teams_are_resident(
    batch, rows, columns, itemsize, card, has_clusters
):
    columns = min(columns, plan.panel_width(rows, itemsize, card))
    shape = plan.panel(batch, rows, columns, itemsize, card, has_clusters)
    tile = dict(shape.source.constants)
    assert 8 * tile["GROUPS"] >= columns
    assert tile["STREAMED"] or shape.team_size * 16 * tile["WARPS"] * tile["RUNS"] >= rows
    assert shape.blocks <= card if tile["MAILED"] else shape.blocks == batch * tile["CLUSTER"]
    assert tile["CLUSTER"] <= (8 if has_clusters else 1)
    assert shape.blocks % shape.team_size == 0


@given(counts, counts, counts, itemsizes, cards)
def test_an_update_covers_its_rows_in_bounded_memory(batch, rows, columns, itemsize, card):
    shape = plan.update(batch, rows, columns, itemsize, True, False, 3 * card)
    assert (shape.parts - 1) * shape.part_rows < rows <= shape.parts * shape.part_rows
    assert (shape.ranges - 1) * shape.range_rows < rows <= shape.ranges * shape.range_rows
    assert shape.workspace_entries <= max(plan.WORKSPACE_BYTES / itemsize, 64 * (columns + 128))


def test_every_block_fits_the_shared_memory_of_any_ampere_card():
    assert max(plan.PROJECT_SHARED, plan.SUBTRACT_SHARED) <= 99 * 1024
    assert [plan.update_slots(10, 1024 * size) for size in (99, 163, 227)] == [10, 20, 30]


def compiled(source, shared, card):
    code = cubin(source, card.architecture)
    assert stack_bytes(code) == 0, source
    assert not undefined_registers(code), source
    assert shared + static_shared_bytes(code) <= card.shared_bytes, source
    return code


@needs_compiler
@on_every_card("linalg")
@pytest.mark.parametrize(
    "shape",
    [
        *((20, 32, 32, 4), (40, 256, 64, 4), (8, 2048, 64, 8)),
        *map(slow, [(640, 513, 64, 4), (60, 1024, 64, 4), (1, 10**6, 16, 4)]),
        *map(slow, [(20, 32, 32, 8), (40, 256, 64, 8), (60, 1024, 64, 8), (1, 10**6, 16, 8)]),
    ],
    ids=str,
)
def test_a_panel_stays_in_registers(shape, card):
    panel = plan.panel(*shape, card.multiprocessors, not card.is_portable)
    compiled(panel.source, panel.shared, card)


@needs_compiler
@on_every_card("linalg")
@pytest.mark.parametrize("itemsize", [4, slow(8)])
def test_machine_code_of_the_small_kernels(itemsize, card):
    compiled(plan.direct(9999, 512, 8, 8, itemsize).source, 0, card)
    compiled(plan.copy(itemsize), kernels.TRANSPOSE_ENTRIES * itemsize, card)
    rest = 1, itemsize, card.shared_bytes
    solvers = plan.substitute(96, *rest), plan.invert(512, 1, itemsize, True)
    for block in *solvers, *(plan.settle(n, n, *rest) for n in (64, 512)):
        compiled(block.source, block.shared, card)


@needs_compiler
@on_every_card("linalg")
@pytest.mark.parametrize(("aligned", "tf32"), [(True, False), slow(False, False), slow(True, True)])
def test_machine_code_of_the_update(aligned, tf32, card):
    code = compiled(
        plan.update(1, 512, 512, 4, aligned, tf32, 132).source, plan.PROJECT_SHARED, card
    )
    # Blackwell's compiler gives subtract's early exit, after 8 products, a copy of its own.
    for kernel, products in ("project", 32), ("subtract", 32 + 8 * (card.capability >= (10, 0))):
        found = opcodes(code, kernel)
        assert found.count("HMMA.1688.F32.TF32") == products * (1 if tf32 else 3)
        assert any(op.startswith("LDGSTS") and op.endswith("128") == aligned for op in found)


@needs_compiler
@on_every_card("linalg")
def test_float64_is_updated_on_tensor_cores(card):
    code = compiled(plan.update(1, 512, 512, 8, True, False, 132).source, plan.PROJECT_SHARED, card)
    for kernel in "project", "subtract":
        found = {op.split(".")[0] for op in opcodes(code, kernel)}
        assert {"DMMA", "LDGSTS"} <= found
        assert not {"DFMA", "HMMA"} & found
