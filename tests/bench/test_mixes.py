"""The mixed checkpoints that the benchmark makes are held as it says, and match its judge."""

import copy

import pytest
import torch

from rooftop import Engine
from rooftop.bench.engine.mixes import MIXES, formats_of, mixed, round_weights
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.loading import load
from rooftop.engine.program import compile_program
from rooftop.engine.weights.binding import bind

from ..checkpoints import HYBRIDS, MORE_CASES, random_ids, random_model


@pytest.mark.parametrize(
    ("mix", "config", "names"),
    [
        ("mxfp4", MORE_CASES["gpt-oss"], {"mxfp4", "bf16"}),
        ("nvidia", HYBRIDS["qwen3.5"] | {"tie_word_embeddings": False}, {"nvfp4", "fp8", "bf16"}),
    ],
)
def test_a_mix(mix, config, names):
    model, ids = random_model(config), random_ids(20)
    checkpoint = open_checkpoint(model)
    program, published = compile_program(checkpoint.model), mixed(checkpoint, MIXES[mix])
    formats = formats_of(program, MIXES[mix])
    assert bind(published.model, published.parts())[1].formats == formats
    assert {format.name for format in formats.values()} == names
    round_weights(judge := copy.deepcopy(model), program, formats)
    with Engine(load(published, torch.device("cpu"), dtype=torch.float32), None) as engine:
        logits = engine.logits(ids)
    assert torch.allclose(logits, judge(torch.tensor([ids])).logits[0], atol=1e-3)
    assert not torch.allclose(logits, model(torch.tensor([ids])).logits[0], atol=1e-2)
