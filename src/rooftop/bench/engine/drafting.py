"""What drafts cost and gain. Each case is timed beside an engine without a drafter.

Random weights say nothing about acceptance. So a learned drafter runs in full, and then the right
tokens take the place of its guesses. A round's time, in plain steps, is its break-even in tokens.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...engine import Completion, Engine, Launch, Sampling
from ...engine.checkpoint import Checkpoint, open_checkpoint
from ...engine.cuda.executor import KernelExecutor
from ...engine.loading import load
from ...engine.models import Drafter, Model, describe
from ...engine.models.drafters import describe_block_drafter, describe_head
from ...engine.options import WeightFormat
from ...engine.program import compile_program
from ...engine.weights.binding import Parts
from ...runtime.card import Card
from ..cases import Case
from ..shapes import NAMED_SHAPES
from .workloads import LONG_PROMPT, PROMPT_TOKENS

GROUP = "drafts"
ROUNDS, REPEATS = 32, 3
SAMPLED = Sampling(temperature=1, seed=0, ignore_eos=True)  # or else random weights would loop
QWEN3_8B = NAMED_SHAPES["Qwen3-0.6B"] | {"num_hidden_layers": 36, "hidden_size": 4096}
QWEN3_8B |= {"num_attention_heads": 32, "intermediate_size": 12288, "tie_word_embeddings": False}
DSPARK = QWEN3_8B | {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "block_size": 7}
DSPARK |= {"target_layer_ids": [1, 9, 17, 25, 33], "markov_rank": 256, "mask_token_id": 151669}

REWRITE = "SmolLM2 rewrites a file"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FILE = """\
import json
from pathlib import Path


def load_orders(path):
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def total_price(order, tax_rate=0.2):
    net = sum(item["price"] * item["quantity"] for item in order["items"])
    discount = net * order.get("discount", 0)
    return round((net - discount) * (1 + tax_rate), 2)


def best_customers(orders, count=3):
    spent = {}
    for order in orders:
        name = order["customer"]
        spent[name] = spent.get(name, 0) + total_price(order)
    return sorted(spent, key=spent.get, reverse=True)[:count]


if __name__ == "__main__":
    for name in best_customers(load_orders("orders.jsonl")):
        print(name)
