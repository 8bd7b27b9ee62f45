"""Drafts change no token and no log-prob, whichever of them is wrong."""

import random
from dataclasses import replace

import pytest

from rooftop import Engine, Launch, Sampling
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.cuda.decode.structs import FORCED, Drafting
from rooftop.engine.cuda.sampler import masks
from rooftop.engine.loading import load
from rooftop.engine.reference.drafting import look_up

from ..checkpoints import CASES, VOCABULARY, model_of, random_ids, random_model
from ..emulator import GPU, KERNELS, SLOW_KERNELS, on_kernels
from ..serve.servers import tokenizer_with
from .executors import TARGETS, engine_on, executor_of, poison
from .test_hybrids import SMALL, model_for
from .test_masks import until_a_miss
from .test_same_bits import SAMPLINGS

BASE = Sampling(max_tokens=10, temperature=1, seed=0, logprobs=True, ignore_eos=True)


def scripted(engine, prompts, answers, wrong=(), drafts=15, **launch):
    """From now on the drafts are these answers, but for the tokens at the places in `wrong`."""

    def script(setup):
        answer = answers[prompts.index(list(setup.prompt))].token_ids
        spoilt = [(token + (at in wrong)) % VOCABULARY for at, token in enumerate(answer)]
        return [*setup.prompt, *spoilt, *[1] * setup.sampling.max_tokens]

    executor_of(engine).configure(Launch(drafts=drafts, **launch), script)
    return engine


def plainly(engine, prompts, samplings):
    """With one step between two plans there is no room for a draft."""
    executor_of(engine).configure(Launch(steps=1))
    answers = engine.generate_batch(prompts, samplings)
    assert not any(answer.drafted_tokens for answer in answers)
    return answers


def rounds_of(length, wrong, most):
    """Yields the tokens known, drafted and accepted in each step after a sequence's first."""
    at = 1
    while at < length:
        count = min(most, length - at - 1)
        right = next((ahead for ahead in range(count) if at + ahead in wrong), count)
        yield at, count, right
        at += right + 1


@pytest.mark.parametrize("where", KERNELS)
def test_each_row_in_turn_is_wrong(where):
    """The answer crosses the end of a page."""
    prompt, sampling = random_ids(56), replace(BASE, max_tokens=17, top_logprobs=2)
    with engine_on(where, model_of("llama")) as engine:
        expected = engine.generate(prompt, sampling)
    with engine_on(where, model_of("llama"), drafter="lookup") as engine:
        for wrong in ({row} for row in range(1, 17)):
            poison(scripted(engine, [prompt], [expected], wrong))
            done = engine.generate(prompt, sampling)
            assert done == expected, wrong
            _, drafted, accepted = map(sum, zip(*rounds_of(17, wrong, 15), strict=True))
            assert (done.drafted_tokens, done.accepted_tokens) == (drafted, accepted)


@pytest.mark.parametrize("where", KERNELS)
def test_every_sampling_option_sees_the_drafts_before_its_row(where):
    """With few allowed tokens, drafts repeat each other, and so the penalties matter."""
    few = {"allowed_token_ids": [5, 6, 7, 8], "top_logprobs": 3, "logprobs_mode": "processed"}
    fields = [
        *SAMPLINGS[2:],
        {"temperature": 0},
        few | {"frequency_penalty": 0.7, "presence_penalty": 0.4},
        few | {"repetition_penalty": 1.9, "temperature": 0, "logit_bias": {5: 1.5}},
        few | {"min_tokens": 6, "stop_token_ids": [5], "logit_bias": {5: 50}},
    ]
    prompts = [random_ids(3, seed) for seed in range(len(fields))]
    samplings = [replace(BASE, seed=seed, **each) for seed, each in enumerate(fields)]
    with engine_on(where, model_of("llama"), drafter="lookup") as engine:
        expected = plainly(engine, prompts, samplings)
        poison(scripted(engine, prompts, expected, {8}))
        alone = list(map(engine.generate, prompts, samplings))
        assert alone == engine.generate_batch(prompts, samplings) == expected
    assert all(done.accepted_tokens >= 5 for done in alone)
    assert alone[-1].finish_reason == "stop"


def speaking_engine(where, model=None, drafter="lookup", **options):
    checkpoint = open_checkpoint(model or model_of("llama"), drafter=drafter)
    return Engine(load(checkpoint, TARGETS[where](), **options), tokenizer_with(), False)


@pytest.mark.parametrize("where", KERNELS)
def test_no_token_runs_past_an_end_a_stop_string_or_a_limit(where):
    prompt, letters = random_ids(5), tokenizer_with().encode("abcdefghijklmnopqrstuvwxyz", False)
    sampling = replace(BASE, temperature=100, allowed_token_ids=letters)
    with speaking_engine(where, max_context=15) as engine:
        (whole,) = plainly(engine, [prompt], sampling)
        endings = [
            {"stop_token_ids": [whole.token_ids[4]]},
            {"stop": whole.text[3:6]},
            *({"max_tokens": count} for count in (1, 2, 3, 100)),
        ]
        samplings = [replace(sampling, **each) for each in endings]
        expected = plainly(engine, [prompt] * len(endings), samplings)
        assert [len(done.token_ids) for done in expected] == [5, 6, 1, 2, 3, 10]
        for steps in None, 4:
            scripted(engine, [prompt], [whole], steps=steps)
            assert [engine.generate(prompt, each) for each in samplings] == expected
        pieces = list(engine.stream(prompt, sampling))
    assert [piece.token_ids for piece in pieces] == [[token] for token in whole.token_ids]
    assert sum(piece.accepted_tokens for piece in pieces) == 6  # in runs of 4, 4 and 2


