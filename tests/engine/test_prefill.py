"""Prefill and scoring have the bits of decoding."""

import operator
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rooftop import Launch, Sampling
from rooftop.engine.cuda.config import PIECE_ROWS
from rooftop.engine.cuda.prefill import gemm
from rooftop.engine.options import PASS_ROWS
from rooftop.engine.program import Epilogue
from rooftop.engine.scheduler.policy import ROWS_BESIDE_DECODING
from rooftop.engine.scheduler.request import Request
from rooftop.engine.scheduler.worker import Worker
from rooftop.engine.weights.formats import BF16, FP8, NF4, NVFP4, PACKED, integers

from ..checkpoints import CASES, MORE_CASES, WIDE_CASES, model_of, random_ids, random_model
from ..emulator import EMULATED, GPU, KERNELS, SLOW_KERNELS, on_kernels
from .executors import EVERYWHERE, Ledger, cache_of, engine_on, executor_of, poison


def logits_and_cache(engine, ids, **launch):
    """The cache as bits, with the poison that is left in it."""
    executor_of(engine).configure(Launch(**launch))
    poison(engine)
    return engine.logits(ids), cache_of(engine).view(torch.int16).clone()


def widest_piece(engine):
    return gemm.tokens_for(BF16, executor_of(engine)._card)[-1]


def assert_same(first, second):
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, *MORE_CASES, *WIDE_CASES])
def test_any_chunking_gives_the_logits_and_kv_of_token_by_token_decoding(case):
    ids = random_ids(1100)
    with engine_on("gpu", model_of(case), max_context=len(ids)) as engine:
        decoded = logits_and_cache(engine, ids, chunk=1)
        for chunk in (17, 33, 64, 127, 500, None):
            assert_same(logits_and_cache(engine, ids, chunk=chunk), decoded)


