"""A short pass over every path of the kernels, for sanitize.sh."""

import itertools
import sys
from dataclasses import replace
from unittest import mock

import torch

import rooftop
from rooftop import Engine, Launch, Sampling
from rooftop.engine import Tokenizer
from rooftop.engine.checkpoint import Checkpoint
from rooftop.engine.cuda.prefill.gemm import Cut, Gemm
from rooftop.engine.loading import choose_target, load
from rooftop.engine.models import Drafter, describe
from rooftop.engine.models.drafters import describe_block_drafter, describe_head
from rooftop.engine.program import compile_program

from .checkpoints import byte_tokenizer

SIZES = {"hidden_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 331}
SIZES |= {"num_hidden_layers": 1, "intermediate_size": 1101}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GEMMA = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 20}
GEMMA |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
GEMMA |= {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 331}
MODELS = [
    ({"model_type": "qwen3", "head_dim": 200, "attention_bias": True}, "packed", 130),
    ({"model_type": "qwen3_moe", "head_dim": 32, **EXPERTS}, "nf4", 40),
    ({"model_type": "gemma4_text", "head_dim": 32, "intermediate_size": 72, **GEMMA}, "fp8", 40),
    ({"model_type": "llama", "head_dim": 128}, "bf16", 100),
]
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 40, "intermediate_size": 72}
GEMMA_EXPERTS |= {"hidden_size_per_layer_input": 0, "global_head_dim": 32}
MORE_MODELS = [
    ({"model_type": "gpt_oss", "head_dim": 32, "sliding_window": 20, **GPT_OSS}, "int4", 40),
    ({"model_type": "gemma4_text", "head_dim": 32, **GEMMA_EXPERTS}, "nvfp4", 40),
]


def engine_of(config, format, tokenizer=None, drafter=lambda model: None):
    model = describe(SIZES | config, {})
    model = replace(model, drafter=drafter(model))
    weights = {t.name: 0.1 * torch.randn(t.shape) for t in compile_program(model).tensors()}
    checkpoint = Checkpoint(model, None, {}, None, weights.copy)
    executor = load(
        checkpoint, choose_target("cuda"), 144, 2048, Launch(blocks=4, drafts=7), format
    )
    return Engine(executor, tokenizer)


def engine(models=MODELS):
    """Sizes that need padding, two slabs, two spans, every width of step and every filter."""
    for config, format, length in models:
        sampling = Sampling(max_tokens=3, temperature=1, top_k=40, top_p=0.9, logprobs=True, seed=0)
        adjusted = replace(sampling, top_logprobs=3, frequency_penalty=0.5)
        with engine_of(config, format) as running:
            prompts = [list(range(length)), [330], [1, 2]]
            completions = running.generate_batch(prompts, [sampling, adjusted, sampling])
            assert [len(completion.token_ids) for completion in completions] == [3, 3, 3]
            wide = running.generate_batch([prompts[0], *([t] for t in range(17))], adjusted)
            assert (wide[0].token_ids, len(wide)) == (
                running.generate(prompts[0], adjusted).token_ids,
                18,
            )
            assert running.logits(list(range(9))).isfinite().all()
            assert len(running.score([1, 2, 3])) == 2


def cuts():
    """Parked sums, relays and shared sums, and then masks in both kinds of step."""
    config = {"model_type": "llama", "hidden_size": 132, "head_dim": 64, "eos_token_id": 1}
    prompts, answers = [list(range(110)), list(range(120))], []
    with engine_of(config, "packed", Tokenizer(byte_tokenizer())) as running:
        for wanted in Cut(256, relays=True), Cut(128, relays=True), Cut(64, 2):

            def cut(self, product, format, rows, wanted=wanted, **_):
                possible = self.cuts(format, rows, product.expert_tiles, product.matrix.strips)
                return wanted if wanted in possible else Cut(wanted.tokens)

            with mock.patch.object(Gemm, "cut", cut):
                running._worker.join()
                running._worker.executor.bind()
                running._worker.cache.forget()
                answers.append(running.generate_batch(prompts, Sampling(max_tokens=1, seed=0)))
        assert answers[0] == answers[1] == answers[2]
        for count in 1, 17:
            held = running.generate_batch([[5]] * count, Sampling(choices=["no"]))
            assert {answer.text for answer in held} == {"no"}


