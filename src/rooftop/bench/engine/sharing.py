"""How long calls take while the engine shares its process and its card."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from ...engine import Engine, Sampling
from ..cases import Case
from ..shapes import random_model

Neighbour = Callable[[], Generator[object, None, None]]  # works for as long as it is iterated

SHAPE = "Qwen3-0.6B"
GROUP = f"{SHAPE}-shared"
CASES = (
    "first token, beside busy Python",
    "synchronize, beside a stream",
    "second engine, beside a stream",
)
CONTEXT, KV_TOKENS = 4096, 16384
PROMPT_TOKENS, STREAMED_TOKENS = 200, 4000
FIRST = Sampling(max_tokens=1, seed=0, logprobs=True)
REQUEST = Sampling(max_tokens=64, temperature=0.8, seed=3, ignore_eos=True, logprobs=True)
SAMPLES = 5
HEAD_START = 5  # a neighbour's steps
PATIENCE_SECONDS = 4  # then a neighbour stops, so that a starved call ends


def run(device: torch.device, names: Collection[str]) -> Iterator[Case]:
    if set(CASES).isdisjoint(names):
        return
    model = random_model(SHAPE, device)
    load = partial(Engine.from_pretrained, model, device, CONTEXT, KV_TOKENS, prefix_cache=False)
    with load(drafter="none") as engine, load(drafter="none") as other:
        yield from measure(engine, other, partial(torch.cuda.synchronize, device), names)


def measure(
    engine: Engine, other: Engine, synchronize: Callable[[], None], names: Collection[str] = CASES
) -> Iterator[Case]:
    prompt = random.Random(0).choices(range(engine.vocab_size), k=PROMPT_TOKENS)

    def busy() -> Generator[object, None, None]:
        while True:
            yield sum(i * i for i in range(2000))

    def stream() -> Generator[object, None, None]:
        while True:
            yield from engine.stream(prompt[:20], max_tokens=STREAMED_TOKENS, ignore_eos=True)

    pairs: list[tuple[Callable[[], object], Neighbour]] = [
        (partial(engine.generate, prompt, FIRST), busy),
        (synchronize, stream),
        (partial(other.generate, prompt, REQUEST), stream),
    ]
    for name, (call, neighbour) in zip(CASES, pairs, strict=True):
        if name in names:
            yield _case(name, call, neighbour)


def _case(name: str, call: Callable[[], object], neighbour: Neighbour) -> Case:
    expected = call()

    def timed() -> float:
        start = time.perf_counter()
        answer = call()
        seconds = time.perf_counter() - start
        if answer != expected:
            raise RuntimeError(f"{name}: the answer is not the one that the request gets alone")
        return seconds

    alone, times = statistics.median(timed() for _ in range(SAMPLES)), []
    for _ in range(SAMPLES):
        with _beside(neighbour):
            times.append(timed())
    median = statistics.median(times)
    return Case(
        group=GROUP,
        name=name,
        seconds=median,
        spread=(max(times) - min(times)) / median,
        baselines={"alone": alone},
        share_of_roof=None,
        note=f"at most {1e3 * max(times):.1f} ms",
    )


@contextlib.contextmanager
def _beside(neighbour: Neighbour) -> Iterator[None]:
    """Keeps a neighbour at work in a thread of its own, for the length of a block."""
    started, halt = threading.Event(), threading.Event()

    def work() -> None:
        with contextlib.closing(neighbour()) as steps:
            list(itertools.islice(steps, HEAD_START))
            started.set()
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not halt.is_set() and time.monotonic() < deadline:
                next(steps)

    with ThreadPoolExecutor(1) as threads:
        working = threads.submit(work)
        working.add_done_callback(lambda _: started.set())  # it may fail before it starts
        try:
            started.wait()
            yield
        finally:
            halt.set()
        working.result()
