import pytest
import torch

from rooftop.moe.megablocks import grouped_gemm_util as gg
from rooftop.moe.megablocks import ops

from .judge import poisoned


@pytest.fixture
def example(target):
    """Three tokens of one number each, with two choices among three experts."""
    ids = target.tensor([2, 0, 0, 1, 2, 0], torch.int32)
    bin_ids, indices = ops.sort(ids, 2)
    bins = ops.inclusive_cumsum(ops.histogram(ids, 3), 0)
    return target.tensor([[10], [20], [30]], torch.float16), indices, bin_ids, bins


def test_the_worked_example(example):
    x, indices, bin_ids, bins = example
    assert [t.tolist() for t in example[1:]] == [[1, 2, 5, 3, 0, 4], [0, 0, 0, 1, 2, 2], [3, 4, 6]]
    assert ops.gather(x, indices, bin_ids, bins, 2)[:, 0].tolist() == [10, 20, 30, 20, 10, 30]
    padded = ops.padded_gather(x, indices, bin_ids, bins, bins.new_tensor([4, 6, 8]), 2)
    assert padded[:, 0].tolist() == [10, 20, 30, 0, 20, 0, 10, 30]
    counting = x.new_tensor([1, 2, 3, 4, 5, 6])
    y = ops.scatter(counting[:, None], indices, bin_ids, counting, bins, 2)
    assert y[:, 0].tolist() == [7, 22, 48]
    binned = ops.binned_gather(x, indices, bins, 2, 2)
    assert binned[..., 0].tolist() == [[10, 20], [20, 0], [10, 30]]
    assert ops.binned_scatter(binned, indices, x.new_ones(6), bins, 2).tolist() == [
        [20],
        [40],
        [30],
    ]


@pytest.mark.parametrize(
    ("layout", "slot_in_row"),
    [
        ("plain", [1, 2, 5, 3, 0, 4]),
        ("padded", [1, 2, 5, -1, 3, -1, 0, 4]),
        ("binned", [1, 2, 3, -1, 0, 4]),
    ],
)
def test_gradients_are_those_of_the_same_matrices(example, layout, slot_in_row):
    x, indices, bin_ids, bins = example
    padded_bins = bins.new_tensor([4, 6, 8])
    x, weights, gains, dy = (
        torch.randint(-4, 5, shape).to(x).requires_grad_()
        for shape in [(3, 1), (6,), (len(slot_in_row), 1), (3, 1)]
    )
    with poisoned():
        if layout == "plain":
            rows = ops.gather(x, indices, bin_ids, bins, 2) * gains
            y = ops.scatter(rows, indices, bin_ids, weights, bins, 2)
        elif layout == "padded":
            rows = ops.padded_gather(x, indices, bin_ids, bins, padded_bins, 2) * gains
            y = ops.padded_scatter(rows, indices, bin_ids, weights, bins, padded_bins, 2)
        else:
            rows = ops.binned_gather(x, indices, bins, 2, 2) * gains.view(3, 2, 1)
            y = ops.binned_scatter(rows, indices, weights, bins, 2)
        ours = [y, *torch.autograd.grad(y, [x, weights, gains], dy)]

    holds = (torch.tensor(slot_in_row)[:, None] == torch.arange(6)).to(x)
    slots = holds.T @ (holds @ x.repeat_interleave(2, 0) * gains)
    y = (slots * weights[:, None]).view(3, 2, 1).sum(1)
    torch.testing.assert_close(ours, [y, *torch.autograd.grad(y, [x, weights, gains], dy)])


def test_padding_is_not_read_and_wild_indices_are_left_out(example):
    x, indices, bin_ids, bins = example
    rows = x.new_tensor([1, 1, 1, torch.nan, 1, torch.nan, 1, 1])[:, None]
    indices[0] = 10**6
    y = ops.padded_scatter(rows, indices, bin_ids, None, bins, bins.new_tensor([4, 6, 8]), 2)
    assert y.tolist() == [[1], [2], [2]]


def test_the_small_operations():
    x = torch.tensor([5, 0, 129], dtype=torch.int32)
    assert ops.exclusive_cumsum(x, 0).tolist() == [0, 5, 5]
    assert ops.inclusive_cumsum(x[None], 1).tolist() == [[5, 5, 134]]
    assert ops.inclusive_cumsum(x[:1], 0).tolist() == 5
    assert [t.tolist() for t in ops.sort(-x)] == [[-129, -5, 0], [2, 0, 1]]
    assert ops.round_up(x, 128).tolist() == [128, 0, 256]
    assert ops.topology(x.new_tensor([128, 128, 384]), 128, 3, 2).tolist() == [0, 1, 4, 5, 4, 5]
    assert ops.repeat(x, (1,)) is x
    assert ops.repeat(x, (2,)).tolist() == [5, 0, 129] * 2
    assert ops.sum(x[None]).tolist() == [5, 0, 129]
    assert ops.sum(x).item() == 134


