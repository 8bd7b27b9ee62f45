"""`experts`: checks its arguments, and chooses the fused, unfused or distributed layer."""

from collections.abc import Callable

from torch import Tensor, distributed

from .activations import Activation, ActivationLike, ClampedSwiGLU, fusable
from .checks import FLOATS, INTEGERS, MOST_ROWS, autocast, check_tensor
from .dtensors import is_dtensor, local_experts
from .fused import Gating, Inputs, fused_experts, split_parts
from .parallel import run_on_owners
from .unfused import unfused_experts


def experts(
    x: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: ActivationLike = "silu",
    gated: bool = True,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    group: "distributed.ProcessGroup | None" = None,
) -> Tensor:
    """`y[t]` is the sum over k of `weights[t, k]` times the output of expert `ids[t, k]` for x[t].

    An expert computes `down @ (activation(gate @ x) * (up @ x))`. Matrices may have any strides,
    so a transposed one is passed as `.mT`.

    x: [T, H], bfloat16, float16 or float32, like the matrices and biases. Autocast casts them all.
    gate_up: [E, 2F, H], gate first; or a pair (gate, up) of [E, F, H] each.
    down: [E, H, F].
    ids: integers [T, K]. -1 and E add nothing to the result or to any gradient. Any other id
        outside [0, E) raises on the CPU, and gives its token NaN on a GPU.
    weights: [T, K], in any of the three dtypes.
    activation: "silu", "gelu", "gelu_tanh", "relu", "relu2" or a ClampedSwiGLU, which are fused
        into the GEMMs, as PyTorch's own functions and modules for them are; or any callable.
    gated: if False, gate_up is [E, F, H] and an expert is `down @ activation(gate_up @ x)`.
        A callable then sees whole rows and may change their width, so it can be any gate.
    interleaved: gate and up alternate along gate_up's second dimension, and along its bias.
    gate_up_bias, down_bias: [E, 2F] (or [E, F] without a gate) and [E, H].
    group: its rank r holds the experts from r * E on, and ids count across all ranks.

    A matrix or bias that is a DTensor stands for its local shard, which must hold whole experts.
    """
    if interleaved and not (gated and isinstance(gate_up, Tensor)):
        raise ValueError("interleaved needs gate and up in one tensor, gate_up, and gated=True")
    if isinstance(activation, ClampedSwiGLU) and not gated:
        raise ValueError("activation ClampedSwiGLU needs gated=True")
    function = fusable(activation)
    keeps_width = gated or isinstance(function, Activation)
    parts = (2 if gated else 1) if keeps_width else None
    inputs = checked_inputs(x, gate_up, down, ids, weights, gate_up_bias, down_bias, parts, group)

    def compute(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        local = Inputs(x, weights, *inputs[2:])
        if isinstance(function, Activation):
            return fused_experts(local, ids, Gating(function, gated, interleaved))
        return unfused_experts(local, ids, _gate(function, interleaved) if gated else function)

    if group is None:
        return compute(inputs.x, ids, weights)
    return run_on_owners(compute, inputs.x, ids, weights, inputs.down.shape[0], group)


def checked_inputs(
    x: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    parts: int | None,
    group: "distributed.ProcessGroup | None" = None,
) -> Inputs:
    """Checks the inputs, and returns them as autocast casts them.

    gate_up is `parts` times as wide as down; None allows any width.
    """
    for name, value in ("x", x), ("ids", ids), ("weights", weights):
        if is_dtensor(value):
            raise TypeError(f"{name} must be this rank's own tensor, not a DTensor: use to_local()")
    x = autocast(x)
    check_tensor("x", x, ("tokens", "hidden"), FLOATS)
    tokens, hidden = x.shape
    check_tensor("ids", ids, (tokens, "top_k"), INTEGERS, x.device)
    check_tensor("weights", weights, ids.shape, FLOATS, x.device)
    if ids.shape[1] == 0 or ids.numel() > MOST_ROWS:
        raise ValueError(
            f"ids must have a column at least and {MOST_ROWS} elements at most, "
            f"not the shape {list(ids.shape)}"
        )

    def checked(name: str, parameter: Tensor, *shape: int | str) -> Tensor:
        parameter = autocast(local_experts(name, parameter, group))
        check_tensor(name, parameter, shape, [x.dtype], x.device)
        return parameter

    down = checked("down", down, "experts", hidden, "width")
    count, _, width = down.shape
    if down.numel() == 0:
        raise ValueError(f"down must have no dimension of size 0, not the shape {list(down.shape)}")
    if isinstance(gate_up, tuple | list):
        if len(gate_up) != 2 or parts != 2:
            raise ValueError("gate_up must be one tensor, or with gated=True a pair (gate, up)")
        first = checked("gate_up[0]", gate_up[0], count, width, hidden)
        second, columns = checked("gate_up[1]", gate_up[1], count, width, hidden), 2 * width
    else:
        first = checked("gate_up", gate_up, count, parts * width if parts else "width", hidden)
        second, columns = None, first.shape[1]
    if gate_up_bias is not None:
        gate_up_bias = checked("gate_up_bias", gate_up_bias, count, columns)
    if down_bias is not None:
        down_bias = checked("down_bias", down_bias, count, hidden)
    # Each row of x is gathered many times, so one copy of a strided x pays for itself.
    return Inputs(x.contiguous(), weights, first, second, down, gate_up_bias, down_bias)


def _gate(function: Callable[[Tensor], Tensor], interleaved: bool) -> Callable[[Tensor], Tensor]:
    def apply(pre: Tensor) -> Tensor:
        gate, up = split_parts(pre, True, interleaved).unbind(1)
        return function(gate) * up

    return apply
