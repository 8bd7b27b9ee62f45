"""A wrong learned drafter is only slow, so equal answers prove nothing. Its logits are judged."""

import bisect
import contextlib
import copy
import functools
import json
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from rooftop import Engine, Launch
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.loading import load
from rooftop.engine.models import Drafter, DraftHead
from rooftop.engine.reference.drafting import guess

from ..checkpoints import CASES, HYBRIDS, VOCABULARY, model_of, random_ids, random_model
from ..drafters import Block, Head
from ..emulator import GPU, KERNELS, SLOW_KERNELS, EmulatedCard, needs_emulator, on_kernels
from .executors import engine_on, executor_of, poison
from .judge import BF16_LIMIT, errors, median_token_errors, to_dtype
from .test_checkpoint import edit_tensors
from .test_drafts import BASE, plainly, rounds_of, scripted, speaking_engine
from .test_hybrids import SMALL, brief_model
from .test_masks import until_a_miss

DRAFTS = 3
ROUNDING = 0.1  # of a logit
WINDOWS = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 21}
DRAFTERS = {
    "head": lambda: Head(brief_model()),
    "sparse-head": lambda: Head(random_model(HYBRIDS["qwen3.5-moe"])),
    # These share the model's pages, have their own beside a Llama's, and slide.
    "z-lab": lambda: Block(three_layers("qwen3", head_dim=32), "z-lab", [1, 2], 16),
    "speculators": lambda: Block(three_layers("llama"), "speculators", [2, 0], 5, markov_rank=24),
    "deepspec": lambda: Block(brief_model(), "deepspec", [1], 7, markov_rank=8, **WINDOWS),
}
QUICK, OTHERS = ["head", "z-lab", "speculators"], ["sparse-head", "deepspec"]
EVERY = [*on_kernels(QUICK), *on_kernels(OTHERS, SLOW_KERNELS)]


def three_layers(case, **changes):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    return random_model(CASES[case] | heads | changes)


