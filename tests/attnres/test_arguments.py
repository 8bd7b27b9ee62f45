"""Bad input raises an error that names the argument, before anything is written."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

from rooftop.attnres import attn_res, mix

from .judge import call, check_step, everywhere, inputs, on_devices, same_bits, stack_of, weights_of

NUMBERS = {"num_blocks": 2, "block_write_idx": 2, "eps": 1e-5, "output_norm_eps": 1e-5}
FAULTS = [
    ("prefix", lambda x: None),
    ("prefix", lambda x: x.prefix[0]),
    ("prefix", lambda x: x.prefix.double()),
    ("prefix", lambda x: x.prefix.new_zeros(3, 16385)),
    ("prefix", lambda x: x.prefix[:1].expand(3, 16)),
    ("prefix", lambda x: x.prefix.mT.contiguous().mT),
    ("prefix", lambda x: x.blocks[:, 0]),
    ("prefix", lambda x: x.prefix.clone().requires_grad_()),
    ("delta", lambda x: x.delta[:2]),
    ("delta", lambda x: x.delta.float()),
    ("delta", lambda x: x.delta.to("meta")),
    ("delta", lambda x: x.delta.to_sparse()),
    ("delta", lambda x: x.delta.tolist()),
    ("delta", lambda x: x.prefix),
    ("delta", lambda x: x.blocks[:, 2]),
    ("blocks", lambda x: x.blocks[0]),
    ("blocks", lambda x: x.blocks[..., :8]),
    ("blocks", lambda x: x.blocks[:, :1].expand(3, 4, 16)),
    ("blocks", lambda x: x.blocks[:1].expand(3, 4, 16)),
    ("blocks", lambda x: x.blocks.as_strided((3, 4, 16), (32, 16, 1))),
    ("norm_weight", lambda x: x.norm_weight.half()),
    ("norm_weight", lambda x: x.prefix[2]),
    ("qk_weight", lambda x: None),
    ("qk_weight", lambda x: x.qk_weight[None]),
    ("qk_weight", lambda x: x.qk_weight.float()),
    ("qk_weight", lambda x: x.qk_weight.repeat(2)[::2]),
    ("output_norm_weight", lambda x: x.blocks[1, 2]),
    ("out", lambda x: x.prefix),
    ("out", lambda x: x.delta),
    ("out", lambda x: x.blocks[:, 3]),
    ("out", lambda x: x.prefix.new_zeros(3, 8)),
    *(("num_blocks", lambda x, n=n: n) for n in (-1, 5, 2.0, True, [2])),
    *(("block_write_idx", lambda x, n=n: n) for n in (-2, 4, 2.0, None)),
    *(("eps", lambda x, n=n: n) for n in (-1e-5, float("nan"), 1e39, "1e-5")),
    ("output_norm_eps", lambda x: float("inf")),
]


@on_devices
@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_attn_res(device, name, fault):
    x, before = inputs(3, 16, 4, device=device), inputs(3, 16, 4, device=device)
    attn_res(**vars(inputs(3, 16, 4, device=device)) | NUMBERS)  # what is remembered hides no fault
    with pytest.raises((TypeError, ValueError), match=rf"^{name} |overlap {name}$"):
        attn_res(**vars(x) | NUMBERS | {name: fault(x)})
    assert all(map(same_bits, vars(x).values(), vars(before).values()))


def test_more_than_64_blocks():
    with pytest.raises(ValueError, match="num_blocks must be from 0 to 64"):
        call(inputs(1, 8, 65))


def test_tensors_that_are_only_read_may_overlap():
    x = inputs(3, 16, 4)
    x.prefix, x.delta, x.output_norm_weight = x.blocks[:, 0], None, x.norm_weight
    assert same_bits(call(x, 2, 2), mix(stack_of(x, 2), *weights_of(x)))


def test_an_overlap_of_one_element_is_found_at_either_end():
    x, memory = inputs(3, 16, 4), torch.zeros(3 * 48, dtype=torch.bfloat16)
    x.prefix = memory[48:96].view(3, 16)
    for start in 0, 96:
        check_step(x, out=memory[start : start + 48].view(3, 16))
    for start in 1, 95:
        with pytest.raises(ValueError, match="must not overlap"):
            call(x, out=memory[start : start + 48].view(3, 16))


def test_a_tangent_is_refused_and_not_dropped():
    x = inputs(3, 16, 4)
    with forward_ad.dual_level(), torch.no_grad():
        x.prefix = forward_ad.make_dual(x.prefix, x.delta)
        with pytest.raises(ValueError, match=r"^prefix has a tangent"):
            call(x)
        with pytest.raises(NotImplementedError, match="jvp"):
            mix([x.prefix], *weights_of(x))


def test_a_call_keeps_no_tensor_alive():
    x = inputs(7, 24, 4)
    call(x, 2, 2), mix([x.prefix], *weights_of(x))
    left = [weakref.ref(tensor) for tensor in vars(x).values()]
    del x
    assert all(each() is None for each in left)


@everywhere
@pytest.mark.parametrize("name", ["prefix", "blocks", "out"])
def test_autograd_notices_a_write(device, name):
    x = inputs(3, 1000, 4, device=device)
    tensors = vars(x) | {"out": torch.zeros_like(x.prefix)}
    product = x.prefix.new_ones(()).requires_grad_() * tensors[name]
    call(x, 3, 3, out=tensors["out"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sources", []),
        ("sources", None),
        ("sources", torch.zeros(4)),
        ("sources", torch.zeros(66, 1, 4)),
        ("sources", torch.zeros(2, 3, 0)),
        ("sources", torch.zeros(2, 3, 4, dtype=torch.int32)),
        ("sources", torch.zeros(4).expand(2, 2**31, 4)),
        ("sources", [torch.zeros(3, 4), torch.zeros(1, 4)]),
        ("sources", [torch.zeros(3, 4), torch.zeros(3, 4).half()]),
        ("sources", [1.0]),
        ("sources", [None]),
        ("sources", [torch.zeros(3, 4), None]),
        ("sources", torch.zeros(2, 3, 4).to_sparse()),
        ("query", torch.zeros(5)),
        ("query", torch.zeros(4).half()),
        ("norm_weight", None),
        ("output_norm_weight", torch.zeros(4, device="meta")),
        ("eps", -1),
        ("query", torch.zeros(2, 4)),
        ("scale", torch.nan),
        ("scale", torch.ones(())),
        ("return_weights", 1),
    ],
)
def test_mix(name, value):
    good = {"sources": torch.zeros(2, 3, 4), "query": torch.zeros(4), "norm_weight": torch.ones(4)}
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        mix(**good | {name: value})
