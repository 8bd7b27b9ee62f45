"""Speed through HTTP, beside the same engine called in process. Every timed answer is checked."""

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
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..engine import Completion, Engine, Sampling, Tokenizer
from ..engine.checkpoint import open_checkpoint
from ..engine.loading import choose_target, load
from ..runtime.card import require_kernels
from ..serve.settings import Settings
from .cases import Case
from .shapes import SHAPES, random_model

MANY = 16
SHAPE = "Llama-3.2-1B"
GROUPS = (f"served-{SHAPE}",)
PROMPT_TOKENS = 128
PREFIX_TOKENS = 2048
QUESTION_TOKENS = 16  # new in each request, after the prefix
CLIENTS = Path(__file__).with_name("serve_clients.py")
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}<|turn|>assistant:"
)
FIRST_WORD = 257  # after the special token and the single bytes


class Stream(NamedTuple):
    start: float
    first: float
    end: float
    cached_tokens: int


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    """Takes the baselines either way, since they also give the answers to check against."""
    require_kernels(device)
    executor = load(open_checkpoint(random_model(SHAPE, device)), choose_target(device))
    with Engine(executor, word_tokenizer(SHAPES[SHAPE]["vocab_size"])) as engine:
        del executor
        yield from measure(engine, group, new_tokens=512, samples=5)


def measure(engine: Engine, group: str, new_tokens: int, samples: int) -> list[Case]:
    from ..serve.server import serving

    def case(name: str, times: list[float], **baselines: list[float]) -> Case:
        median = statistics.median(times)
        return Case(
            group=group,
            name=name,
            seconds=median,
            spread=(max(times) - min(times)) / median,
            baselines={k.replace("_", " "): statistics.median(v) for k, v in baselines.items()},
            share_of_roof=None,
        )

    gc.freeze()  # as `rooftop serve` does
    try:
        with serving(engine, Settings(name=group)) as url:
            bench = Bench(engine, url, samples)
            (one, alone), (many, batch) = (bench.per_token(n, new_tokens) for n in (1, MANY))
            (ids, cold_ids), (chat, cold_chat) = map(bench.first_token, (False, True))
    finally:
        gc.unfreeze()
    return [
        case("token, 1 client", one, in_process=alone),
        case(f"token, {MANY} clients", many, in_process=batch, one_client=one),
        case("first token, cached ids", ids, uncached=cold_ids),
        case("first token, cached chat", chat, uncached=cold_chat),
    ]


class Bench:
    def __init__(self, engine: Engine, url: str, samples: int) -> None:
        self._engine, self._url, self._samples = engine, url, samples
        self._chance = random.Random(0)

    def per_token(self, clients: int, new_tokens: int) -> tuple[list[float], list[float]]:
        """Times whole rounds, in seconds a token: through HTTP, and in process."""
        prompts = [self._chat(self._words(PROMPT_TOKENS)) for _ in range(clients)]
        direct = []
        for _ in range(1 + self._samples):
            start = time.perf_counter()
            self._engine.generate_batch(prompts, _greedy(new_tokens))
            direct.append(time.perf_counter() - start)
        rounds = self._send([prompts] * (1 + self._samples), new_tokens)
        served = [max(s.end for s in each) - min(s.start for s in each) for each in rounds]
        tokens = clients * new_tokens
        return [t / tokens for t in served[1:]], [t / tokens for t in direct[1:]]

    def first_token(self, as_chat: bool) -> tuple[list[float], list[float]]:
        """Times the first token with the prefix in the cache, and with a new prefix."""
        prefixes = [self._words(PREFIX_TOKENS) for _ in range(self._samples)]
        asks = 5  # of each prefix: once cold, and then cached
        pairs = [(p, self._words(QUESTION_TOKENS)) for p in prefixes for _ in range(asks)]
        prompts = [self._chat(p, "system") + self._chat(q) if as_chat else p + q for p, q in pairs]
        rounds = self._send([[prompt] for prompt in prompts], new_tokens=8)
        times: tuple[list[float], list[float]] = [], []
        for number, (stream,) in enumerate(rounds):
            is_cold = number % asks == 0
            if (stream.cached_tokens < PREFIX_TOKENS) != is_cold:
                raise RuntimeError(f"request {number} found {stream.cached_tokens} tokens cached")
            times[is_cold].append(stream.first - stream.start)
        return times

    def _words(self, count: int) -> list[int]:
        return self._chance.choices(range(FIRST_WORD, self._engine.vocab_size), k=count)

    def _chat(self, words: list[int], role: str = "user") -> list[dict[str, str]]:
        assert self._engine.tokenizer is not None
        return [{"role": role, "content": self._engine.tokenizer.decode(words)}]

    def _send(self, rounds: list[list[Any]], new_tokens: int) -> list[list[Stream]]:
        options = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        reports = {"stream_options": {"include_usage": True}}

        def request(prompt: list[Any]) -> tuple[str, dict[str, Any]]:
            if isinstance(prompt[0], dict):
                return "/v1/chat/completions", {"messages": prompt, **options, **reports}
            return "/v1/completions", {"prompt": prompt, **options, **reports}

        plan = json.dumps({"url": self._url, "rounds": [list(map(request, r)) for r in rounds]})
        done = subprocess.run(
            [sys.executable, "-I", CLIENTS], input=plan, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"the clients failed: {done.stderr}")
        expected = {repr(p): self._alone(p, new_tokens) for p in _distinct(rounds)}
        return [
            [
                _checked(result, expected[repr(p)])
                for p, result in zip(prompts, results, strict=True)
            ]
            for prompts, results in zip(rounds, json.loads(done.stdout), strict=True)
        ]

    def _alone(self, prompt: list[Any], new_tokens: int) -> Completion:
        """Answers with a salt of its own, so that nothing comes from the cache."""
        return self._engine.generate(prompt, _greedy(new_tokens), cache_salt=secrets.token_hex())


def _greedy(new_tokens: int) -> Sampling:
    return Sampling(max_tokens=new_tokens, ignore_eos=True)


def _distinct(rounds: list[list[Any]]) -> list[Any]:
    return list({repr(prompt): prompt for prompts in rounds for prompt in prompts}.values())


def _checked(result: dict[str, Any], expected: Completion) -> Stream:
    *events, done = result["text"].strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    if done != "data: [DONE]" or any("error" in chunk for chunk in chunks):
        raise RuntimeError(f"a timed request failed: {result['text'][-300:]}")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    usage = chunks[-1]["usage"]
    text = "".join(c["delta"].get("content", "") if "delta" in c else c["text"] for c in choices)
    if (usage["completion_tokens"], text) != (len(expected.token_ids), expected.text):
        raise RuntimeError("a timed answer is not the one that its prompt gets alone and uncached")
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
