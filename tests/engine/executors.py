"""Engines on each of the executors, by name."""

import threading
import time

import torch

from rooftop import Engine
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.loading import choose_target, load
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program
from rooftop.engine.scheduler.pages import Capacity

from ..checkpoints import CASES, VOCABULARY
from ..emulator import KERNELS, EmulatedCard, SmallEmulatedCard

EVERYWHERE = ["torch", *KERNELS]

TARGETS = {
    "float32": lambda: torch.device("cpu"),
    "torch": lambda: choose_target("cpu"),
    "torch-on-gpu": lambda: torch.device("cuda", 0),
    "emulated": EmulatedCard,
    "small": SmallEmulatedCard,
    "gpu": lambda: choose_target("cuda"),
}


def engine_on(where, model, prefix_cache=False, adapter=None, **options):
    """Without the cache unless asked, since most tests compare two ways to compute one prompt."""
    checkpoint = open_checkpoint(model, adapter=adapter)
    dtype = torch.float32 if where == "float32" else torch.bfloat16
    executor = load(checkpoint, TARGETS[where](), dtype=dtype, **options)
    return Engine(executor, checkpoint.tokenizer, prefix_cache)


def executor_of(engine):
    """Once it is idle."""
    engine._worker.join()
    return engine._worker.executor


def free_pages(engine):
    """Those that nobody holds, cached or not."""
    engine._worker.join()
    return sorted([*engine._worker.pool.free, *engine._worker.pool.idle])


@torch.inference_mode()
def poison(engine):
    """Fills with NaN the KV pages, and the kernel's buffers that have no padding to keep zero."""
    executor = executor_of(engine)
    engine._worker.pool.forget()
    executor.cache.view(torch.uint8).fill_(255)
    for name, buffer in getattr(executor, "buffers", {}).items():
        if name in ("residual", "products", "gated", "span_parts", "logits", "tallies", "step"):
            buffer.fill_(255)
    if hasattr(executor, "prefill"):
        for name in ("residual", "scales", "products", "gated", "queries"):
            executor.prefill.buffers[name].fill_(255)
    if engine.device.type == "cuda":
        torch.cuda.synchronize()


class Ledger:
    """Stands in for the kernel where only the scheduling matters, and is as exact.

    A position's KV is a hash of the KV before it and its token, and the next token follows from
    that. So a page that is stale, missing or someone else's changes the answer. Like the kernel it
    runs on by itself up to each request's limit, unless it is interrupted.
    """

    name, device = "ledger", torch.device("cpu")

    def __init__(self, context=512, kv_tokens=4096, page_tokens=8, vocabulary=VOCABULARY):
        config = CASES["llama"] | {"vocab_size": vocabulary}
        self.program = compile_program(describe(config, {}))
        self.capacity, self.page_tokens = Capacity(context, kv_tokens), page_tokens
        self.cells = [None] * self.capacity.pages(page_tokens) * page_tokens
        self.chunk, self.version = 32, 0
        self.computed = 0  # positions, of all requests
        self.widest = 0  # batch
        self.script = None  # if set, the tokens of every answer
        self.before_step = lambda: None

    def update(self, weights):
        self.version += 1

    def run(self, requests, interrupted):
        self.widest = max(self.widest, len(requests))
        for request in requests:
            self._check_pages(request)
        while live := [r for r in requests if not r.finished and len(r.tokens) < r.limit]:
            self.before_step()
            for request in live:
                self._step(request)
            if interrupted():
                return

    def _cell(self, request, position):
        page, offset = divmod(position, self.page_tokens)
        return request.pages[page] * self.page_tokens + offset

    def _check_pages(self, request):
        state = self.version
        for position, token in enumerate(request.tokens[: request.position]):
            state = hash((state, token))
            assert self.cells[self._cell(request, position)] == state

    def _step(self, request):
        start, end = request.position, min(len(request.tokens), request.position + self.chunk)
        state = self.cells[self._cell(request, start - 1)] if start else self.version
        for position in range(start, end):
            state = hash((state, request.tokens[position]))
            self.cells[self._cell(request, position)] = state
        self.computed += end - start
        request.reach(end)
        if end == len(request.tokens):
            seed = request.seed if request.sampling.temperature else 0
            token = hash((state, seed)) % self.program.model.vocabulary
            if self.script is not None:
                token = self.script[end - request.prompt_length]
            request.append(token, -(state % 1000) / 64)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Brake:
    """Lets a `Ledger` take some steps, and then holds it until the block ends."""

    def __init__(self, executor, steps):
        self._executor, self._steps = executor, steps
        self.holds, self._released = threading.Event(), threading.Event()

    def __enter__(self):
        self._executor.before_step = self._before_step
        return self

    def __exit__(self, *exception):
        self._released.set()

    def _before_step(self):
        self._steps -= 1
        if self._steps < 0:
            self.holds.set()
            self._released.wait()
