"""How long an engine takes to give the card back and to take it again, and what it keeps."""

import time
from collections.abc import Callable, Iterator

import torch

from ...engine import Engine, Sampling
from ..cases import Case

CASES = "sleep", "wake"
ROUNDS = 2  # after the first, which pins the host's memory
CHECKED = Sampling(max_tokens=4, logprobs=True, seed=0)


def free_bytes(device: torch.device) -> int:
    """Asks the driver, so that loaded kernels and graphs count too."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def measure(engine: Engine, group: str, free_before: int) -> Iterator[Case]:
    """`free_before` is what `free_bytes` gave before the engine was loaded."""
    prompts = [[token] * 9 for token in range(32)]
    expected = engine.generate_batch(prompts, CHECKED)
    sleeps, wakes, held = [], [], 0
    for _ in range(1 + ROUNDS):
        sleeps.append(_seconds(engine.sleep))
        held = max(held, free_before - torch.cuda.mem_get_info(engine.device)[0])
        wakes.append(_seconds(engine.wake))
    if engine.generate_batch(prompts, CHECKED) != expected:
        raise RuntimeError("the answers after waking are not those from before")
    notes = f"{sleeps[0]:.1f} s the first time; holds {held / 1e6:.0f} MB", ""
    for name, seconds, note in zip(CASES, (max(sleeps[1:]), max(wakes)), notes, strict=True):
        yield Case(
            group=group,
            name=name,
            seconds=seconds,
            spread=0,
            baselines={},
            share_of_roof=None,
            note=note,
        )


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