@pytest.mark.parametrize(
    ("where", "case", "length"),
    [
        *on_kernels([("qwen3-wide-heads", 380), ("mistral-window", 140)]),
        *on_kernels([(case, 520) for case in ("gpt-oss", "gemma4-e2b", "olmoe")], SLOW_KERNELS),
        *on_kernels([(case, 1532) for case in ("llama3", "qwen3", "wide-hybrid")], [GPU]),
        pytest.param("small", "qwen3", 250, marks=SMALL.marks),
    ],
)
def test_rows_that_share_their_reading_of_the_kv(where, case, length):
    """The drafts cross the end of a span. With few blocks, bundles pay even for short contexts."""
    prompts, launch = [random_ids(length), random_ids(9, 1)], {"blocks": 2 if length < 999 else 9}
    with engine_on(where, model_of(case), drafter="lookup", prefix_cache=True) as engine:
        expected = plainly(engine, prompts, BASE)
        scripted(engine, prompts, expected, {6}, **launch)
        assert engine.generate_batch(prompts, BASE) == expected
        assert engine.generate(prompts[0], BASE) == expected[0]
        assert bundled_phases(scripted(engine, prompts, expected, **launch), prompts[0])


def bundled_phases(engine, prompt):
    """A launch's counter shows how often its blocks have waited to fold."""
    executor, seen = executor_of(engine), []
    copy = executor._mailbox.read_back

    def read_back():
        seen.append(executor._mailbox.buffers["arrivals"][128:132].any().item())
        copy()

    executor._mailbox.read_back = read_back
    engine.generate(prompt, BASE)
    executor_of(engine)
    return any(seen)


@pytest.mark.parametrize("where", KERNELS)
def test_recurrent_states_take_only_accepted_drafts(where):
    prompts = [random_ids(26), random_ids(2, 1)]
    with engine_on(where, model_for(where)) as engine:
        expected = engine.generate_batch(prompts, BASE)
        later = prompts[0] + expected[0].token_ids
        follow_up = engine.generate(later, BASE, max_tokens=2)
    with engine_on(where, model_for(where), drafter="lookup", prefix_cache=True) as engine:
        for wrong, drafts in ({1, 4}, 15), ({2, 3}, 3), ({7}, 15):
            poison(scripted(engine, prompts, expected, wrong, drafts))
            answers = engine.generate_batch(prompts, BASE)
            assert answers == expected
            assert all(0 < done.accepted_tokens < done.drafted_tokens for done in answers)
        executor_of(engine).configure(Launch())
        again = engine.generate(later, BASE, max_tokens=2)
    assert (again, again.cached_tokens > 0) == (follow_up, True)


@pytest.mark.parametrize("where", KERNELS)
def test_rejected_drafts_reach_neither_the_cache_nor_a_preempted_sequence(where):
    """Pages have 16 positions, and the pool is too small for both answers."""
    prompts, sampling = [random_ids(13), random_ids(14, 1)], replace(BASE, max_tokens=22)
    options = {"drafter": "lookup", "prefix_cache": True, "kv_tokens": 64}
    with engine_on(where, model_of("qwen3-wide-heads"), **options) as engine:
        expected = plainly(engine, prompts, sampling)
        poison(scripted(engine, prompts, expected, {2, 3, 11, 18}, steps=5))
        before = engine.stats().preemptions
        assert engine.generate_batch(prompts, sampling) == expected
        assert engine.stats().preemptions > before
        executor_of(engine).configure(Launch())
        rest = engine.generate(prompts[1] + expected[1].token_ids[:20], sampling, max_tokens=2)
    assert (rest.cached_tokens, rest.logprobs) == (32, expected[1].logprobs[20:])


@pytest.mark.parametrize("where", KERNELS)
def test_nan_in_a_rejected_row_is_no_error(where):
    prompt, model = random_ids(5), random_model(CASES["llama"] | {"tie_word_embeddings": False})
    with engine_on(where, model, drafter="lookup") as engine:
        (expected,) = plainly(engine, [prompt], BASE)
        table = model.model.embed_tokens.weight.detach().clone()
        table[(expected.token_ids[3] + 1) % VOCABULARY] = float("nan")
        engine.update_weights({"model.embed_tokens.weight": table})
        assert scripted(engine, [prompt], [expected], {3}).generate(prompt, BASE) == expected


