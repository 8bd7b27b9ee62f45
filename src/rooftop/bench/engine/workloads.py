"""The requests that are timed, and how. Any engine can take them, and all get the same ones."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from ...engine import Sampling
from ..cases import Case

PROMPT_TOKENS = TIMED_TOKENS = 128
LONG_PROMPT = 8192
CONTEXT = LONG_PROMPT + 2 * TIMED_TOKENS
WARMING_TOKENS = 3
ENOUGH_SECONDS = 2  # of two or more runs
BATCHES = 1, 16, 64, 256
BATCHES_BETWEEN = 8, 17, 32, 33, 65, 128, 129, 192  # where a change of path or tile would show
GREEDY = Sampling(ignore_eos=True)
TOP_P = Sampling(ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)


@dataclass(frozen=True)
class Step:
    batch: int
    sampling: Sampling = GREEDY
    prompt: int = PROMPT_TOKENS


@dataclass(frozen=True)
class FirstToken:
    prompt: int


@dataclass(frozen=True)
class Rollout:
    """Each request is a seeded sample at temperature 1, with two lengths drawn from a range."""

    requests: int = 256
    shortest: int = 100
    longest: int = 1000

    @property
    def prompt(self) -> int:
        return self.longest


Workload = Step | FirstToken | Rollout

NARROW: dict[str, Workload] = {
    **{f"batch {size}": Step(size) for size in (1, 8, 16)},
    "top-p": Step(1, TOP_P),
    f"context {LONG_PROMPT}": Step(1, prompt=LONG_PROMPT),
    **{f"first token of {length}": FirstToken(length) for length in (128, 2048)},
}
WIDE: dict[str, Workload] = {
    **{f"batch {size}": Step(size) for size in BATCHES},
    **{f"first token of {length}": FirstToken(length) for length in (128, 2048, LONG_PROMPT)},
    "token of a rollout": Rollout(),
    **{f"batch {size}": Step(size) for size in BATCHES_BETWEEN},
}


class Answer(Protocol):
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def logprobs(self) -> list[float] | None: ...


Generate = Callable[[list[list[int]], list[Sampling]], Sequence[Answer]]


class Run(NamedTuple):
    """A run is one timed call."""

    prompts: list[list[int]]
    samplings: list[Sampling]
    answers: Sequence[Answer]
    seconds: float


class Result(NamedTuple):
    workload: Workload
    case: Case
    run: Run  # whose answers can be checked
    differs_alone: bool = False


class Timer:
    """Times an engine's `generate`, which must not cache prefixes."""

    def __init__(
        self, generate: Generate, vocabulary: int, group: str, repeats: int | None = None
    ) -> None:
        self._generate, self._vocabulary, self._repeats = generate, vocabulary, repeats
        self._case = partial(Case, group=group, baselines={}, share_of_roof=None)
        self._steps: dict[Step, float] = {}

    def measure(self, workloads: Mapping[str, Workload]) -> Iterator[Result]:
        for name, workload in workloads.items():
            self.warm(workload)
            match workload:
                case Step():
                    yield self._step(name, workload)
                case FirstToken():
                    yield self._first_token(name, workload)
                case Rollout():
                    yield self._rollout(name, workload)

    def warm(self, workload: Workload) -> None:
        """Meets the kernels and the graphs that are made on first use."""
        if isinstance(workload, Rollout):
            prompts, samplings = self.requests(replace(workload, requests=16), "warm")
            self._run(prompts, [replace(s, max_tokens=2 + n % 4) for n, s in enumerate(samplings)])
        else:
            step = workload if isinstance(workload, Step) else Step(1, prompt=workload.prompt)
            self._runs(step, WARMING_TOKENS, most=1)

    def _step(self, name: str, step: Step) -> Result:
        short, long = (self._runs(step, 1 + more, self._repeats or 3) for more in (0, TIMED_TOKENS))
        seconds = self._steps[step] = (_least(long) - _least(short)) / TIMED_TOKENS
        case = self._case(name=name, seconds=seconds, spread=_spread(long))
        return Result(step, replace(case, baselines=self._earlier_steps(step)), long[0])

    def _earlier_steps(self, step: Step) -> dict[str, float]:
        """Compares a step with the line between its neighbours, or else with a single sequence."""
        times = {size: self._steps[Step(size)] for size in BATCHES if Step(size) in self._steps}
        low = max((size for size in times if size < step.batch), default=None)
        high = min((size for size in times if size > step.batch), default=None)
        if low and high:
            slope = (times[high] - times[low]) / (high - low)
            return {f"line from {low} to {high}": times[low] + slope * (step.batch - low)}
        return {"batch 1": times[1]} if 1 in times and step != Step(1) else {}

    def _first_token(self, name: str, first: FirstToken) -> Result:
        runs = self._runs(Step(1, prompt=first.prompt), 1, self._repeats or 5)
        case = self._case(name=name, seconds=_least(runs), spread=_spread(runs))
        return Result(first, case, runs[0])

    def _rollout(self, name: str, rollout: Rollout) -> Result:
        whole, middle = self._run(*self.requests(rollout, "rollout")), rollout.requests // 2
        solo = self._run([whole.prompts[middle]], [whole.samplings[middle]])
        (alone,), together = solo.answers, whole.answers[middle]
        differs = (alone.token_ids, alone.logprobs) != (together.token_ids, together.logprobs)
        rate = sum(len(answer.token_ids) for answer in whole.answers) / whole.seconds
        note = f"{rate:,.0f} tokens/s, {'not ' * differs}the same alone"
        case = self._case(name=name, seconds=1 / rate, spread=0, note=note)
        return Result(rollout, case, solo, differs)

    def requests(self, rollout: Rollout, label: str) -> tuple[list[list[int]], list[Sampling]]:
        """Gives the one in the middle, which is repeated alone, a short answer with log-probs."""
        length = partial(random.Random(0).randint, rollout.shortest, rollout.longest)
        prompts, samplings, middle = [], [], rollout.requests // 2
        for seed in range(rollout.requests):
            prompts.append(self._prompt(length(), label, seed))
            samplings.append(replace(GREEDY, temperature=1, seed=seed, max_tokens=length()))
        samplings[middle] = replace(samplings[middle], max_tokens=rollout.shortest, logprobs=True)
        return prompts, samplings

    def _runs(self, step: Step, tokens: int, most: int) -> list[Run]:
        """Runs a batch up to `most` times, each on fresh prompts."""
        samplings, runs = [replace(step.sampling, max_tokens=tokens)] * step.batch, list[Run]()
        while len(runs) < most and (len(runs) < 2 or sum(r.seconds for r in runs) < ENOUGH_SECONDS):
            label = step.batch, step.prompt, tokens, len(runs)
            prompts = [self._prompt(step.prompt, *label, number) for number in range(step.batch)]
            runs.append(self._run(prompts, samplings))
        return runs

    def _run(self, prompts: list[list[int]], samplings: list[Sampling]) -> Run:
        start = time.perf_counter()
        answers = self._generate(prompts, samplings)
        seconds = time.perf_counter() - start
        if [len(a.token_ids) for a in answers] != [s.max_tokens for s in samplings]:
            raise RuntimeError("a timed answer is not as long as was asked")
        return Run(prompts, samplings, answers, seconds)

    def _prompt(self, length: int, *label: object) -> list[int]:
        return random.Random(repr(label)).choices(range(self._vocabulary), k=length)


def _least(runs: list[Run]) -> float:
    return min(run.seconds for run in runs)


def _spread(runs: list[Run]) -> float:
    return max(run.seconds for run in runs) / _least(runs) - 1
