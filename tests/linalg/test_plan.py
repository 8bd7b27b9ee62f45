import pytest
from hypothesis import given
from hypothesis import strategies as st

from rooftop.linalg import kernels, plan
from rooftop.runtime.compiler import cubin

from ..machine_code import needs_compiler, opcodes, stack_bytes, undefined_registers

counts = st.integers(0, 20).flatmap(lambda power: st.integers(1, 2 << power))
cards = st.sampled_from([3, 58, 108, 132])


@given(counts, counts, st.integers(1, 64), cards)
def test_a_panel_covers_its_rows_and_its_teams_are_resident(batch, rows, columns, card):
    columns = min(columns, plan.panel_width(rows, card))
    shape = plan.panel(batch, rows, columns, card)
    tile = dict(shape.source.constants)
    assert 8 * tile["GROUPS"] >= columns
    assert tile["STREAMED"] or shape.team_size * 16 * tile["WARPS"] * tile["RUNS"] >= rows
    assert shape.blocks <= card if tile["TEAMED"] else shape.blocks == batch
    assert shape.blocks % shape.team_size == 0


@given(counts, counts, counts, cards)
def test_an_update_covers_its_rows_in_bounded_memory(batch, rows, columns, card):
    shape = plan.update(batch, rows, columns, True, False, card)
    assert (shape.parts - 1) * shape.part_rows < rows <= shape.parts * shape.part_rows
    assert (shape.ranges - 1) * shape.range_rows < rows <= shape.ranges * shape.range_rows
    assert shape.workspace_bytes <= max(plan.WORKSPACE_BYTES, 4 * 64 * (columns + 128))


def test_every_block_fits_the_shared_memory_of_any_ampere_card():
    assert max(kernels.PROJECT_SHARED, kernels.SUBTRACT_SHARED) <= 99 * 1024


@needs_compiler
@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90a"])
def test_machine_code(architecture):
    panels = (20, 32, 32), (40, 256, 64), (640, 513, 64), (60, 1024, 64), (1, 10**6, 16)
    others = plan.direct(9999, 512, 8, 8).source, plan.COPY
    for source in (*(plan.panel(*shape, 132).source for shape in panels), *others):
        assert stack_bytes(code := cubin(source, architecture)) == 0, source
        assert not undefined_registers(code), source
    for aligned, tf32 in (True, False), (False, False), (True, True):
        code = cubin(plan.update(1, 512, 512, aligned, tf32, 132).source, architecture)
        assert stack_bytes(code) == 0
        assert not undefined_registers(code)
        for kernel, products in ("project", 32), ("subtract", 32):
            found = opcodes(code, kernel)
            assert found.count("HMMA.1688.F32.TF32") == products * (1 if tf32 else 3)
            assert any(op.startswith("LDGSTS") and op.endswith("128") == aligned for op in found)
