"""The wiring of a model, against the definition that keeps every sublayer's output."""

import functools
import operator

import pytest
import torch

from rooftop.attnres import AttnRes, module

from .judge import BF16, F32, assert_within_a_step, exact_mix, on_devices, same_bits


def randomised(hidden, layers, block_size, device, dtype):
    torch.manual_seed(0)
    residuals = AttnRes(hidden, layers, block_size, device=device, dtype=dtype)
    for query, norm_weight in zip(residuals.queries, residuals.norm_weights, strict=True):
        torch.nn.init.normal_(query, std=hidden**-0.5)
        torch.nn.init.normal_(norm_weight, 1, 0.1)
    return residuals


def reads_of(residuals, embeddings, outputs, gain):
    stream, reads = residuals(embeddings), []
    for output in outputs:
        reads.append(stream.read(gain))
        stream.add(output)
    return [*reads, stream.read()]


def exact_reads(residuals, embeddings, outputs, gain):
    period = 2 * residuals.block_size
    for done, weights in enumerate(zip(residuals.queries, residuals.norm_weights, strict=True)):
        blocks = [outputs[start : min(start + period, done)] for start in range(0, done, period)]
        sums = [functools.reduce(operator.add, block) for block in blocks]
        stack = torch.stack([embeddings, *sums])
        yield exact_mix(stack, *weights, gain if done < len(outputs) else None)


@on_devices
def test_the_187_calls_of_kimi_k3(device, monkeypatch):
    hidden, calls, attn_res = 7168 if device == "cuda" else 64, [], module.attn_res
    monkeypatch.setattr(module, "attn_res", lambda *a: calls.append(a) or attn_res(*a))
    residuals = randomised(hidden, 93, 12, device, BF16)
    rows = torch.randn(188, 2, 3, hidden, device=device, dtype=BF16)
    untouched, arguments = rows.clone(), (residuals, rows[0], rows[2:], 1 + rows[1, 0, 0] / 10)
    trained = reads_of(*arguments)
    with torch.no_grad():
        inferred = reads_of(*arguments)
        for ours, exact in zip(inferred, exact_reads(*arguments), strict=True):
            assert_within_a_step(ours, exact)
    assert all(map(same_bits, trained, inferred))
    assert same_bits(rows, untouched)
    assert len(calls) == 187
    assert [a[7] for a in calls if a[7] >= 0] == list(range(8))
    assert sum(a[1] is None for a in calls) == 9  # after each block's first sublayer, and the first


@pytest.mark.parametrize(("layers", "block_size"), [(1, 1), (4, 2), (5, 2), (3, 7)])
def test_reads_and_gradients_for_any_block_size(layers, block_size):
    residuals = randomised(16, layers, block_size, "cpu", F32)
    rows = torch.randn(2 * layers + 1, 5, 16, requires_grad=True)
    arguments, leaves = (residuals, rows[0], rows[1:], None), [rows, *residuals.parameters()]
    ours, exact = torch.stack(reads_of(*arguments)), torch.stack([*exact_reads(*arguments)])
    assert_within_a_step(ours, exact)
    with torch.inference_mode():
        assert_within_a_step(torch.stack(reads_of(*arguments)), exact)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (ours, exact)))


def test_it_starts_as_an_average_and_keeps_the_dtype_of_the_embeddings():
    stream = AttnRes(4, 1, 1)(torch.ones(4))
    stream.read()
    stream.add(torch.full([4], 3.0, dtype=BF16))
    assert same_bits(stream.read(), torch.full([4], 2.0))


def test_misuse():
    with pytest.raises(ValueError, match="block_size must be at least 2"):
        AttnRes(4, 65, 1)
    with pytest.raises(ValueError, match="embeddings must end in 4"):
        AttnRes(4, 1, 1)(torch.ones(5))
    stream = AttnRes(4, 1, 1)(row := torch.ones(4))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="needs a read"):
            stream.add(row)
        stream.read()
        with pytest.raises(RuntimeError, match="needs an add"):
            stream.read()
        with pytest.raises(ValueError, match="output must be"):
            stream.add(row[:1])
        stream.add(row)
    stream.read()
    with pytest.raises(RuntimeError, match="all 2 sublayers"):
        stream.add(row)
