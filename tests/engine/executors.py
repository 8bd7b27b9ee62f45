"""Engines on each of the executors, by name."""

import math
import threading
import time

import torch

from rooftop import Engine
from rooftop.engine.capacity import Capacity, states_for
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.executor import PROMISED, Progress, Samples, Stop
from rooftop.engine.loading import choose_target, load
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program

from ..checkpoints import CASES, VOCABULARY
from ..emulator import KERNELS, EmulatedCard, SmallEmulatedCard
from ..emulator.lagging import LaggingCard

EVERYWHERE = ["torch", *KERNELS]

TARGETS = {
    "float32": lambda: torch.device("cpu"),
    "torch": lambda: choose_target("cpu"),
    "torch-on-gpu": lambda: torch.device("cuda", 0),
    "emulated": EmulatedCard,
    "lagging": LaggingCard,
    "small": SmallEmulatedCard,
    "gpu": lambda: choose_target("cuda"),
}


def engine_on(where, model, prefix_cache=False, adapter=None, drafter="none", **options):
    """Without the cache unless asked, since most tests compare two ways to compute one prompt."""
    checkpoint = open_checkpoint(model, adapter=adapter, drafter=drafter)
    dtype = torch.float32 if where == "float32" else torch.bfloat16
    executor = load(checkpoint, TARGETS[where](), dtype=dtype, **options)
    return Engine(executor, checkpoint.tokenizer, prefix_cache)


def executor_of(engine):
    """Once it is idle."""
    engine._worker.join()
    return engine._worker.executor


def widths_of(engine):
    """Lists how many sequences have work in each plan from now on."""
    policy, widths = engine._worker.policy, []

    def work(chunk, work=policy.work):
        widths.append(len(planned := work(chunk)))
        return planned

    policy.work = work
    return widths


def free_pages(engine):
    """Lists those that nobody holds, cached or not."""
    engine._worker.join()
    return sorted(page for pool in engine._worker.cache.pools for page in (*pool.free, *pool.idle))


# These have padding that must stay zero, or count from zero.
KEEP_THEIR_ZEROS = ("attended", "layer_embeddings", "span_tickets", "sum_squares", "taps")
KEEP_THEIR_ZEROS += ("twin_normed",)


@torch.inference_mode()
def poison(engine):
    """Fills the KV pages and the scratch buffers with NaN. Each cache group gets other pages."""
    executor = executor_of(engine)
    engine._worker.cache.forget()
    for number, pool in enumerate(engine._worker.cache.pools):
        pool.free.sort(reverse=number == 0)
    for layer in layers_of(engine):
        layer.fill_(255)
    if memory := getattr(executor, "memory", None):
        for name, buffer in (*memory.step_buffers.items(), *memory.pass_buffers.items()):
            if name.split()[0] not in KEEP_THEIR_ZEROS:
                buffer.fill_(255)
    if engine.device.type == "cuda":
        torch.cuda.synchronize()


def layers_of(engine):
    """Lists the bytes of each layer's KV pages."""
    executor = executor_of(engine)
    return list(getattr(executor, "memory", executor).kv.layers.values())


def cache_of(engine):
    """Copies the KV pages."""
    return torch.cat(layers_of(engine))


