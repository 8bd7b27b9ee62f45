"""The four grouped GEMMs. Every matrix product of this package goes through one of them.

Rows are sorted by group: `offsets` is int32 [G + 1], ascends from 0 to at most the number of rows,
and gives group g the rows from `offsets[g]` up to `offsets[g + 1]`. Later rows are neither read nor
written. Where `sources` (int32) is given, sorted row i is read from the operand's row `sources[i]`.

Index vectors and `scales` are contiguous; other tensors may have any strides unless it says so.
Operands share one dtype, and sums are in float32. Callers have checked all of this.

On Hopper, large groups of aligned 16-bit rows go to a CUDA kernel. All else goes to Triton.
"""

from torch import Tensor

from . import hopper
from .activations import Activation
from .dispatch import implementation


def multiply(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    """Sets `out[i] = a[sources[i]] @ b[g] + bias[g]`, for each row i of each group g.

    a: [R, P]. b: [G, P, N]. bias: [G, N]. out: [M, N].
    """
    route = hopper if hopper.takes(len(out), [a, out], [b]) else implementation(a)
    route.multiply(a, b, offsets, sources, bias, out)


def multiply_transposed(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, out: Tensor
) -> None:
    """Sets `out[g] = a[rows].T @ b[sources[rows]]` over the rows of g, or zero if it has none.

    a: [M, P]. b: [R, N]. out: [G, P, N].
    """
    route = hopper if hopper.takes(len(a), [a, b], [out]) else implementation(a)
    route.multiply_transposed(a, b, offsets, sources, out)


def multiply_and_activate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offsets: Tensor,
    sources: Tensor,
    bias: Tensor | None,
    activation: Activation,
    pre: Tensor | None,
    hidden: Tensor,
) -> None:
    """Sets `pre[i] = x[sources[i]] @ (gate[g], up[g]) + bias[g]`; `hidden[i]` is its activation.

    x: [T, H]. gate, up: [G, H, F]. bias: [G, parts, F], with two parts, or one without `up`.
    pre: [M, parts, F], contiguous. hidden: [M, F], contiguous, from the unrounded sums.
    """
    parts = [gate] if up is None else [gate, up]
    route = hopper if hopper.takes(len(hidden), [x, hidden], parts) else implementation(x)
    route.multiply_and_activate(x, gate, up, offsets, sources, bias, activation, pre, hidden)


def multiply_and_differentiate(
    dy: Tensor,
    down: Tensor,
    offsets: Tensor,
    sources: Tensor,
    scales: Tensor,
    pre: Tensor,
    activation: Activation,
    interleave: bool,
    d_pre: Tensor,
    scaled_hidden: Tensor,
) -> Tensor:
    """Differentiates `scales[i] * hidden[i] @ down[g].T`, with `hidden` recomputed from `pre`.

    With `d = dy[sources[i]] @ down[g]`, `d_pre[i]` is the activation's backward of `scales[i] * d`,
    and `scaled_hidden[i]` is `scales[i] * hidden[i]`. Returns `d . hidden[i]`, float32 [M].

    dy: [T, H]. down: [G, H, F]. scales: float32 [M]. The rest are contiguous. pre: [M, parts, F].
    d_pre: [M, parts * F], gate then up, or alternating if `interleave`. scaled_hidden: [M, F].
    """
    by_rows = [dy, pre, d_pre, scaled_hidden]
    route = hopper if hopper.takes(len(pre), by_rows, [down]) else implementation(dy)
    d_scales: Tensor = route.multiply_and_differentiate(
        dy, down, offsets, sources, scales, pre, activation, interleave, d_pre, scaled_hidden
    )
    return d_scales