def test_replicate_is_differentiable():
    x = torch.tensor([[7.0, 8.0, 9.0]], requires_grad=True)
    out = ops.replicate(x, torch.tensor([2, 2, 5], dtype=torch.int32), 5)
    out.backward(torch.tensor([[1.0, 2.0, 3.0, 4.0, 5.0]]))
    assert (out.tolist(), x.grad.tolist()) == ([[7, 7, 9, 9, 9]], [[3, 0, 12]])


@pytest.mark.parametrize("trans_b", [False, True])
def test_gmm_is_differentiable(trans_b):
    a, b = torch.randn(7, 3, requires_grad=True), torch.randn(3, 3, 5, requires_grad=True)
    ours = gg.ops.gmm(a, b.mT if trans_b else b, torch.tensor([2, 0, 5]), trans_b)
    stock = torch.cat([a[:2] @ b[0], a[2:] @ b[2]])
    found = [[c, *torch.autograd.grad(c.square().sum(), [a, b])] for c in (ours, stock)]
    torch.testing.assert_close(*found)


def test_autocast_and_wrong_lengths():
    x, indices, bins = torch.ones(3, 4), torch.arange(6), torch.tensor([6])
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.gather(x, indices, indices * 0, bins, 2).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"x must have the shape \[2, hidden\]"):
        ops.gather(x, indices, indices * 0, bins, 3)
    with pytest.raises(ValueError, match="no multiple of top_k=4"):
        ops.gather(x, indices, indices * 0, bins, 4)
    with pytest.raises(ValueError, match=r"bin_ids must have the shape \[6\]"):
        ops.gather(x, indices, bins, bins, 2)
    with pytest.raises(ValueError, match=r"weights must have the shape \[6\]"):
        ops.scatter(x.repeat(2, 1), indices, indices * 0, torch.ones(3, 2), bins, 2)


def test_the_backends_gmm_allocates_or_fills():
    a, b, sizes = torch.randn(8, 3), torch.randn(3, 3, 5), torch.tensor([2, 0, 5])
    expected = torch.cat([a[:2] @ b[0], a[2:7] @ b[2], torch.zeros(1, 5)])
    with poisoned():
        torch.testing.assert_close(gg.backend.gmm(a, b, sizes), expected)
        torch.testing.assert_close(gg.backend.gmm(a, b.mT, sizes, trans_b=True), expected)
        torch.testing.assert_close(gg.backend.gmm(a, a, sizes, True)[2], a[2:7].T @ a[2:7])
    assert gg.backend.gmm(a, b, sizes, c=expected) is expected
    assert gg.grouped_gemm_is_available()
    with pytest.raises(RuntimeError, match="b must have the shape"):
        gg.backend.gmm(a, b[0], sizes)


def test_second_derivatives_are_refused():
    x, bins = torch.ones(2, 2, requires_grad=True), torch.tensor([1, 2], dtype=torch.int32)
    for y in (
        ops.replicate(x, bins, bins[-1]),
        ops.gather(x, bins - 1, bins - 1, bins, 1),
        gg.ops.gmm(x, x[None], bins[1:]),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(y.square().sum(), x, create_graph=True)


def test_sizes_that_cannot_be_right_are_named():
    x, order, bins = torch.ones(3, 1), torch.arange(3), torch.tensor([2, 3], dtype=torch.int32)
    tall = x[:1].expand(2**31, 1)
    calls = {
        "bins end at 4, but indices has 3": (ops.gather, x, order, order, bins + 1, 1),
        "bins must be running totals": (ops.binned_gather, x, order, bins.flip(0), 2, 1),
        "bins must have an expert": (ops.padded_gather, x, order, order, bins[:0], bins[:0], 1),
        "padded_bins - bins must": (ops.padded_gather, x, order, order, bins, bins - 1, 1),
        "end at 6, but x has 3": (ops.padded_scatter, x, order, order, None, bins, 2 * bins, 1),
        "bin_size must be at least 0": (ops.binned_gather, x, order, bins, -1, 1),
        "num_outputs must be at least 0": (ops.replicate, x[:2].T, bins, -1),
        "output_block_rows must be at least 0": (ops.topology, bins, 1, -3, 2),
        "x must be torch.int16 or": (ops.round_up, x, 128),
        "a must have .* rows at most": (gg.ops.gmm, tall, x[None, :1], bins[:1]),
    }
    for message, (function, *arguments) in calls.items():
        with pytest.raises(ValueError, match=message):
            function(*arguments)