@pytest.mark.parametrize(("where", "is_recurrent"), on_kernels([False, True]))
def test_a_grammar_masks_each_row_and_sees_no_rejected_draft(where, is_recurrent, before_masks):
    """A wrong digit is allowed, and a wrong hyphen is not."""
    prompts = [[7, 8, 7], [9]]
    samplings = [replace(BASE, regex="([0-8]{2}-){3}", ignore_eos=False), BASE]
    with speaking_engine(where, model_for(where) if is_recurrent else None) as engine:
        expected = plainly(engine, prompts, samplings)
        for wrong in {3}, {5}:
            poison(scripted(engine, prompts, expected, wrong))
            assert engine.generate(prompts[0], samplings[0]) == expected[0]
        before_masks.append(until_a_miss(engine, random.Random(3)))
        assert engine.generate_batch(prompts, samplings) == expected
        assert engine.stats().late_masks


@pytest.mark.parametrize("where", KERNELS)
def test_text_that_a_grammar_forces_is_a_draft(where):
    sampling = replace(BASE, regex="[0-9]abcdefghijkl[0-9]", ignore_eos=False, max_tokens=20)
    with speaking_engine(where) as engine:
        (expected,) = plainly(engine, [[7]], sampling)
        executor_of(engine).configure(Launch(drafts=15))
        done = engine.generate([7], sampling)
    assert (done, done.finish_reason) == (expected, "stop")
    assert done.accepted_tokens >= 9


@pytest.mark.parametrize("where", KERNELS)
def test_a_right_draft_without_its_mask_does_not_count(where, monkeypatch):
    sampling = replace(BASE, regex="[0-9]{4}", ignore_eos=False)
    monkeypatch.setattr(masks.Desk, "_answer_drafts", lambda desk: False)
    with speaking_engine(where) as engine:
        (expected,) = plainly(engine, [[7]], sampling)
        done = scripted(engine, [[7]], [expected], drafts=2).generate([7], sampling)
    assert (done, done.accepted_tokens, done.drafted_tokens > 0) == (expected, 0, True)


def replayed(prompt, answer, most):
    at, drafted, accepted = 1, 0, 0
    while at < len(answer):
        drafts = look_up(prompt + answer[:at], min(most, len(answer) - at - 1))
        right = next((n for n, token in enumerate(drafts) if token != answer[at + n]), len(drafts))
        at, drafted, accepted = at + right + 1, drafted + len(drafts), accepted + right
    return drafted, accepted


@pytest.mark.parametrize("where", KERNELS)
def test_lookup_follows_its_rule_after_passes_steps_and_cache_hits(where):
    """Three tokens make matches of every length."""
    chance = random.Random(0)
    sampling = replace(BASE, allowed_token_ids=[5, 6, 7], max_tokens=12, temperature=0.05)
    prompts = [chance.choices([5, 6, 7], k=length) for length in (1, 20, 150)]
    prompts += [prompts[-1], prompts[-1][:140] * 2]
    options = {"drafter": "lookup", "prefix_cache": True, "launch": Launch(drafts=4)}
    with engine_on(where, model_of("llama"), **options) as engine:
        poison(engine)
        answers = [engine.generate(each, sampling, seed=n) for n, each in enumerate(prompts)]
    counts = [(done.drafted_tokens, done.accepted_tokens) for done in answers]
    assert counts == [
        replayed(p, done.token_ids, 4) for p, done in zip(prompts, answers, strict=True)
    ]
    assert [done.cached_tokens for done in answers] == [0, 0, 0, 128, 128]
    assert 0 < sum(done.accepted_tokens for done in answers) < sum(n for n, _ in counts)


def forecast_of(engine):
    return Drafting.from_buffer_copy(executor_of(engine).kernel.forecast.cpu().numpy())


@pytest.mark.parametrize("where", KERNELS)
def test_real_tokens_get_rows_first(where):
    prompts = [[5, 5, 5]] * 16
    sampling = replace(BASE, allowed_token_ids=[5], max_tokens=4)
    with engine_on(where, model_of("llama"), drafter="lookup", launch=Launch(drafts=15)) as engine:
        assert not any(done.drafted_tokens for done in engine.generate_batch(prompts, sampling))
        counts = [done.accepted_tokens for done in engine.generate_batch(prompts[:8], sampling)]
    assert counts == [2] * 8  # one in each of two steps


@pytest.mark.parametrize("where", KERNELS)
def test_the_engine_drafts_only_while_its_guesses_are_right(where):
    prompt, sampling = [5, 5, 5], replace(BASE, max_tokens=40)
    with engine_on(where, model_of("llama"), drafter="lookup") as engine:
        repeating = engine.generate(prompt, sampling, allowed_token_ids=[5])
        assert repeating.accepted_tokens >= 25
        executor_of(engine).configure(Launch(), lambda setup: [5] * 43)
        wasted = [engine.generate(prompt, sampling, seed=n).drafted_tokens for n in range(4)]
        forecast = forecast_of(engine)
    assert wasted[0] > 4 * wasted[-1]
    assert forecast.hits[FORCED] < 0.1 * forecast.tries[FORCED]  # as which a script counts