@pytest.mark.parametrize(
    ("where", "case", "length", "weight_format"),
    [
        *on_kernels([("qwen3-wide-heads", 141, "bf16"), ("gemma4-e2b", 45, "bf16")]),
        *on_kernels([("olmoe", 45, "fp8"), ("llama-biases", 70, "nf4")], SLOW_KERNELS),
        pytest.param("small", "qwen3-moe", 45, "nf4", marks=EMULATED.marks),
        pytest.param(
            "small", "gemma4-31b", 70, "packed", marks=[*EMULATED.marks, pytest.mark.slow]
        ),
    ],
)
def test_passes_give_the_logits_and_kv_of_steps(where, case, length, weight_format):
    ids, model = random_ids(length), model_of(case)
    with engine_on(where, model, weight_format=weight_format) as engine:
        stepped = logits_and_cache(engine, ids, chunk=16)
        assert_same(logits_and_cache(engine, ids, chunk=max(40, length - 38)), stepped)
    with engine_on("float32", model, weight_format=weight_format) as reference:
        expected = reference.logits(ids)
    errors = (stepped[0].cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.02  # the accuracy tests apply the real rule


@pytest.mark.parametrize(
    ("where", "width", "weight_format"),
    [
        *on_kernels([(512, "fp8")]),
        *on_kernels([(300, "packed"), (520, "bf16")], SLOW_KERNELS),
    ],
)
def test_experts_give_the_same_bits_whether_or_not_two_share_a_slab(where, width, weight_format):
    """Steps of one, three and eleven rows have odd and even numbers of experts."""
    sizes = {"moe_intermediate_size": width, "num_experts_per_tok": 3, "num_hidden_layers": 1}
    ids, model = random_ids(34), random_model(MORE_CASES["qwen3-moe"] | sizes)
    with engine_on(where, model, weight_format=weight_format) as engine:
        expected = logits_and_cache(engine, ids)[0]
        for chunk in 1, 3, 11:
            assert torch.equal(logits_and_cache(engine, ids[:11], chunk=chunk)[0], expected[:11])


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("weight_format", ["bf16", "packed"])
def test_every_cut_of_a_product_gives_the_same_bits(where, weight_format, monkeypatch):
    """The model's last product has nine strips, and its projections have two."""
    length, case = (230, "wide") if where == "gpu" else (37, "llama-biases")
    cuts = [gemm.Cut(32, 2), gemm.Cut(64, 4), gemm.Cut(32, 8)]
    ids = random_ids(length)
    with engine_on(where, model_of(case), weight_format=weight_format) as engine:
        expected = logits_and_cache(engine, ids, chunk=16)
        for wanted in cuts + [gemm.Cut(tokens) for tokens in PIECE_ROWS] * (where == "gpu"):

            def cut(self, product, format, rows, leaves_terms=False, wanted=wanted):
                size = format, rows, product.expert_tiles, product.matrix.strips
                possible = self.cuts(*size)
                return max(each for each in possible if all(map(operator.le, each, wanted)))

            monkeypatch.setattr(gemm.Gemm, "cut", cut)
            assert_same(logits_and_cache(engine, ids), expected)


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("length", [200, 230])
def test_sums_that_are_parked_in_shared_memory_give_the_same_bits(where, length, monkeypatch):
    ids, results = random_ids(length), []
    with engine_on(where, model_of("llama-biases"), weight_format="bf16") as engine:
        for tokens in (128, 256):
            cut = gemm.Cut(min(tokens, widest_piece(engine)))
            monkeypatch.setattr(gemm.Gemm, "cut", lambda *_, cut=cut, **__: cut)
            results.append(logits_and_cache(engine, ids))
    assert_same(*results)


@pytest.mark.parametrize("where", [*KERNELS, pytest.param("small", marks=EMULATED.marks)])
def test_a_relay_gives_the_same_bits(where, monkeypatch):
    """The products have 1, 3 and 5 strips. Those that add to the residual have three pieces."""
    sizes = {"hidden_size": 520, "intermediate_size": 300, "num_hidden_layers": 1}
    ids, model = random_ids(37), random_model(CASES["llama-biases"] | sizes)
    with engine_on(where, model, weight_format="bf16") as engine:
        monkeypatch.setattr(gemm.Gemm, "cut", lambda *_, **__: gemm.Cut(32))
        expected, widest = logits_and_cache(engine, ids), widest_piece(engine)
        for tokens, clusters in (64, 2), (32, 4), (widest, 2):
            relay, epilogues = gemm.Cut(tokens, relays=True), set()

            def cut(self, product, format, rows, case=(relay, clusters, epilogues), **_):
                relay, self._clusters, epilogues = case
                if relay not in self.cuts(
                    format, rows, product.expert_tiles, product.matrix.strips
                ):
                    return gemm.Cut(relay.tokens)
                epilogues.add(product.epilogue)
                return relay

            monkeypatch.setattr(gemm.Gemm, "cut", cut)
            assert_same(logits_and_cache(engine, ids), expected)
            assert {Epilogue.ADD, Epilogue.GATE} <= epilogues


@pytest.mark.parametrize("format", [BF16, PACKED, FP8, NF4, NVFP4, integers(8, 16)])
@pytest.mark.parametrize("is_portable", [False, True])
def test_any_shared_memory_has_pieces_whose_rings_fit(format, is_portable):
    for size in range(101376, 232449, 4096):
        card = SimpleNamespace(shared_bytes=size, is_portable=is_portable)
        sizes = gemm.tokens_for(format, card)
        assert sizes[: sizes.index(32)] == ([] if is_portable else [16, 24])
        for tokens in sizes:
            start, *ends = gemm.shared_places(format, tokens, card)[1]["barriers"]
            assert start + 32 <= ends[0] <= ends[1] - 32 <= size - 32


@pytest.mark.parametrize("where", KERNELS)
def test_prompts_that_share_a_pass_get_their_own_answers(where):
    prompts = [random_ids(length, length) for length in (19, 1, 40, 2)]
    sampling = Sampling(temperature=1, seed=3, logprobs=True, max_tokens=3, ignore_eos=True)
    with engine_on(where, model_of("llama"), launch=Launch(chunk=16)) as engine:
        stepped = engine.generate_batch(prompts, sampling)
        for launch in (Launch(), Launch(chunk=20, steps=1)):
            executor_of(engine).configure(launch)
            poison(engine)
            assert engine.generate_batch(prompts, sampling) == stepped


@pytest.mark.parametrize("where", KERNELS)
def test_a_sequence_scores_to_the_logprobs_that_it_was_sampled_with(where):
    prompt, count = random_ids(9), 600 if where == "gpu" else 5
    with engine_on(where, model_of("llama")) as engine:
        sampled = engine.generate(
            prompt, temperature=1.3, top_k=50, logprobs=True, max_tokens=count, ignore_eos=True
        )
        poison(engine)
        assert engine.score(prompt + sampled.token_ids)[len(prompt) - 1 :] == sampled.logprobs


@pytest.mark.parametrize("where", EVERYWHERE)
def test_scores_are_the_log_softmax_of_the_logits(where):
    ids = random_ids(30 if where == "emulated" else 700)
    with engine_on(where, model_of("llama"), launch=Launch(chunk=300)) as engine:
        expected = engine.logits(ids).double().log_softmax(1)[range(len(ids) - 1), ids[1:]]
        assert engine.score(ids) == pytest.approx(expected.tolist(), abs=2e-5)
        assert engine.score(ids[:1]) == []
        with pytest.raises(ValueError, match="331"):
            engine.score([1, 331])


@pytest.mark.parametrize("where", ["torch", GPU])
def test_scores_that_are_not_finite_are_an_error(where):
    model = random_model(CASES["llama"])
    model.model.norm.weight[5] = torch.inf
    with engine_on(where, model) as engine, pytest.raises(RuntimeError, match="NaN or infinite"):
        engine.score([1, 2, 3])


@given(
    st.lists(
        st.tuples(st.integers(0, 5000), st.sampled_from([1, 1, 2, 30, 700, 9000])), max_size=16
    ),
    st.sampled_from([1, 16, 17, 2048]),
)
def test_a_pass_is_bounded_and_somebody_always_advances(lengths, chunk):
    policy = Worker(Ledger(20000, 1 << 18, 64), prefix_cache=False).policy
    policy.enqueue(
        Request(tokens=[0] * (done + unread), max_length=20000, events=SimpleQueue())
        for done, unread in lengths
    )
    policy.plan()
    for request, (done, _) in zip(policy.running, lengths, strict=True):
        request.position = done
    work = {each.slot: each for each in policy.work(chunk)}
    assert bool(work) == bool(lengths)
    decoding = [request for request in policy.running if request.unread == 1]
    assert all(work[request.slot].samples for request in decoding)
    for request in policy.running:
        if each := work.get(request.slot):
            assert each.position == request.position
            assert each.position < each.end <= min(len(request.tokens), each.position + chunk)
            assert each.samples == (each.end == len(request.tokens))
    rows = sum(len(each.tokens) for each in work.values()) - len(decoding)
    assert rows <= (ROWS_BESIDE_DECODING if decoding else PASS_ROWS)