"""
REQUEST = f"Rewrite this file with a tax rate of 0.25.\n\n```python\n{FILE}```"


def _lookup(model: Model) -> Drafter:
    return Drafter()


def _dspark(model: Model) -> Drafter:
    return describe_block_drafter(DSPARK, model, ())


class Trial(NamedTuple):
    config: Mapping[str, Any]
    drafter: Callable[[Model], Drafter]
    drafts: int = 0  # that are right in each round; 0: the engine decides, and has little to gain
    prompt: int = PROMPT_TOKENS
    batch: int = 1
    format: WeightFormat = "auto"


TRIALS = {
    "15 drafts at 8192": Trial(NAMED_SHAPES["Llama-3.1-8B"], _lookup, 15, LONG_PROMPT),
    "7 drafts of DSpark": Trial(QWEN3_8B, _dspark, 7),
    "3 drafts of a head": Trial(NAMED_SHAPES["Qwen3.5-27B"], describe_head, 3, format="fp8"),
    "idle lookup": Trial(NAMED_SHAPES["Qwen3-0.6B"], _lookup),
    "idle lookup at 8192": Trial(NAMED_SHAPES["Qwen3-0.6B"], _lookup, prompt=LONG_PROMPT),
    "idle lookup for 8": Trial(NAMED_SHAPES["Qwen3-0.6B"], _lookup, batch=8),
    "idle lookup with experts": Trial(NAMED_SHAPES["OLMoE-1B-7B"], _lookup),
    "idle head for 64": Trial(NAMED_SHAPES["Qwen3.5-0.8B"], describe_head, batch=64),
}
CASES = (*TRIALS, REWRITE)


def run(card: Card, names: Collection[str]) -> Iterator[Case]:
    yield from (measure(name, trial, card) for name, trial in TRIALS.items() if name in names)
    if REWRITE in names:
        yield rewrite(open_checkpoint(SMOLLM[0], revision=SMOLLM[1]), card)


def measure(name: str, trial: Trial, card: Card, rounds: int = ROUNDS) -> Case:
    model = describe(trial.config, {})
    prompts = torch.randint(model.vocabulary, (trial.batch, trial.prompt), generator=_seeded("cpu"))
    sampling = replace(SAMPLED, max_tokens=1 + rounds * (1 + trial.drafts if trial.drafts else 4))

    def timed(model: Model, script: list[int]) -> tuple[float, list[Completion]]:
        checkpoint = Checkpoint(model, None, {}, None, partial(_random_parts, model, card))
        context = trial.prompt + (sampling.max_tokens or 0)
        executor = load(checkpoint, card, context, trial.batch * (context + 64), None, trial.format)
        if script and isinstance(executor, KernelExecutor):
            executor.configure(Launch(drafts=trial.drafts), lambda setup: [*setup.prompt, *script])
        with Engine(executor, None, prefix_cache=False) as engine:
            return _decoding_seconds(engine, prompts.tolist(), sampling)

    plain, expected = timed(model, [])
    script = expected[0].token_ids if trial.drafts else []
    seconds, answers = timed(replace(model, drafter=trial.drafter(model)), script)
    if trial.drafts and answers[0].accepted_tokens != rounds * trial.drafts:
        raise RuntimeError("some rounds did not have all of their drafts")
    return _case(name, seconds * (1 + trial.drafts), plain, answers, expected)


def rewrite(checkpoint: Checkpoint, card: Card) -> Case:
    prompt, results = [{"role": "user", "content": REQUEST}], []
    for drafter in None, Drafter():
        executor = load(replace(checkpoint, model=replace(checkpoint.model, drafter=drafter)), card)
        with Engine(executor, checkpoint.tokenizer, prefix_cache=False) as engine:
            sampling = Sampling(max_tokens=400, seed=0)
            results.append(_decoding_seconds(engine, [engine.encode(prompt)], sampling))
    (plain, expected), (seconds, answers) = results
    return _case(REWRITE, seconds, plain, answers, expected)


def _decoding_seconds(
    engine: Engine, prompts: list[list[int]], sampling: Sampling
) -> tuple[float, list[Completion]]:
    """Returns the time of each token after the first, and the answers."""
    least = []
    for most in 1, sampling.max_tokens:
        seconds = []
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            answers = engine.generate_batch(prompts, sampling, max_tokens=most, progress=False)
            seconds.append(time.perf_counter() - start)
        least.append(min(seconds[1:]))
    return (least[1] - least[0]) / (len(answers[0].token_ids) - 1), answers


def _case(
    name: str, seconds: float, plain: float, answers: list[Completion], expected: list[Completion]
) -> Case:
    if answers != expected:
        raise RuntimeError(f"the drafts of {name!r} have changed an answer")
    accepted = sum(answer.accepted_tokens for answer in answers)
    drafted = sum(answer.drafted_tokens for answer in answers)
    return Case(
        group=GROUP,
        name=name,
        seconds=seconds,
        spread=0,
        baselines={"plain step": plain},
        share_of_roof=None,
        note=f"{accepted} of {drafted} drafts accepted",
    )


def _random_parts(model: Model, card: Card) -> Parts:
    """The model's come first, so they are the same with any drafter."""
    device, generator, parts = card.device, _seeded(card.device), Parts()
    for spec in compile_program(model).tensors():
        tensor = parts[spec.name] = torch.empty(spec.shape, dtype=torch.bfloat16, device=device)
        if len(spec.shape) > 1:
            tensor.normal_(0, 0.02, generator=generator)
        else:
            tensor.fill_(1 - spec.offset)
    return parts


def _seeded(device: str | torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)