@functools.cache
def drafter_of(name):
    return DRAFTERS[name]().requires_grad_(False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a drafter's model, and what to ask for."""
    return functools.cache(lambda name: drafter_of(name).save(tmp_path_factory.mktemp(name)))


def drafting_engine(where, saved, name, **options):
    model, drafter = saved(name)
    return engine_on(where, model, drafter=drafter, **options)


def last_logits(engine, drafter):
    """The drafter's latest step has left them for a single sequence."""
    scratch = executor_of(engine).memory.step_buffers["draft_scratch"]
    rows = getattr(drafter, "rows", 1)
    return scratch.view(torch.float32).view(16, -1)[:rows, : len(drafter.ids)].cpu().clone()


def judged(drafter, questions, **fault):
    if isinstance(drafter, Head):
        return torch.stack([drafter.logits(*each, **fault) for each in questions])
    return torch.cat([drafter.block_logits(tokens, **fault) for tokens, _ in questions])


@pytest.mark.parametrize(
    ("where", "name"),
    [*EVERY, pytest.param("small", "deepspec", marks=[*SMALL.marks, pytest.mark.slow])],
)
def test_logits_meet_the_rule_after_passes_steps_and_rejections(where, name, saved):
    """A page ends at 16 or 64, and a span at 128 or 512. The blocks reach past the context."""
    drafter, questions, ours = drafter_of(name), [], []
    lengths = [(3, 3, ()), (13, 9, {2}), (28, 7, {1}), (58, 11, {3, 5}), (122, 5, ())]
    lengths += [(4 + n, 3 + n % 3, ()) for n in range(9) if isinstance(drafter, Head)]
    with drafting_engine(where, saved, name, max_context=128) as engine:
        for length, new, wrong in lengths:
            prompt, sampling = random_ids(length, length), replace(BASE, max_tokens=new)
            executor_of(engine).configure(Launch(steps=1))
            answer = engine.generate(prompt, sampling)
            poison(scripted(engine, [prompt], [answer], wrong, DRAFTS))
            assert engine.generate(prompt, sampling) == answer
            at, count, _ = [each for each in rounds_of(new, wrong, DRAFTS) if each[1]][-1]
            questions.append(
                (prompt + answer.token_ids[:at], answer.token_ids[at : at + count - 1])
            )
            ours.append(last_logits(engine, drafter))
    measure = median_token_errors if "sparse" in name else errors
    truth = judged(drafter, questions)
    allowed = measure(judged(to_dtype(copy.deepcopy(drafter), torch.bfloat16), questions), truth)

    def ratio(truth):
        return max(a / b for a, b in zip(measure(torch.cat(ours), truth), allowed, strict=True))

    assert ratio(truth) <= BF16_LIMIT
    for fault in ["shift"] if isinstance(drafter, Head) else ["tap_shift", "position_shift"]:
        assert ratio(judged(drafter, questions, **{fault: 1})) > BF16_LIMIT, fault


def replayed(drafter, prompt, answer, sampling, ids):
    """Lists the counts of drafted and accepted tokens. A near tie may go either way."""
    tokens = answer.token_ids

    def verdicts(at, ahead):
        logits = drafter.logits(prompt + tokens[:at], tokens[at : at + ahead])
        right, position = tokens[at + ahead], len(prompt) + at + ahead
        nudged = (logits + nudge * (ids == right) for nudge in (-ROUNDING, ROUNDING))
        return {guess(each, ids, sampling, answer.seed, position) == right for each in nudged}

    @functools.cache
    def counts_from(at):
        if at == len(tokens):
            return {(0, 0)}
        count, counts = min(DRAFTS, len(tokens) - at - 1), set()
        for right in range(count + 1):
            possible = verdicts(at, right) if right < count else {False}
            if False in possible:
                counts |= {(count + a, right + b) for a, b in counts_from(at + right + 1)}
            if True not in possible:
                break
        return counts

    return counts_from(1)


def counts_of(answer):
    return answer.drafted_tokens, answer.accepted_tokens


@pytest.mark.parametrize(("where", "name"), EVERY)
def test_guesses_are_accepted_as_the_judge_says_whatever_the_way_there(where, name, saved):
    """At this temperature the shared noise makes many of the guesses right."""
    drafter, sampling = drafter_of(name), replace(BASE, temperature=3, max_tokens=14)
    prompts = [random_ids(74), random_ids(5, 1), random_ids(33, 2)]
    with engine_on(where, saved(name)[0]) as engine:
        expected = engine.generate_batch(prompts, sampling)
    options = {"prefix_cache": True, "launch": Launch(drafts=DRAFTS, chunk=24)}
    with drafting_engine(where, saved, name, **options) as engine:
        poison(engine)
        alone = [engine.generate(prompt, sampling) for prompt in prompts[:2]]
        executor_of(engine).configure(Launch(drafts=DRAFTS))
        together = engine.generate_batch(prompts, sampling)
    assert (alone, together) == (expected[:2], expected)
    assert list(map(counts_of, alone)) == list(map(counts_of, together[:2]))
    assert together[0].cached_tokens >= 64
    for prompt, answer in zip(prompts, together, strict=True):
        assert counts_of(answer) in replayed(drafter, prompt, answer, sampling, drafter.ids)
    assert counts_of(alone[0]) not in replayed(
        drafter, prompts[0], alone[0], sampling, drafter.ids + 1
    )


@pytest.mark.parametrize(("where", "name"), on_kernels(["head", "speculators"]))
def test_wide_steps_keep_the_drafters_kv_and_sleep_its_weights(where, name, saved):
    drafter, sampling = drafter_of(name), replace(BASE, temperature=3, max_tokens=7)
    prompt = random_ids(62)
    with drafting_engine(
        where, saved, name, prefix_cache=True, launch=Launch(drafts=DRAFTS)
    ) as engine:
        engine.sleep(discard=True)
        engine.update_weights(drafter.target.state_dict())
        engine.wake()
        poison(engine)
        executor_of(engine).narrow_rows = 0
        prompt += engine.generate(prompt, sampling, max_tokens=11).token_ids
        executor_of(engine).narrow_rows = 16
        answer = engine.generate(prompt, sampling)
    assert answer.cached_tokens >= 48
    assert counts_of(answer) in replayed(drafter, prompt, answer, sampling, drafter.ids)
    assert answer.accepted_tokens


@pytest.mark.parametrize("where", KERNELS)
def test_a_head_that_gives_nan_is_no_error_and_soon_costs_nothing(where, saved):
    prompt, sampling = random_ids(5), replace(BASE, temperature=3, max_tokens=20)
    with drafting_engine(where, saved, "head") as engine:
        expected = engine.generate(prompt, sampling)
    with drafting_engine(where, saved, "head") as engine:  # which has yet to learn what drafts cost
        engine.update_weights({"mtp.norm.weight": torch.full((72,), torch.nan)})
        answers = [engine.generate(prompt, sampling) for _ in range(4)]
    assert answers == [expected] * 4
    assert expected.accepted_tokens > answers[0].accepted_tokens == 0
    assert 2 * answers[-1].drafted_tokens < answers[0].drafted_tokens


@pytest.mark.parametrize(("where", "name"), on_kernels(["head", "speculators"]))
def test_short_runs_and_short_launches_hold_whole_rounds(where, name, saved):
    """A run has room for as many tokens as it has steps. A launch may be out of time at once."""
    prompts, sampling = [random_ids(5), random_ids(6, 1)], replace(BASE, max_tokens=14)
    with drafting_engine(where, saved, name) as engine:
        expected = plainly(engine, prompts, sampling)
        for steps, slice_ns in (6, 1 << 60), (None, 1):
            scripted(engine, prompts, expected, drafts=DRAFTS, steps=steps)
            executor_of(engine).kernel.arguments.slice_ns = slice_ns
            answers = engine.generate_batch(prompts, sampling)
            assert answers == expected
            assert all(answer.accepted_tokens >= 6 for answer in answers)


@pytest.mark.parametrize("where", KERNELS)
def test_a_heads_tensors_are_never_lacking(where, saved, monkeypatch):
    def broken():
        yield "mtp.norm.weight", torch.ones(72)
        yield "model.layers.0.input_layernorm.weight", torch.ones(72)
        raise OSError("a shard is gone")

    monkeypatch.setattr("rooftop.engine.updates.GROUP_BYTES", 1)
    with drafting_engine(where, saved, "head") as engine:
        with pytest.raises(OSError, match="shard"):
            engine.update_weights(broken())
        assert len(engine.generate([5], BASE, max_tokens=2).token_ids) == 2


@pytest.mark.parametrize(("where", "narrow_rows"), on_kernels([16, 0]))
def test_a_step_taken_again_gives_the_head_the_same_kv(where, narrow_rows, saved, before_masks):
    sampling, caches = replace(BASE, regex="[0-9]{5}", ignore_eos=False), []
    with speaking_engine(where, *saved("head"), launch=Launch(steps=1)) as engine:
        executor_of(engine).narrow_rows = narrow_rows
        for _ in range(2):
            poison(engine)
            late = engine.stats().late_masks
            engine.generate([7, 8, 7], sampling)
            caches.append(executor_of(engine).memory.kv.of(2).clone())
            before_masks.append(until_a_miss(engine, random.Random(1)))
        assert engine.stats().late_masks > late
    assert torch.equal(*caches)


def bound_drafter(folder, drafter):
    with engine_on("emulated", folder, drafter=drafter) as engine:
        return type(executor_of(engine).program.model.drafter)


@needs_emulator
def test_auto_takes_the_head_only_if_the_checkpoint_has_a_whole_one(tmp_path, caplog):
    drafter_of("head").save(tmp_path)
    assert [bound_drafter(tmp_path, each) for each in ("auto", "lookup")] == [DraftHead, Drafter]
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if ".fc." not in n})
    assert bound_drafter(tmp_path, "auto") is Drafter
    assert "lookup alone" in caplog.text
    with pytest.raises(ValueError, match=r"lacks tensors.*mtp\.fc\.weight"):
        bound_drafter(tmp_path, "mtp")
    caplog.clear()
    assert (
        bound_drafter(brief_model(), "auto") is bound_drafter(model_of("llama"), "auto") is Drafter
    )
    assert set(caplog.messages) == {"Converting float32 weights to bfloat16."}


