"""Activations with their derivatives, in float32. The compiler drops what goes unused."""

import triton
import triton.language as tl

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
TANH_SCALE = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
TANH_CUBIC = tl.constexpr(0.044715)


@triton.jit
def swish(x, alpha):
    opening = tl.sigmoid(alpha * x)
    return x * opening, opening + alpha * x * opening * (1 - opening)


@triton.jit
def activate(x, NAME: tl.constexpr):
    """Returns the activation's value and slope.

    Like PyTorch, and unlike a maximum, `where` lets a NaN through.
    """
    if NAME == "silu":
        value, slope = swish(x, 1.0)
    elif NAME == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        value, slope = x * below, below + x * NORMAL_PEAK * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":
        below = tl.sigmoid(x * TANH_SCALE * (1 + x * x * TANH_CUBIC))  # (1 + tanh(u / 2)) / 2
        value = x * below
        slope = below + value * (1 - below) * TANH_SCALE * (1 + 3 * x * x * TANH_CUBIC)
    elif NAME == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    else:
        tl.static_assert(NAME == "relu2")
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def activate_gated(gate, up, alpha, limit, NAME: tl.constexpr):
    """Returns the gated activation's value, and its slopes by the gate and by up."""
    if NAME == "clamped_swiglu":
        value, slope = swish(tl.where(gate > limit, limit, gate), alpha)
        factor = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        gate_slope = tl.where(gate > limit, 0.0, slope * factor)
        up_slope = tl.where(tl.abs(up) > limit, 0.0, value)
    else:
        value, slope = activate(gate, NAME)
        factor, gate_slope, up_slope = up, slope * up, value
    return value * factor, gate_slope, up_slope
