"""Packed weights lose nothing."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop import Engine, Launch, Sampling
from rooftop.engine.cuda.prefill import gemm
from rooftop.engine.cuda.weights import matrix as matrices
from rooftop.engine.cuda.weights.matrix import Matrix
from rooftop.engine.weights.formats import BF16, PACKED
from rooftop.engine.weights.sources import open_source

from ..checkpoints import CASES, MORE_CASES, SMOLLM_EXCEPTIONS, model_of, random_ids, random_model
from ..emulator import KERNELS, SLOW_KERNELS, on_kernels
from .executors import engine_on, executor_of

ODD_VALUES = [0.0, -0.0, 1e-40, -3e-39, 1e-30, -1e-9, 3e38, torch.inf, -torch.inf, torch.nan]


def stored(values, format=PACKED):
    rows, columns = values.shape
    padding = torch.arange(-(-columns // 128) * 128) >= columns
    matrix = Matrix(rows, padding, format, 8)
    padded = torch.nn.functional.pad(values, (0, len(padding) - columns))
    matrix.write(lambda block: (padded[block.start : block.stop],))
    return matrix


def bits_of(matrix, columns):
    whole = torch.cat([matrix.read(block)[0] for block in matrix.blocks()]).view(torch.int16)
    assert not whole[:, columns:].any()
    return whole[:, :columns]


def normal(rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (0.02 * torch.randn(rows, columns, generator=generator)).bfloat16()


def sprinkle(values, odd, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    places = torch.randint(values.numel(), (count,), generator=generator)
    values.view(-1)[places] = torch.tensor(odd * count)[:count].to(values.dtype)
    return values


@settings(max_examples=40)
@given(
    st.integers(1, 9),
    st.integers(1, 1300),
    st.sampled_from([0, 0.001, 0.004, 0.3]),
    st.lists(st.sampled_from(ODD_VALUES), min_size=1),
    st.sampled_from([BF16, PACKED]),
)
def test_any_matrix_survives(tiles, columns, share, odd, format):
    values = normal(8 * tiles, columns, columns)
    sprinkle(values, odd, int(share * values.numel()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "BLOCK_ELEMENTS", 20_000)
        matrix = stored(values, format)
    assert torch.equal(bits_of(matrix, columns), values.view(torch.int16))
    assert torch.equal(bits_of(matrix.settled(), columns), values.view(torch.int16))


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_bit_pattern_survives(shuffled):
    order = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))
    bits = (order if shuffled else order.sort().values).short().view(64, 1024)
    assert torch.equal(bits_of(stored(bits.view(torch.bfloat16)), 1024), bits)


def test_only_a_matrix_that_packs_badly_stays_bf16():
    scales = torch.logspace(-20, 20, 256)[:, None].bfloat16()
    dead_rows = normal(256, 1000).index_fill(0, torch.arange(0, 256, 3), 0)
    for values in (normal(256, 1000), normal(256, 1000) * scales, dead_rows):
        matrix = stored(values).settled()
        assert matrix.format is PACKED
        assert matrix.nbytes <= 0.76 * 2 * 256 * 1024
    pruned = stored(sprinkle(normal(256, 1024), [0.0], 100_000)).settled()
    assert (pruned.format, pruned.nbytes) == (BF16, 2 * 256 * 1024)


@pytest.mark.network
def test_real_weights_all_pack(smollm):
    weights = [weight for weight in open_source(smollm).tensors().values() if weight.ndim == 2]
    exceptions = 0
    for weight in weights:
        matrix = stored(weight).settled()
        assert matrix.format is PACKED
        exceptions += matrix.exceptions
    assert 0 < exceptions <= SMOLLM_EXCEPTIONS * sum(weight.numel() for weight in weights)


def awkward_model(settings):
    """With exceptions everywhere, a few spilled units, and one matrix that must stay bf16."""
    model = random_model(settings)
    for seed, weight in enumerate(p for p in model.parameters() if p.ndim == 2):
        sprinkle(weight, [0.0, 1e-40, -1e-9, 2e-30, -0.0], weight.numel() // 1500, seed)
        if weight.numel() > 100_000 or len(weight) == settings["vocab_size"]:
            weight[3, 20:40] = 0
    model.model.layers[1].mlp.down_proj.weight[:, ::2] = 0
    return model


def formats_of(engine):
    return [matrix.format for matrix in executor_of(engine).memory.operands.matrices.values()]


@pytest.mark.parametrize("where", KERNELS)
def test_packed_weights_give_the_bits_of_bf16(where, monkeypatch):
    monkeypatch.setattr(matrices, "MOST_SPILLED", 0.2)
    wide = {"hidden_size": 1100, "num_attention_heads": 10} if where == "gpu" else {}
    model, results = awkward_model(CASES["llama-biases"] | wide), []
    ids = [3, *random_ids(300 if where == "gpu" else 34)]
    for weight_format in ("bf16", "packed"):
        with engine_on(where, model, weight_format=weight_format) as engine:
            answer = engine.generate(ids[:11], Sampling(max_tokens=3, logprobs=True, seed=0))
            results.append((engine.logits(ids), answer))
            formats = formats_of(engine)
    assert formats.count(BF16) == 1
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("where", KERNELS)
def test_experts_with_one_matrix_unpacked_give_the_bits_of_bf16(where, monkeypatch):
    """Pieces in bf16 hold fewer rows than packed ones, and here an expert gets more than either."""
    if where != "gpu":  # as on Hopper, in small
        monkeypatch.setattr(gemm, "tokens_for", lambda held, _: [32] if held == BF16 else [32, 64])
    model = random_model(MORE_CASES["qwen3-moe"] | {"num_hidden_layers": 1})
    mlp, ids, logits = model.model.layers[0].mlp, random_ids(400 if where == "gpu" else 50), []
    mlp.gate.weight[:] = mlp.gate.weight[0].clone()  # all tokens choose alike
    mlp.experts.down_proj[..., ::2] = 0
    for weight_format in ("bf16", "packed"):
        with engine_on(where, model, weight_format=weight_format) as engine:
            logits.append(engine.logits(ids))
            formats = formats_of(engine)
    assert formats.count(BF16) == 1
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("where", "weight_format"),
    [*on_kernels(["bf16", "packed"]), *on_kernels(["fp8", "nf4"], SLOW_KERNELS)],
)
def test_some_tensors_replaced_give_the_bits_of_a_fresh_engine(where, weight_format):
    model, other = copy.deepcopy(model_of("llama-biases")), random_model(CASES["llama-biases"], 1)
    other.model.layers[0].mlp.up_proj.weight[:, ::2] = 0
    names = ("k_proj", "up_proj", "0.input_layernorm", "embed")
    changed = {n: t for n, t in other.state_dict().items() if any(part in n for part in names)}
    options = {"weight_format": weight_format, "launch": Launch(blocks=3)}
    with engine_on(where, model, **options) as engine:
        engine.update_weights(changed)
        updated = engine.logits([5, 6]), engine.score([5, 6])
    model.load_state_dict(changed, strict=False)
    with engine_on(where, model, **options) as fresh:
        assert torch.equal(updated[0], fresh.logits([5, 6]))
        assert updated[1] == fresh.score([5, 6])


def test_an_unknown_format_is_refused_by_name():
    with pytest.raises(ValueError, match="weight_format must be one of 'auto', 'bf16', 'packed'"):
        Engine.from_pretrained(model_of("llama"), "cpu", weight_format="int8")


@pytest.mark.parametrize("where", KERNELS)
def test_packed_weights_can_move(where, monkeypatch):
    monkeypatch.setattr(matrices, "MOST_SPILLED", 0.2)
    with engine_on(where, awkward_model(CASES["llama-biases"]), weight_format="packed") as engine:
        expected, executor = engine.logits([3, 4, 5]), executor_of(engine)
        with torch.inference_mode():
            old, executor.memory = executor.memory, copy.deepcopy(executor.memory)
            assert any(len(matrix._spills) for matrix in old.operands.matrices.values())
            for matrix in old.operands.matrices.values():
                matrix._spills.fill_(255)
            executor._card.wait_for_current_stream()
            executor.bind()
        assert torch.equal(engine.logits([3, 4, 5]), expected)
