"""What only a GPU shows: waiting, graphs, races, and offsets past 32 bits."""

import pytest
import torch

from rooftop.moe import experts, native

from .judge import assert_right, assert_same_bits, poisoned, random_case, results

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_a_real_shape_is_right_and_repeats_bit_for_bit(tokens):
    case = random_case(**BF16, T=tokens, H=2048, F=768, E=16, K=8)
    first = assert_right(case)
    for _ in range(10):
        with poisoned():
            assert_same_bits(results(experts, case), first)


def test_float16():
    assert_right(random_case("cuda", torch.float16, T=300, H=144, F=160))


@pytest.mark.parametrize("tokens", [21, 700])
def test_forward_and_backward_replay_in_a_graph_with_new_routing(tokens):
    """Capture fails on any wait for the GPU."""
    case = random_case(**BF16, T=tokens, biased=True)
    dy = torch.randn_like(case["x"])

    def step():
        leaves = {n: t.detach().requires_grad_() for n, t in case.items() if n != "ids"}
        y = experts(ids=case["ids"], **leaves)
        return dict(enumerate([y.detach(), *torch.autograd.grad(y, list(leaves.values()), dy)]))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        case["ids"].random_(-1, 6)
        graph.replay()
        assert_same_bits(replayed, step())
    case["ids"][tokens // 2, 1] = 6
    graph.replay()
    assert replayed[0].isnan().any(1).nonzero().tolist() == [[tokens // 2]]
    assert replayed[0][tokens // 2].isnan().all()


@pytest.mark.parametrize("sizes_device", ["cpu", "cuda"])
def test_gmm_does_not_wait_for_the_gpu(sizes_device):
    a, b = torch.ones(64, 32, **BF16), torch.ones(2, 32, 16, **BF16)
    c, sizes = torch.empty(64, 16, **BF16), torch.tensor([20, 44], device=sizes_device)
    native.gmm(a, b, c, sizes, False, False)
    c.zero_()
    torch.cuda._sleep(10**9)
    native.gmm(a, b, c, sizes, False, False)
    assert not torch.cuda.current_stream().query()
    assert (c == 32).all()


@pytest.mark.large
def test_rows_times_width_past_32_bits():
    """Only the last tokens have weight, and their rows come last, beyond 2^31 elements."""
    few, tokens = random_case(**BF16, T=64, H=8192, F=32, E=2), 135_000
    few["ids"].fill_(1)
    many = few | {
        name: torch.cat([few[name].new_zeros(tokens - 64, few[name].shape[1]), few[name]])
        for name in ("x", "ids", "weights")
    }
    assert many["ids"].numel() * 8192 > 2**31

    def last_tokens(x, weights, ids, **matrices):
        x, weights = torch.cat([many["x"][:-64], x]), torch.cat([many["weights"][:-64], weights])
        return experts(x=x, weights=weights, ids=many["ids"], **matrices)[-64:]

    assert_right(few, last_tokens)


@pytest.mark.large
def test_gmm_with_operands_past_32_bits():
    rows, width = 2**18 + 128, 8192
    a, sizes = torch.zeros(rows, width, **BF16), torch.tensor([rows - 64, 64])
    a[-64:] = torch.randint(-1, 2, (64, width), device="cuda")
    b = torch.randint(-1, 2, (2, width, 16), device="cuda").bfloat16()
    c, d_b = torch.empty(rows, 16, **BF16), torch.empty_like(b)
    native.gmm(a, b, c, sizes, False, False)
    assert torch.equal(c[-64:], (a[-64:].double() @ b[1].double()).bfloat16())
    native.gmm(a, c, d_b, sizes, True, False)
    assert torch.equal(d_b[1], (a[-64:].double().T @ c[-64:].double()).bfloat16())