class Ledger:
    """Stands in for the kernel where only the scheduling matters, and is as exact.

    A position's KV is a hash of the KV before it and its token, and the next token follows from
    that. So a page that is stale, missing or someone else's changes the answer. Like the kernel it
    runs on by itself up to each sequence's limit, unless it is told to stop. Any other
    fields of a `Capacity` may be given too.
    """

    name, device = "ledger", torch.device("cpu")
    late_masks = 0

    def __init__(
        self,
        context=512,
        kv_tokens=4096,
        page_tokens=8,
        vocabulary=VOCABULARY,
        sequences=16,
        config=CASES["llama"],
        **fields,
    ):
        self.program = compile_program(describe(config | {"vocab_size": vocabulary}, {}))
        if self.program.model.recurrence:
            fields.setdefault("states", states_for(sequences))
        self.states = []  # each is the hash that the KV has at the same position
        self.capacity = Capacity(context, kv_tokens, sequences, **fields)
        self.page_tokens, self.cells = page_tokens, [[] for _ in self.program.caches]
        self.memory_pages = math.inf  # of each cache group, beyond which it cannot grow
        self.grow(self.capacity.first_room(self.program, page_tokens))
        self.chunk, self.version = 32, 0
        self.computed = 0  # positions, of all requests
        self.widest = 0  # batch
        self.script = None  # if set, the tokens of every answer
        self.before_step = lambda: None

    def grow(self, room):
        self._slots = {}  # the setup of each, and its tokens so far
        if max(room.pages) > self.memory_pages:
            return False
        self.room = room
        self.states += [None] * (room.states - len(self.states))
        for cells, pages in zip(self.cells, room.pages, strict=True):
            cells += [None] * (pages * self.page_tokens - len(cells))
        return True

    def sleep(self, keeps_weights):
        self.cells, self.states = [[] for _ in self.cells], []

    def wake(self):
        self.grow(self.capacity.first_room(self.program, self.page_tokens))

    def update(self, weights):
        self.version += 1

    def run(self, work, should_stop, plan):
        self.widest = max(self.widest, len(work))
        assert len({each.slot for each in work}) == len(work) <= self.capacity.sequences
        assert sum(each.limit for each in work) < self.capacity.attended_tokens + self.page_tokens
        for each in work:
            self._check_pages(each)
            for source, target in each.copies:
                self.states[target] = self.states[source]
        while work:
            self.before_step()
            steps = list(map(self._step, work))
            yield from (progress for progress, _ in steps)
            work = [] if should_stop() else [rest for _, rest in steps if rest]

    def _cells(self, work, position):
        """Leaves out the windows that the work's first position has taken past this one."""
        page, offset = divmod(position, self.page_tokens)
        for group, cells, table in zip(self.program.caches, self.cells, work.pages, strict=True):
            if position > work.position - (group.mixer.window or math.inf):
                yield cells, table[page] * self.page_tokens + offset

    def _check_pages(self, work):
        setup, state = work.setup, self.version
        if self._slots.get(work.slot, [None])[0] is not setup:
            self._slots[work.slot] = setup, [*setup.prompt, *setup.generated]
        tokens = self._slots[work.slot][1]
        assert tokens[work.position : work.end] == work.tokens
        assert work.limit <= self.room.context
        for position, token in enumerate(tokens[: work.position]):
            state = hash((state, token))
            assert all(cells[at] == state for cells, at in self._cells(work, position))

    def _step(self, work):
        """Returns its progress, and the work that is left."""
        setup, state, model = work.setup, self.version, self.program.model
        for cells, at in self._cells(work, work.position - 1) if work.position else ():
            state = cells[at]
        if self.states and work.position:
            assert self.states[setup.state] == state
        for position, token in enumerate(work.tokens, work.position):
            if work.snapshot and work.snapshot.position == position:
                self.states[work.snapshot.state] = state
            state = hash((state, token))
            for cells, at in self._cells(work, position):
                cells[at] = state
        if self.states:
            self.states[setup.state] = state
        self.computed += len(work.tokens)
        if not work.samples:
            return Progress(work, work.end), None
        token = hash((state, setup.seed if setup.sampling.temperature else 0)) % model.vocabulary
        if self.script is not None:
            token = self.script[work.end - len(setup.prompt)]
        self._slots[work.slot][1].append(token)
        ends = work.end + 1 == work.limit or token in setup.end_tokens
        rest = None if ends else work._replace(position=work.end, tokens=[token])
        return Progress(work, work.end, Samples((token,), (-(state % 1000) / 64,))), rest


class LaggingLedger(Ledger):
    """Like passes, it promises a few steps. It takes them only after the next plan."""

    def run(self, work, should_stop, plan):
        while work:
            steps = 1 + self.computed % 5
            queued = [
                w._replace(limit=min(w.limit, w.end + steps), pages=list(map(list, w.pages)))
                for w in work
            ]
            work = plan((each.slot, max(each.end, each.limit - 1)) for each in queued)
            known = list(filter(None, map(self._known, queued)))
            yield from super().run(known, lambda: Stop.NO, None)

    def _known(self, work):
        """Fills a promised token in, unless the sequence has ended."""
        if work.tokens != [PROMISED]:
            return work
        tokens = self._slots[work.slot][1][work.position :]
        if not tokens or tokens[0] in work.setup.end_tokens:
            return None
        return work._replace(tokens=tokens)


def next_token(request, token):
    """Makes the progress of a run that reads all of a request's tokens, and samples this one."""
    return Progress(request.work(request.unread, False), len(request.tokens), Samples((token,)))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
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
