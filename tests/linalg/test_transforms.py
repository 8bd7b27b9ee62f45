"""Derivatives, vmap and torch.compile. On a CPU the operators run the reference, in float64 too."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from rooftop import linalg
from rooftop.linalg import ops

from ..emulator import GPU
from ..marks import slow
from .judge import QUICK, assert_near, normal


def least_squares(a, b, lstsq=linalg.lstsq):
    return tuple(lstsq(a, b, driver="gels")[:2])


def torch_least_squares(a, b):
    x = a.pinverse() @ b
    return x, (a @ x - b).square().sum(-2)


# Ours, PyTorch's and the shapes of their arguments, for sizes (a, b, c) with a > b.
CALLS = {
    "tall qr": (linalg.qr, torch.linalg.qr, lambda a, b, c: [(2, a, b)]),
    "wide qr": (linalg.qr, torch.linalg.qr, lambda a, b, c: [(2, b, a)]),
    "householder_product": (
        lambda a, tau: [linalg.householder_product(a / 9, tau / 9)],
        lambda a, tau: [torch.linalg.householder_product(a / 9, tau / 9)],
        lambda a, b, c: [(2, a, b), (2, b - 1)],
    ),
    "ormqr": (
        lambda a, tau, c: [linalg.ormqr(a / 9, tau / 9, c, True, True)],
        lambda a, tau, c: [torch.ormqr(a / 9, tau / 9, c, True, True)],
        lambda a, b, c: [(2, a, b), (2, b), (2, a, c)],
    ),
    "ormqr on the right": (
        lambda a, tau, c: [linalg.ormqr(a / 9, tau / 9, c, False, True)],
        lambda a, tau, c: [torch.ormqr(a / 9, tau / 9, c, False, True)],
        lambda a, b, c: [(2, b, a), (2, b), (2, c, b)],
    ),
    "lstsq": (least_squares, torch_least_squares, lambda a, b, c: [(1, a, b), (2, a, c)]),
    "wide lstsq": (
        lambda a, b: [linalg.lstsq(a, b).solution],
        lambda a, b: [a.pinverse() @ b],
        lambda a, b, c: [(1, b, a), (2, b, c)],
    ),
}


def inputs_of(name, sizes, device, dtype=torch.float32):
    """Well conditioned, so that gradients are too."""
    shapes = CALLS[name][2](*sizes)
    tensors = [normal(*shape, device=device, seed=i) for i, shape in enumerate(shapes)]
    tensors[0].diagonal(dim1=1, dim2=2).add_(4 * sizes[1] ** 0.5)
    return [x.to(dtype).requires_grad_() for x in tensors]


def results_and_gradients(function, inputs):
    results = function(*inputs)
    loss = sum((x * normal(*x.shape, device=x.device, seed=7)).sum() for x in results)
    return [x.detach() for x in (*results, *torch.autograd.grad(loss, inputs))]


@pytest.mark.parametrize("where", ["reference"])
@pytest.mark.parametrize("name", CALLS)
def test_derivatives_against_differences(name, device):
    inputs = inputs_of(name, (5, 3, 2), device, torch.float64)

    def function(*inputs):
        return tuple(CALLS[name][0](*inputs))

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize("name", CALLS)
def test_gradients_against_pytorch_in_float64_even_under_autocast(name, device):
    ours, theirs, _ = CALLS[name]
    exact = results_and_gradients(theirs, inputs_of(name, (100, 70, 5), "cpu", torch.float64))
    with torch.autocast(device):
        found = results_and_gradients(ours, inputs_of(name, (100, 70, 5), device))
    for x, y in zip(found, exact, strict=True):
        assert_near(x, y, 1e-4)


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: linalg.geqrf(a).a, "no derivative"),
        (lambda a: linalg.qr(a, "r").R, "use mode='reduced'"),
        (lambda a: linalg.qr(a, "complete").R, "mode='complete'"),
    ],
)
def test_what_pytorch_cannot_differentiate_raises(call, message, device):
    result = call(normal(5, 3, device=device).requires_grad_())
    with pytest.raises(RuntimeError, match=message):
        result.sum().backward()


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize("name", CALLS)
def test_vmap_of_results_and_of_gradients(name, device):
    first, *rest = (x.detach() for x in inputs_of(name, (9, 5, 2), device))
    stacked = torch.stack([first, 2 * first + 1], -1)

    def loss(a):
        return sum(x.sin().sum() for x in CALLS[name][0](a, *rest))

    for function in loss, torch.func.grad(loss), torch.func.jacfwd(loss):
        expected = torch.stack([function(a) for a in stacked.unbind(-1)])
        assert_near(torch.vmap(function, -1)(stacked), expected, 1e-4)


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize(
    "name", [name if name in ("tall qr", "lstsq", "wide lstsq") else slow(name) for name in CALLS]
)
def test_compiled_whole(name, where, device):
    torch.compiler.reset()
    function = CALLS[name][0]
    backend = "inductor" if where == "gpu" and name == "tall qr" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for sizes in (9, 5, 2), (12, 7, 3):  # the second makes the sizes symbolic
        inputs = inputs_of(name, sizes, device)
        expected = results_and_gradients(function, inputs)
        for x, y in zip(results_and_gradients(compiled, inputs), expected, strict=True):
            assert_near(x, y)


@pytest.mark.parametrize("where", QUICK)
def test_compiled_results_have_their_names(device):
    def function(a):
        return linalg.geqrf(a).tau, linalg.qr(a, "r").R, linalg.qr(a.half(), "complete").Q

    a = normal(2, 9, 5, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a), function(a), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=GPU.marks)])
def test_opcheck(place):
    a, c = normal(2, 9, 5, device=place), normal(2, 9, 3, device=place)
    stored, tau = ops.geqrf(a, False)
    calls = {
        torch.ops.rooftop.geqrf.default: [a],
        ops.orgqr: [stored, tau, 9],
        ops.ormqr: [stored, tau, c, True],
    }
    for op, arguments in (calls | {torch.ops.rooftop.qr.default: [a, 5, 5]}).items():
        assert set(torch.library.opcheck(op, (*arguments, False)).values()) == {"SUCCESS"}
    for arguments in (a, c, None), (a.mT, c[:, :5], 0.5):
        assert set(torch.library.opcheck(ops.gelsy, arguments).values()) == {"SUCCESS"}


def test_only_a_call_that_nothing_watches_skips_the_dispatcher(monkeypatch):
    class Subclass(torch.Tensor):
        pass

    a, skips = torch.eye(2), ops._short_cut(lambda _: False, lambda _: True)
    keys = torch._C._dispatch_keys(a) | torch._C._dispatch_tls_local_include_set()
    monkeypatch.setattr(ops, "PLAIN_KEYS", keys.raw_repr())
    assert skips(a)
    assert skips(torch.nn.Parameter(a))
    assert not skips(a.as_subclass(Subclass))
    assert not skips(torch.complex(a, a).conj().imag)  # negated lazily
    for mode in BaseTorchFunctionMode(), FlopCounterMode(display=False):
        with mode:
            assert not skips(a)
    assert not torch.vmap(lambda row: torch.tensor(skips(row)))(a).any()
