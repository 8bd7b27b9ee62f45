"""Whether strided tensors share memory. Exact, so that interleaved views of one buffer pass."""

import math
from collections.abc import Iterable

from torch import Tensor

Term = tuple[int, int, int]  # a stride, and the least and greatest factor that it may take


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = sorted(_axes(tensor), reverse=True)
    # Two indices meet. Along the first axis on which they differ, call the greater one the first.
    return any(
        _reaches([(stride, 1, last), *((s, -n, n) for s, n in axes[i + 1 :])], 0)
        for i, (stride, last) in enumerate(axes)
    )


def overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()) or first.device != second.device:
        return False
    distance = second.data_ptr() - first.data_ptr()
    if not -_span(second) < distance < _span(first):
        return False
    terms = [(stride, 0, last) for stride, last in _axes(first)]
    terms += [(stride, -last, 0) for stride, last in _axes(second)]
    unit = min(first.itemsize, second.itemsize)
    within_elements = unit, 1 - second.itemsize // unit, first.itemsize // unit - 1
    return _reaches([*terms, within_elements], distance)


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the last index of each dimension that has several."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size - 1) for stride, size in pairs if size > 1]


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return sum(stride * last for stride, last in _axes(tensor)) + tensor.itemsize


def _reaches(terms: Iterable[Term], total: int) -> bool:
    """Whether some multiples of the strides add up to `total`. Nested strides leave few to try."""
    merged: dict[int, tuple[int, int]] = {}
    for stride, low, high in terms:
        if stride and (low or high):
            least, most = merged.get(stride, (0, 0))
            merged[stride] = least + low, most + high
    if not merged:
        return total == 0
    if total % math.gcd(*merged):
        return False
    (stride, low, high), *rest = sorted(((s, *ends) for s, ends in merged.items()), reverse=True)
    least, most = sum(s * n for s, n, _ in rest), sum(s * n for s, _, n in rest)
    factors = range(max(low, -((most - total) // stride)), min(high, (total - least) // stride) + 1)
    return any(_reaches(rest, total - stride * factor) for factor in factors)
