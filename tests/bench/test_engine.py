import copy
from dataclasses import replace

import pytest
import torch

from rooftop.bench.engine import GREEDY, TOP_P, check
from rooftop.bench.graph_baseline import GreedyDecoder

from ..checkpoints import model_of, random_ids
from ..engine.executors import engine_on


@pytest.mark.parametrize("case", ["llama3", "qwen3"])
def test_the_graph_baseline_computes_the_model(case):
    model, ids = model_of(case), random_ids(40)
    decoder, picks = GreedyDecoder(model, 64, compiled=False), []
    for position, token in enumerate(ids):
        decoder.token.fill_(token)
        decoder.position.fill_(position)
        decoder.step()
        picks.append(decoder.token.item())
    assert picks == model(torch.tensor([ids])).logits[0].argmax(-1).tolist()


@pytest.mark.parametrize("sampling", [GREEDY, replace(TOP_P, top_p=0.2)], ids=["greedy", "top-p"])
def test_the_benchmarks_check_can_fail(sampling):
    model, prompt = model_of("qwen2"), random_ids(9)
    key = tuple(prompt), sampling
    with engine_on("float32", model) as engine:
        answer = engine.generate(prompt, sampling, max_tokens=6).token_ids
        check(engine, model, {key: [answer[:1], answer]})
        with pytest.raises(RuntimeError, match="different tokens"):
            check(engine, model, {key: [answer, answer[::-1]]})
        with pytest.raises(RuntimeError, match="not what the engine's own logits allow"):
            check(engine, model, {key: [answer[::-1]]})
        other = copy.deepcopy(model)
        other.model.layers[0].mlp.down_proj.weight.neg_()
        with pytest.raises(RuntimeError, match="differ from those of transformers"):
            check(engine, other, {key: [answer]})
