import copy

import pytest
import torch

from rooftop.bench.engine import check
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


def test_the_benchmarks_check_can_fail():
    model, prompt = model_of("qwen2"), random_ids(9)
    with engine_on("float32", model) as engine:
        answer = engine.generate(prompt, max_tokens=6, ignore_eos=True).token_ids
        check(engine, model, prompt, [answer, answer])
        with pytest.raises(RuntimeError, match="not the greedy tokens"):
            check(engine, model, prompt, [answer, answer[::-1]])
        other = copy.deepcopy(model)
        other.model.layers[0].mlp.down_proj.weight.neg_()
        with pytest.raises(RuntimeError, match="differ from those of transformers"):
            check(engine, other, prompt, [answer])
