"""The definition in float64, and inputs to try it on."""

from types import SimpleNamespace

import pytest
import torch

from rooftop.attnres import attn_res, mix

from ..emulator import GPU, KERNELS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
everywhere = pytest.mark.parametrize("where", ["reference", *KERNELS])
on_kernels = pytest.mark.parametrize("where", KERNELS)
on_devices = pytest.mark.parametrize("where", ["reference", GPU])


def inputs(tokens, hidden, slots, dtype=BF16, device="cpu", weight_dtype=None, seed=0):
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    # Rows of different sizes, so that a score without its norm is far off.
    blocks = normal(tokens, slots, hidden) * (0.5 * normal(tokens, slots, 1)).exp()
    return SimpleNamespace(
        prefix=normal(tokens, hidden).to(dtype),
        delta=normal(tokens, hidden).to(dtype),
        blocks=blocks.to(dtype),
        norm_weight=(1 + 0.1 * normal(hidden)).to(weight_dtype or dtype),
        qk_weight=(normal(hidden) / hidden**0.5).to(weight_dtype or dtype),
        output_norm_weight=(1 + 0.1 * normal(hidden)).to(weight_dtype or dtype),
    )


def call(x, num_blocks=None, block_write_idx=-1, eps=1e-5, output_norm_eps=1e-5, **more):
    num_blocks = x.blocks.shape[1] if num_blocks is None else num_blocks
    return attn_res(*vars(x).values(), num_blocks, block_write_idx, eps, output_norm_eps, **more)


def stack_of(x, num_blocks=None):
    return torch.cat([x.blocks[:, :num_blocks].transpose(0, 1), x.prefix[None]])


def weights_of(x):
    """In the order of `mix`."""
    return [w for w in (x.qk_weight, x.norm_weight, x.output_norm_weight) if w is not None]


def normalised(rows, eps):
    return rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()


def exact_softmax(stack, query, norm_weight, eps=1e-5, scale=1):
    scores = normalised(stack.double(), eps) @ (query.double() * norm_weight.double())
    return (scale * scores).softmax(0)


def exact_mix(stack, query, norm_weight, gain=None, eps=1e-5, output_norm_eps=1e-5, scale=1):
    mixed = (exact_softmax(stack, query, norm_weight, eps, scale)[..., None] * stack).sum(0)
    return mixed if gain is None else normalised(mixed, output_norm_eps) * gain.double()


def rms(x, dim=-1):
    return x.square().mean(dim, keepdim=True).sqrt()


def assert_within_a_step(found, exact, floor=None):
    limits = torch.finfo(found.dtype)
    step = limits.eps * exact.abs().clamp(min=limits.tiny).log2().floor().exp2()
    allowed = 1e-5 * exact.abs() if found.dtype == F32 else step
    allowed = allowed + (1e-5 * rms(exact) if floor is None else floor)
    assert found.shape == exact.shape
    excess = (found.double() - exact).abs() - allowed
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} are off, by up to {excess.max()} more"


def same_bits(a, b):
    kind = torch.int32 if a.dtype == F32 else torch.int16
    return a.dtype == b.dtype and torch.equal(a.view(kind), b.view(kind))


def check_step(x, num_blocks=None, block_write_idx=-1, eps=1e-5, output_norm_eps=1e-5, **more):
    """Calls `attn_res`, and judges everything that it wrote or should have left."""
    prefix = x.prefix.clone() if x.delta is None else x.prefix + x.delta
    blocks = x.blocks.clone()
    stack = stack_of(SimpleNamespace(blocks=blocks, prefix=prefix), num_blocks)
    if block_write_idx >= 0:
        blocks[:, block_write_idx] = prefix
    out = call(x, num_blocks, block_write_idx, eps, output_norm_eps, **more)
    assert same_bits(x.prefix, prefix)
    assert same_bits(x.blocks, blocks)
    assert out.dtype == prefix.dtype
    exact = exact_mix(stack, *weights_of(x), eps=eps, output_norm_eps=output_norm_eps)
    assert_within_a_step(out, exact)
    return out


def gradients(function, tensors, d_out, **eps):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(function(*leaves, **eps), leaves, d_out)


def floor_of_sources(exact, tensors, d_out, eps=1e-5, output_norm_eps=1e-5, scale=1):
    """What float32 may add to the error of the sources' gradient, which is `exact`."""
    # A source's gradient is a sum of terms as large as those of the token's other sources.
    floor = 2e-5 * rms(exact, (0, -1))
    if len(tensors) < 4:
        return floor
    # The gradient of a score holds dot(d_mixed, mixed), which cancels under the output norm.
    # One step of its terms is left, times d score / d source: query / sqrt(eps) for a zero source.
    stack, query, norm_weight, _ = (x.double() for x in tensors)
    terms = d_out * exact_mix(*tensors, eps, output_norm_eps, scale)
    slopes = scale * query * norm_weight / (rms(stack) ** 2 + eps).sqrt()
    shares = (stack * slopes).sum(-1, keepdim=True).softmax(0)
    return floor + torch.finfo(F32).eps * terms.abs().sum(-1, keepdim=True) * shares * slopes.abs()


def check_gradients(stack, weights, d_out, **eps):
    tensors = stack, *weights
    found = gradients(mix, tensors, d_out, **eps)
    exact = gradients(exact_mix, [x.double() for x in tensors], d_out.double(), **eps)
    assert [x.dtype for x in found] == [x.dtype for x in tensors]
    assert_within_a_step(found[0], exact[0], floor_of_sources(exact[0], tensors, d_out, **eps))
    for ours, theirs in zip(found[1:], exact[1:], strict=True):
        assert_within_a_step(ours, theirs, 5e-5 * rms(theirs))
    return found


def padded(tensor, by):
    """The same values as a slice of wider rows, and those rows, whose padding is NaN."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + by), torch.nan)
    return wide[..., by:].copy_(tensor), wide


def shifted(tensor):
    """The same values and strides, one element past an aligned address."""
    return padded(tensor.flatten(), 1)[0].view(tensor.shape)
