"""`attn_res` against float64. Each shape is a compilation, so the emulated tests share a few."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rooftop.attnres import mix

from ..marks import slow
from .judge import (
    BF16,
    F16,
    F32,
    call,
    check_step,
    everywhere,
    inputs,
    on_devices,
    on_kernels,
    padded,
    same_bits,
    shifted,
    stack_of,
    weights_of,
)

HIDDEN = 1000  # two warps, of which the second is not full


@on_devices
@pytest.mark.parametrize("num_blocks", range(9))
def test_kimi_k3(device, num_blocks):
    for delta, norm, write in (True, True, False), (False, True, True), (True, False, True):
        x = inputs(17 if device == "cpu" else 320, 7168, 9, device=device)
        x.blocks[:, num_blocks:] = torch.nan
        x.delta = x.delta if delta else None
        x.output_norm_weight = x.output_norm_weight if norm else None
        assert check_step(x, num_blocks, num_blocks if write else -1).is_contiguous()


@everywhere
@pytest.mark.parametrize(
    ("hidden", "num_blocks", "dtype", "weight_dtype"),
    [
        (1, 0, F32, F32),
        (77, 32, F16, F16),
        (512, 2, BF16, F32),
        slow(16384, 64, F32, F32),
    ],
    ids=str,
)
def test_sizes_and_dtypes(device, hidden, num_blocks, dtype, weight_dtype):
    x = inputs(5, hidden, num_blocks + 2, dtype, device, weight_dtype)
    x.blocks[:, num_blocks:] = torch.nan
    check_step(x, num_blocks, num_blocks + 1, eps=0.25, output_norm_eps=0.5)


@everywhere
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_call(device, data):
    hidden, num_blocks = data.draw(st.integers(1, 127)) * 2 + 1, data.draw(st.integers(12, 64))
    x = inputs(data.draw(st.integers(1, 9)), hidden, num_blocks + 1, F16, device, seed=hidden)
    for name in data.draw(st.sets(st.sampled_from(["delta", "output_norm_weight"]))):
        setattr(x, name, None)
    check_step(x, num_blocks, data.draw(st.integers(-1, num_blocks)))


@everywhere
@pytest.mark.parametrize("padding", [7, 8])
@pytest.mark.parametrize("name", [*vars(inputs(1, 1, 1)), "out"])
def test_a_slice_of_wider_rows_gives_the_same_bits(device, name, padding):
    x = inputs(5, HIDDEN, 4, device=device)
    expected = call(inputs(5, HIDDEN, 4, device=device), 3, 3)
    view, wide = padded(x.prefix if name == "out" else getattr(x, name), padding)
    if name == "out":
        assert check_step(x, 3, 3, out=view) is view
    else:
        setattr(x, name, view)
        view = check_step(x, 3, 3)
    assert same_bits(view, expected)
    assert wide[..., :padding].isnan().all()


@everywhere
def test_a_known_layout_at_an_odd_address(device):
    expected = check_step(inputs(5, HIDDEN, 4, device=device), 3, 3)
    for name in vars(inputs(1, 1, 1)):
        x = inputs(5, HIDDEN, 4, device=device)
        setattr(x, name, shifted(getattr(x, name)))
        assert same_bits(check_step(x, 3, 3), expected)
    out = shifted(torch.zeros_like(expected))
    assert same_bits(check_step(inputs(5, HIDDEN, 4, device=device), 3, 3, out=out), expected)


@everywhere
def test_calls_that_differ_in_one_number(device):
    for numbers in (3, 3, 1, 1), (3, 4, 1, 1), (3, 4, 2, 1), (3, 4, 2, 2):
        check_step(inputs(2, HIDDEN, 5, device=device), *numbers)


@everywhere
@pytest.mark.parametrize(
    ("tokens", "hidden", "num_blocks", "dtype"),
    [(5, HIDDEN, 3, BF16), (1, 7168, 8, BF16), (5, 77, 32, F16), slow(1, 2500, 40, BF16)],
    ids=["one group", "a cluster", "several groups", "several groups in a cluster"],
)
def test_a_slot_that_is_written_is_mixed_with_its_old_contents(
    device, tokens, hidden, num_blocks, dtype
):
    for slot in 0, 1, num_blocks - 1:
        x = inputs(tokens, hidden, num_blocks, dtype, device)
        x.delta = None if slot == 1 else x.delta
        check_step(x, num_blocks, slot)


@everywhere
def test_a_block_major_bank_and_interleaved_rows(device):
    x = inputs(5, HIDDEN, 4, device=device)
    x.blocks = x.blocks.transpose(0, 1).contiguous().transpose(0, 1)
    x.prefix, x.delta, out = torch.cat([x.prefix, x.delta, x.delta], 1).chunk(3, 1)
    check_step(x, 3, 3, out=out)


@everywhere
def test_zero_sources(device):
    x = inputs(2, HIDDEN, 3, device=device)
    for rows in x.prefix, x.delta, x.blocks:
        rows[0] = 0
    x.blocks[1, 1] = 0
    assert not check_step(x)[0].any()


@everywhere
@pytest.mark.parametrize("signs", [(1, -1, 0.9, -1), (-1, -1.1, -0.9, -1), (1, 1, -1, 1)], ids=str)
def test_scores_near_1000(device, signs):
    x = inputs(2, HIDDEN, 3, device=device)
    x.delta, x.norm_weight[:], x.qk_weight[:] = None, 1, 0
    x.qk_weight[0] = 1000 / HIDDEN**0.5 * 2**0.5
    for row, sign in zip([*x.blocks.unbind(1), x.prefix], signs, strict=True):
        row.copy_(x.prefix)
        row[:, 0] = sign * HIDDEN**0.5
    check_step(x)


@everywhere
def test_a_nan_stays_in_its_token_and_is_copied_bit_for_bit(device):
    x = inputs(3, HIDDEN, 4, device=device)
    x.delta = None
    x.prefix.view(torch.int16)[1, 5] = 0x7FC1
    assert call(x, 3, 3).isnan().sum(1).tolist() == [0, HIDDEN, 0]
    assert same_bits(x.blocks[:, 3], x.prefix)


@everywhere
def test_no_tokens(device):
    assert call(inputs(0, HIDDEN, 4, device=device), 3, 3).shape == (0, HIDDEN)


@everywhere
@pytest.mark.parametrize("name", ["norm_weight", "qk_weight", "output_norm_weight"])
def test_a_weight_changed_between_calls(device, name):
    x = inputs(2, HIDDEN, 3, device=device)
    check_step(x)
    getattr(x, name).data.neg_()
    check_step(x)


@on_kernels
@pytest.mark.parametrize(("hidden", "num_blocks"), [(7168, 8), slow(2500, 40)])
def test_a_tokens_bits_depend_on_nothing_else(device, hidden, num_blocks):
    """Few tokens are split over clusters, of several sizes."""
    tokens, counts = (5, [1]) if device == "cpu" else (300, [1, 18, 19, 64, 67])
    x = inputs(tokens, hidden, num_blocks + 1, device=device)
    together = check_step(x, num_blocks, num_blocks)
    assert same_bits(mix(list(stack_of(x, num_blocks)), *weights_of(x)), together)
    for count in counts:
        y = inputs(tokens, hidden, num_blocks + 1, device=device)
        y.prefix, y.delta, y.blocks = y.prefix[-count:], y.delta[-count:], y.blocks[-count:]
        assert same_bits(check_step(y, num_blocks, num_blocks), together[-count:])


@on_kernels
@pytest.mark.parametrize("strides", [(2**31 + 8, HIDDEN), (HIDDEN, 2**31 // 3 // 8 * 8 + 8)])
def test_offsets_beyond_2_to_the_31_elements(device, strides):
    x = inputs(2, HIDDEN, 4, device=device)
    x.blocks = x.blocks.new_empty_strided(x.blocks.shape, (*strides, 1)).copy_(x.blocks)
    check_step(x, 3, 3)