def drafts():
    """Each drafter across a span's end, with bundles, penalties, masks and recurrent states."""
    hybrid = {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2}
    hybrid |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    block = SIZES | {"architectures": ["Qwen3DSparkModel"], "head_dim": 64, "block_size": 7}
    block |= {"target_layer_ids": [0], "markov_rank": 8, "mask_token_id": 3}
    llama = {"model_type": "llama", "head_dim": 256, "num_hidden_layers": 2}
    for config, drafter in (
        (llama, lambda model: Drafter()),
        (hybrid, describe_head),
        (llama, lambda model: describe_block_drafter(block, model, ())),
    ):
        sampling = Sampling(max_tokens=12, temperature=9, seed=0, frequency_penalty=0.1)
        samplings = replace(sampling, allowed_token_ids=[5, 6]), replace(sampling, regex="abcde.")
        tokenizer = Tokenizer(byte_tokenizer())
        with engine_of(config | {"eos_token_id": 1}, "bf16", tokenizer, drafter) as running:
            answers = running.generate_batch([[5, 6, 6] * 41, [7]], samplings)
        assert all(answer.drafted_tokens for answer in answers)


def linalg():
    """Every kind of panel and of update, on aligned and odd sizes."""
    shapes = (3, 5, 3), (2, 20, 33), (2, 131, 70), (1, 132, 200), (2, 1100, 66), (1, 140_001, 3)
    for shape, dtype in itertools.product(shapes, (torch.float32, torch.float64)):
        a = torch.randn(shape, device="cuda", dtype=dtype)
        a[:, :, 1] = 0
        q, r = rooftop.linalg.qr(a)
        assert (q @ r - a).abs().max() < 1e-2


def lstsq():
    """Small and large triangles, of full rank and not, on aligned and odd sizes."""
    shapes = (9, 5, 1), (260, 260, 1), (251, 245, 66), (245, 251, 2)
    for (m, n, solutions), dtype in itertools.product(shapes, (torch.float32, torch.float64)):
        a = torch.randn(2, m, n, device="cuda", dtype=dtype) + 50 * torch.eye(m, n, device="cuda")
        a[1, 2:] = 0
        assert rooftop.linalg.lstsq(a, a[..., :solutions]).rank.tolist() == [min(m, n), 2]


def attnres():
    """One group of sources and several, in blocks and clusters, on aligned and odd rows."""
    for tokens, hidden, blocks in (2, 7168, 8), (140, 7168, 8), (3, 2501, 20), (5, 72, 0):
        shapes = (tokens, hidden), (tokens, hidden), (tokens, blocks + 1, hidden), *[hidden] * 3
        tensors = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
        _, delta, bank, norm_weight, query, gain = tensors
        out = rooftop.attnres.attn_res(*tensors, blocks, blocks, 1e-5, 1e-5)
        leaves = [x.requires_grad_() for x in (bank.transpose(0, 1), query, norm_weight, gain)]
        mixed = rooftop.attnres.mix(*leaves)
        assert torch.equal(mixed, out)
        assert all(x.isfinite().all() for x in torch.autograd.grad(mixed, leaves, delta))


def moe():
    """Few rows, which Triton takes, and many on the Hopper kernel, alone and in pairs."""
    for tokens, hidden, width in (5, 48, 80), (200, 40, 136), (200, 512, 256):
        shapes = (tokens, hidden), (3, 2 * width, hidden), (3, hidden, width), (tokens, 2)
        leaves = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes]
        ids = torch.randint(-1, 2, (tokens, 2), device="cuda")
        y = rooftop.moe.experts(*leaves[:3], ids, leaves[3])
        assert all(x.isfinite().all() for x in torch.autograd.grad(y.sum(), leaves))


if __name__ == "__main__":
    passes = {
        "engine": engine,
        "families": lambda: engine(MORE_MODELS),
        "cuts": cuts,
        "drafts": drafts,
    }
    passes |= {"linalg": linalg, "lstsq": lstsq, "attnres": attnres, "moe": moe}
    for name in sys.argv[1:] or passes:
        passes[name]()
        print(name, "ran", flush=True)
