"""A loop over the experts in float64 is the truth. The same loop's own error is the allowance."""

import contextlib

import pytest
import torch
from torch.nn import functional

from rooftop.moe import ClampedSwiGLU, experts

FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def random_case(device, dtype, *, T=21, H=48, F=80, E=5, K=2, gated=True, biased=False):
    """The arguments of `experts`. All sizes differ, and the last expert of several is idle."""
    columns = 2 * F if gated else F
    case = {
        "x": torch.randn(T, H),
        "gate_up": torch.randn(E, columns, H, device=device) / H**0.5,
        "down": torch.randn(E, H, F, device=device) / F**0.5,
        "weights": torch.rand(T, K),
    }
    if biased:
        case |= {"gate_up_bias": torch.randn(E, columns), "down_bias": torch.randn(E, H)}
    ids = torch.randint(max(E - 1, 1), (T, K))
    return {name: t.to(device, dtype) for name, t in case.items()} | {"ids": ids.to(device)}


def loop(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, **options):
    y = torch.zeros_like(x)
    for e in range(len(down)):
        token, k = torch.where(ids == e)
        pre = functional.linear(x[token], gate_up[e], _row(gate_up_bias, e))
        rows = functional.linear(_activate(pre, **options), down[e], _row(down_bias, e))
        y = y.index_add(0, token, (rows * weights[token, k, None]).to(x.dtype))
    return y


def _row(bias, expert):
    return None if bias is None else bias[expert]


def _activate(pre, activation="silu", gated=True, interleaved=False):
    if not gated:
        return FUNCTIONS.get(activation, activation)(pre)
    gate, up = (pre[:, ::2], pre[:, 1::2]) if interleaved else pre.chunk(2, 1)
    if isinstance(activation, ClampedSwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return (up + 1) * gate * torch.sigmoid(activation.alpha * gate)
    return FUNCTIONS.get(activation, activation)(gate) * up


def results(layer, case, **options):
    """The output and every gradient, by name."""
    leaves = {n: t.detach().requires_grad_() for n, t in case.items() if t.is_floating_point()}
    y = layer(**case | leaves, **options)
    generator = torch.Generator(y.device).manual_seed(1)
    dy = torch.randint(-16, 17, y.shape, generator=generator, device=y.device).to(y.dtype) / 16
    gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def cast(case, dtype):
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in case.items()}


def assert_as_close(ours, stock, exact, name="the result"):
    """Every element is within twice PyTorch's worst error, and the mean error is about its own."""
    assert ours.shape == exact.shape, name
    if exact.numel() == 0:
        return
    # In float32 the order of a sum outweighs the last rounding. TF32 would be 4096 units off.
    unit = torch.finfo(stock.dtype).eps * (16 if stock.dtype == torch.float32 else 1)
    error, allowed = ((t.double() - exact).abs() for t in (ours, stock))
    assert error.max() <= 2 * allowed.max() + 2 * unit * exact.abs().max(), name
    if exact.count_nonzero() >= 500:
        assert error.mean() <= 1.25 * allowed.mean() + unit / 8 * exact.abs().mean(), name


def assert_right(case, layer=experts, dtype=None, **options):
    """Judges the output and every gradient, and returns them. `dtype` is the one autocast uses."""
    with poisoned():
        ours = results(layer, case, **options)
    rounded = cast(case, dtype or case["x"].dtype)
    stock = results(loop, rounded, **options)
    exact = results(loop, cast(rounded, torch.float64), **options)
    for name, result in ours.items():
        assert result.dtype == case.get(name, rounded["x"]).dtype, name
        assert_as_close(result, stock[name], exact[name], name)
    return ours


def assert_strays_are_loud(run, ids, count, raises):
    """`run` maps ids to y. The CPU raises for a stray; a kernel spoils its token and no other."""
    clean = run(ids)
    assert clean.isfinite().all()
    for token, stray in enumerate([count + 1, -2, 2**32]):
        spoiled = ids.clone()
        spoiled[token, -1] = stray
        if raises:
            with pytest.raises(ValueError, match=f"or -1 or {count} to skip .* one is {stray}$"):
                run(spoiled)
            continue
        y = run(spoiled)
        spoiled[token, -1] = -1
        expected = run(spoiled).detach()
        expected[token] = torch.nan
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def doubled(method):
    """Wraps a method of MegaBlocks' layers, some of which also return the counts."""

    def twice(*arguments):
        result = method(*arguments)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result

    return twice


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


@contextlib.contextmanager
def poisoned():
    """PyTorch's deterministic mode fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def spaced(tensor):
    """The same values, with no stride of 1 and no alignment."""
    storage = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
    return storage[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


LAYOUTS = {"contiguous": torch.clone, "transposed": transposed, "spaced": spaced}