@needs_emulator
def test_a_head_that_nobody_asked_for_stops_no_load(tmp_path, monkeypatch, caplog):
    """Here it cannot be read, and there it does not fit."""
    model = drafter_of("head").save(tmp_path)[0]
    checkpoint = open_checkpoint(model, drafter="auto")
    unreadable = replace(checkpoint.with_head, parts=mock.Mock(side_effect=ValueError("no scale")))
    executor = load(replace(checkpoint, with_head=unreadable), EmulatedCard(), 64, 64)
    assert (type(executor.program.model.drafter), "no scale" in caplog.text) == (Drafter, True)

    def fits(room):
        monkeypatch.setattr(EmulatedCard, "free_bytes", lambda card: room)
        with contextlib.suppress(torch.OutOfMemoryError, ValueError):
            return load(checkpoint, EmulatedCard(), 64, 64, max_sequences=1)

    least = bisect.bisect(range(1 << 30), False, key=lambda room: bool(fits(room)))
    assert type(fits(least).program.model.drafter) is Drafter
    assert type(fits(2 * least).program.model.drafter) is DraftHead


@needs_emulator
def test_a_head_that_is_not_there_takes_nothing_from_the_pool():
    def capacity(drafter):
        return load(open_checkpoint(brief_model(), drafter=drafter), EmulatedCard()).capacity

    assert capacity("auto") == capacity("lookup")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"architectures": ["LlamaForCausalLMEagle3"]},
            "kind.*Eagle3.*only plain DFlash and DSpark",
        ),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2"),
        ({"speculators_model_type": "eagle3"}, "kind 'eagle3'"),
        ({"projector_type": "domino"}, "projector_type = 'domino'"),
        ({"markov_rank": 4, "markov_head_type": "rnn"}, "markov_head_type = 'rnn'"),
        ({"hidden_size": 128}, "made for a model whose hidden_size is 128, and this one's is 64"),
        ({"vocab_size": 400}, "made for a model whose vocab_size is 400"),
        ({"num_target_layers": 36}, "made for a model whose num_hidden_layers is 36"),
        ({"dflash_config": {"target_layer_ids": [0, 2], "mask_token_id": 1}}, r"after \[1, 3\]"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, "the drafter's mask_token_id.*missing"),
        ({"block_size": 32}, "the drafter's block_size must be at most 16"),
        ({"draft_vocab_size": 100}, "needs lm_head and d2t"),
        ({"num_hidden_layers": 1, "layer_types": None}, r"does not use: drafter\.layers\.1"),
    ],
)
def test_other_drafters_are_refused_by_name(change, message, tmp_path):
    drafter = drafter_of("z-lab")
    model, folder = drafter.save(tmp_path)
    (folder / "config.json").write_text(json.dumps(drafter.config() | change))
    with pytest.raises(ValueError, match=message):
        bound_drafter(model, folder)


