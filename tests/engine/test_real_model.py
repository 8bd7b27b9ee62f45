"""SmolLM2-135M-Instruct."""

import itertools
import random
import threading

import pytest
import torch
import transformers

from rooftop import Engine, Sampling

from ..checkpoints import random_ids
from ..emulator import GPU
from .executors import engine_on, executor_of, widths_of
from .judge import Judge
from .test_penalties import FIELDS
from .test_same_bits import SAMPLINGS, alone

pytestmark = pytest.mark.network

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PASSAGE = """
A lighthouse keeper's day began at dusk. He climbed the stairs, trimmed the wicks, and wound the
clockwork that turned the lens; then he sat down to write the weather in the log. Ships knew
each light by its rhythm: two flashes every fifteen seconds meant one headland, and a single red
flash another. In fog the light was useless, so he rang a bell or started a steam horn,
sometimes for days.

def period(flashes, dark):
    return sum(flashes) + dark * len(flashes)

By 1900 there were thousands of such stations. Electricity, and later satellites, made most of
the keepers unnecessary, but the towers still stand, and sailors still count the seconds when
they see one. Pourquoi les phares sont-ils rayés ? Pour qu'on les reconnaisse de jour. 17 * 23 =
391, and 391 / 17 = 23. "Is it far?" she asked. "About four miles," he said, "if the wind
holds."
"""
LASTING = 170  # requests, whose three pages each do not fit the pool
POOL_TOKENS = 430 * 64


@pytest.fixture(scope="module")
def model(smollm):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm)


@pytest.fixture(scope="module")
def passage(smollm, model):
    ids = transformers.AutoTokenizer.from_pretrained(smollm).encode(PASSAGE)
    return ids, Judge(model, ids)


@pytest.mark.parametrize("where", ["float32", "torch", GPU])
def test_accuracy(smollm, passage, where):
    ids, judge = passage
    with engine_on(where, smollm) as engine:
        judge.check(where, engine.logits(ids))


@pytest.mark.parametrize("where", ["torch", GPU])
def test_a_six_layer_slice(smollm, where):
    """47 MB of the real weights, for machines that cannot be given the rest."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, num_hidden_layers=6)
    model.resize_token_embeddings(4096)
    model = model.to("cuda" if where == "gpu" else "cpu")
    ids = random_ids(600 if where == "gpu" else 200, vocabulary=4096)
    with engine_on(where, model) as engine:
        Judge(model, ids).check(where, engine.logits(ids))


def mixed_requests(text):
    """The first 256 fill a step, and some of them grow. The others are brief, and share stems."""
    chance, options = random.Random(0), [*FIELDS, *SAMPLINGS]
    for number in range(2000):
        rest = text[chance.randrange(150) :]
        if number < LASTING:
            prompt = [number, *rest[: 59 + number % 4]]  # so that no two share a page
            end = {"max_tokens": 84, "ignore_eos": True}
        elif number < 256:
            prompt, end = rest[: 1 + number % 4], {"max_tokens": 30, "ignore_eos": True}
        else:
            prompt = text[: chance.choice([0, 0, 0, 70, 200])] + rest[: chance.randint(1, 20)]
            end = {"max_tokens": chance.randint(1, 6)}
        yield prompt, Sampling(seed=number, logprobs=True, **end, **chance.choice(options))


def check_against_solo_runs(engine, prompts, samplings, expected):
    """Sends all the requests at once, and cancels some while they wait or run."""
    executor, has_all, widths = executor_of(engine), threading.Event(), widths_of(engine)

    def run(work, *more, run=executor.run):
        has_all.wait(60)
        return run(work, *more)

    executor.run, chance, cancelled = run, random.Random(1), {*range(5, LASTING, 20)}
    generations = [engine.submit([p], s) for p, s in zip(prompts, samplings, strict=True)]
    has_all.set()
    for number in cancelled:
        list(itertools.islice(generations[number], 12))  # by when all 256 have started
        generations[number].cancel()
    for number, (generation, solo) in enumerate(zip(generations, expected, strict=True)):
        if number % 7 == 0 and (ahead := number + chance.randint(1, 300)) < len(prompts):
            generations[ahead].cancel()
            cancelled.add(ahead)
        pieces = list(generation)
        if number not in cancelled:
            assert [token for piece in pieces for token in piece.token_ids] == solo.token_ids
            assert [value for piece in pieces for value in piece.logprobs] == solo.logprobs
    assert max(widths) == 256
    assert engine.stats().preemptions > 0


@pytest.mark.gpu
def test_mixed_requests_with_cancels_on_a_small_pool_get_their_solo_answers(smollm):
    with engine_on("gpu", smollm, max_context=512) as roomy:
        prompts, samplings = zip(*mixed_requests(roomy.encode(PASSAGE)), strict=True)
        expected = alone(roomy, prompts, samplings)
    with engine_on(
        "gpu", smollm, prefix_cache=True, max_context=512, kv_tokens=POOL_TOKENS
    ) as engine:
        check_against_solo_runs(engine, prompts, samplings, expected)


def test_it_answers_sensibly(smollm):
    with Engine.from_pretrained(smollm) as engine:
        answer = engine.generate(QUESTION, max_tokens=60)
        assert answer.text.startswith("The capital of France is Paris")
        assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", 2)
        assert engine.generate("1, 2, 3, 4,", stop="7").text == " 5, 6, "
        stopped = engine.generate(QUESTION, stop="<|im_end|>", ignore_eos=True, seed=answer.seed)
        assert stopped == answer


def test_a_loaded_model_brings_its_tokenizer_and_is_left_unchanged(model):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with Engine.from_pretrained(model) as engine:
        assert "Paris" in engine.generate(QUESTION, max_tokens=10).text
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
