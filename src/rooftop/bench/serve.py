"""Speed through HTTP, beside the same engine called in process. Every timed answer is checked."""

import contextlib
import gc
import itertools
import json
import random
import secrets
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..engine import Completion, Engine, Sampling, Tokenizer
from ..engine.checkpoint import open_checkpoint
from ..engine.loading import choose_target, load
from ..runtime.card import require_kernels
from ..serve.settings import Settings
from .cases import Case
from .shapes import random_model

SHAPE, CROWDED_SHAPE = "Llama-3.2-1B", "Llama-3.1-8B"
GROUPS = f"served-{SHAPE}", f"served-{CROWDED_SHAPE}"
MANY, CONSTRAINED_CROWD, CROWD = 16, 64, 256  # clients
CROWD_KV_TOKENS = CROWD * 768
NEW_TOKENS, WARMING_TOKENS = 512, 16
PROMPT_TOKENS = 128
PREFIX_TOKENS = 2048
QUESTION_TOKENS = 16  # new in each request, after the prefix
CLIENTS = Path(__file__).with_name("serve_clients.py")
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}<|turn|>assistant:"
)
END_TOKEN, FIRST_WORD = 0, 257  # with the single bytes between them
# With these a random model closes a string after a few words, and does not idle in blank space.
BIASES = {'"': 11, "\t": -100, "\r": -100, "\n": -100}
RECORD = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "status": {"enum": ["active", "invited", "suspended"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "score": {"type": "number"},
    "verified": {"type": "boolean"},
    "notes": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
CLOSED = {"type": "object", "required": list(RECORD), "additionalProperties": False}
# It asks for so many records that no answer ends early.
SCHEMA = {"type": "array", "items": {**CLOSED, "properties": RECORD}, "minItems": NEW_TOKENS}


class Stream(NamedTuple):
    start: float
    first: float
    end: float
    cached_tokens: int


class Round(NamedTuple):
    streams: list[Stream]
    cpu: float  # seconds, of all the clients

    @property
    def seconds(self) -> float:
        return max(s.end for s in self.streams) - min(s.start for s in self.streams)


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    """Takes the baselines either way, since they also give the answers to check against."""
    require_kernels(device)
    shape = group.removeprefix("served-")
    is_crowded = shape == CROWDED_SHAPE
    with engine_of(shape, device) as engine:
        if is_crowded:
            yield measure_crowd(engine, group, CROWD, NEW_TOKENS)
        else:
            yield from measure(engine, group, NEW_TOKENS, samples=3)
        for clients in (1, CONSTRAINED_CROWD) if is_crowded else (1,):
            yield measure_schema(engine, group, clients, NEW_TOKENS, samples=3)


def engine_of(shape: str, device: torch.device) -> Engine:
    model, is_crowded = random_model(shape, device), shape == CROWDED_SHAPE
    model.config.eos_token_id = model.generation_config.eos_token_id = END_TOKEN
    pool = CROWD_KV_TOKENS if is_crowded else None
    executor = load(open_checkpoint(model), choose_target(device), max_context=4096, kv_tokens=pool)
    return Engine(executor, word_tokenizer(model.config.vocab_size), prefix_cache=not is_crowded)


def measure(engine: Engine, group: str, new_tokens: int, samples: int) -> Iterator[Case]:
    with _served(engine, group, samples) as bench:
        yield (one := bench.per_token(1, new_tokens))
        many = bench.per_token(MANY, new_tokens)
        yield replace(many, baselines=many.baselines | {"one client": one.seconds})
        yield from map(bench.first_token, (False, True))


def measure_crowd(engine: Engine, group: str, clients: int, new_tokens: int) -> Case:
    """Takes a single round, which lasts seconds."""
    with _served(engine, group, samples=1) as bench:
        return bench.per_token(clients, new_tokens)


def measure_schema(engine: Engine, group: str, clients: int, new_tokens: int, samples: int) -> Case:
    with _served(engine, group, samples) as bench:
        return bench.under_schema(clients, new_tokens)


@contextlib.contextmanager
def _served(engine: Engine, group: str, samples: int) -> Iterator["Bench"]:
    from ..serve.server import serving

    gc.freeze()  # as `rooftop serve` does
    try:
        with serving(engine, Settings(name=group)) as url:
            yield Bench(engine, url, group, samples)
    finally:
        gc.unfreeze()


class Bench:
    def __init__(self, engine: Engine, url: str, group: str, samples: int) -> None:
        self._engine, self._url, self._group, self._samples = engine, url, group, samples
        self._chance = random.Random(0)

    def per_token(self, clients: int, new_tokens: int) -> Case:
        """Times whole rounds over all their new tokens: through HTTP, and in process."""
        prompts = [self._chat(self._words(PROMPT_TOKENS)) for _ in range(clients)]
        tokens, direct = clients * new_tokens, []
        self._engine.generate_batch(prompts, _greedy(WARMING_TOKENS))
        for _ in range(self._samples):
            start = time.perf_counter()
            answers = self._engine.generate_batch(prompts, _greedy(new_tokens))
            direct.append((time.perf_counter() - start) / tokens)
        if self._alone(prompts[-1], new_tokens).token_ids != answers[-1].token_ids:
            raise RuntimeError("a timed answer is not the one that its prompt gets alone")
        plan = [(prompts, WARMING_TOKENS)] + [(prompts, new_tokens)] * self._samples
        rounds = [_checked(result, answers) for result in self._send(plan)[1:]]
        case = self._case(
            _name(clients), [r.seconds / tokens for r in rounds], "in process", direct
        )
        share, busy = (
            case.baselines["in process"] / case.seconds,
            max(r.cpu / r.seconds for r in rounds),
        )
        rate = f"{1 / case.seconds:,.0f} tokens/s, {share:.1%} of the rate in process"
        return replace(case, note=f"{rate}; the clients took {busy:.0%} of a core")

    def under_schema(self, clients: int, new_tokens: int) -> Case:
        """Times such rounds at temperature 1, with the schema and with no constraint."""
        engine, tokens = self._engine, clients * new_tokens
        prompts = [self._chat(self._words(PROMPT_TOKENS)) for _ in range(clients)]
        biases = {engine.encode(letter)[0]: bias for letter, bias in BIASES.items()}
        free: dict[str, Any] = {"ignore_eos": True}
        held: dict[str, Any] = {"json_schema": SCHEMA, "logit_bias": biases}
        times = []
        for fields in (free, held):
            fields["temperature"] = 1
            seeded = [Sampling(max_tokens=new_tokens, seed=n, **fields) for n in range(clients)]
            answers = engine.generate_batch(prompts, seeded)
            late_before = engine.stats().late_masks
            results = self._send([(prompts, new_tokens)] * self._samples, fields)
            times.append([_checked(result, answers).seconds / tokens for result in results])
        late = engine.stats().late_masks - late_before
        case = self._case(f"{_name(clients)}, JSON schema", times[1], "no schema", times[0])
        longer = case.seconds / case.baselines["no schema"] - 1
        wasted = late / (late + self._samples * tokens)
        return replace(case, note=f"{longer:+.1%}; late masks wasted {wasted:.2%} of the steps")

    def first_token(self, as_chat: bool) -> Case:
        """Times the first token with the prefix in the cache, and with a new prefix."""
        prefixes = [self._words(PREFIX_TOKENS) for _ in range(self._samples)]
        asks, new_tokens = 5, 8  # of each prefix: once cold, and then cached
        pairs = [(p, self._words(QUESTION_TOKENS)) for p in prefixes for _ in range(asks)]
        prompts = [self._chat(p, "system") + self._chat(q) if as_chat else p + q for p, q in pairs]
        results = self._send([([prompt], new_tokens) for prompt in prompts])
        cached, cold = times = list[float](), list[float]()
        for number, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
            (stream,) = _checked(result, [self._alone(prompt, new_tokens)]).streams
            is_cold = number % asks == 0
            if (stream.cached_tokens < PREFIX_TOKENS) != is_cold:
                raise RuntimeError(f"request {number} found {stream.cached_tokens} tokens cached")
            times[is_cold].append(stream.first - stream.start)
        name = f"first token, cached {'chat' if as_chat else 'ids'}"
        return self._case(name, cached, "uncached", cold)

    def _case(self, name: str, times: list[float], baseline: str, its_times: list[float]) -> Case:
        median = statistics.median(times)
        return Case(
            group=self._group,
            name=name,
            seconds=median,
            spread=(max(times) - min(times)) / median,
            baselines={baseline: statistics.median(its_times)},
            share_of_roof=None,
        )

    def _words(self, count: int) -> list[int]:
        return self._chance.choices(range(FIRST_WORD, self._engine.vocab_size), k=count)

    def _chat(self, words: list[int], role: str = "user") -> list[dict[str, str]]:
        assert self._engine.tokenizer is not None
        return [{"role": role, "content": self._engine.tokenizer.decode(words)}]

    def _send(
        self, rounds: list[tuple[list[Any], int]], fields: dict[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Sends rounds, each of some prompts and the length of their answers."""
        options = {**(fields or {"temperature": 0, "ignore_eos": True}), "stream": True}
        reports = {"stream_options": {"include_usage": True}}

        def request(seed: int, prompt: list[Any], new_tokens: int) -> tuple[str, dict[str, Any]]:
            body = {"max_tokens": new_tokens, "seed": seed, **options, **reports}
            if isinstance(prompt[0], dict):
                return "/v1/chat/completions", {"messages": prompt, **body}
            return "/v1/completions", {"prompt": prompt, **body}

        requests = [
            [request(*each, length) for each in enumerate(batch)] for batch, length in rounds
        ]
        plan = json.dumps({"url": self._url, "rounds": requests})
        done = subprocess.run(
            [sys.executable, "-I", CLIENTS], input=plan, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"the clients failed: {done.stderr}")
        return list(json.loads(done.stdout))

    def _alone(self, prompt: list[Any], new_tokens: int) -> Completion:
        """Answers with a salt of its own, so that nothing comes from the cache."""
        return self._engine.generate(prompt, _greedy(new_tokens), cache_salt=secrets.token_hex())


def _name(clients: int) -> str:
    return f"token, {clients} client{'s' * (clients > 1)}"


def _greedy(new_tokens: int) -> Sampling:
    return Sampling(max_tokens=new_tokens, ignore_eos=True)


def _checked(result: dict[str, Any], expected: list[Completion]) -> Round:
    pairs = zip(result["streams"], expected, strict=True)
    return Round(list(itertools.starmap(_checked_stream, pairs)), result["cpu"])


def _checked_stream(result: dict[str, Any], expected: Completion) -> Stream:
    *events, done = result["text"].strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    if done != "data: [DONE]" or any("error" in chunk for chunk in chunks):
        raise RuntimeError(f"a timed request failed: {result['text'][-300:]}")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    usage = chunks[-1]["usage"]
    text = "".join(c["delta"].get("content", "") if "delta" in c else c["text"] for c in choices)
    if (usage["completion_tokens"], text) != (len(expected.token_ids), expected.text):
        raise RuntimeError("a timed answer is not the one that its prompt gets in process")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Stream(result["start"], result["first"], result["end"], cached)


def word_tokenizer(vocabulary: int) -> Tokenizer:
    """Makes a byte-level BPE like Llama 3's, whose ids past the bytes are a space and letters."""
    import tokenizers
    import transformers

    bytes_as_letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    letters = itertools.islice(itertools.chain.from_iterable(spellings), vocabulary - FIRST_WORD)
    words = ["Ġ" + "".join(each) for each in letters]
    ids = {piece: number for number, piece in enumerate(["<|turn|>", *bytes_as_letters, *words])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [(w[:-1], w[-1]) for w in words]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|turn|>"])
    return Tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
    )