def test_bad_requests_for_a_drafter(tmp_path, saved):
    with pytest.raises(ValueError, match="needs a model that ships a draft head"):
        bound_drafter(model_of("llama"), "mtp")
    with pytest.raises(ValueError, match="one of 'auto', 'lookup', 'mtp', 'none', not 'ngram'"):
        bound_drafter(model_of("llama"), "ngram")
    with pytest.raises(TypeError, match="drafter must be"):
        bound_drafter(model_of("llama"), None)
    with pytest.raises(ValueError, match="gates other than SiLU"):
        bound_drafter(model_of("gemma3"), saved("z-lab")[1])
    model, folder = drafter_of("speculators").save(tmp_path)
    edit_tensors(folder, lambda tensors: tensors | {"d2t": tensors["d2t"] + VOCABULARY // 2})
    with pytest.raises(ValueError, match="d2t must hold whole numbers that lead into"):
        bound_drafter(model, folder)


def test_the_pytorch_executor_says_that_it_does_not_draft(caplog):
    for drafter, is_said in ("auto", False), ("lookup", True):
        with Engine.from_pretrained(model_of("llama"), "cpu", drafter=drafter) as engine:
            assert (
                engine.generate([5, 5, 5], allowed_token_ids=[5], max_tokens=5).drafted_tokens == 0
            )
        assert ("does not draft" in caplog.text) == is_said
    with pytest.raises(ValueError, match="not 'lokup'"):
        Engine.from_pretrained(model_of("llama"), "cpu", drafter="lokup")


@pytest.mark.parametrize("where", [GPU])
@pytest.mark.network
def test_a_drafter_trained_on_smollm_is_accepted_as_the_judge_says(where, smollm, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    drafter = Block(model.requires_grad_(False), "z-lab", [2, 15, 27], DRAFTS + 1)
    sampling = replace(BASE, temperature=0.7, max_tokens=24)
    with engine_on(where, smollm) as engine:
        prompt = engine.encode("A lighthouse keeper's day began at dusk. He")
        expected = engine.generate(prompt, sampling)
    drafter.learn(prompt + expected.token_ids, len(prompt), steps=80)
    _, folder = drafter.save(tmp_path)
    with engine_on(where, smollm, drafter=folder, launch=Launch(drafts=DRAFTS)) as engine:
        answer = engine.generate(prompt, sampling)
    assert answer == expected
    assert counts_of(answer) in replayed(drafter, prompt, answer, sampling, drafter.ids)
    assert answer.accepted_tokens >= 8
