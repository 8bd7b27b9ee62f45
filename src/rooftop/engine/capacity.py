"""How long a sequence may be, how many may run, and how much KV they share."""

import bisect
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..runtime.checks import integer
from ..runtime.integers import ceil_div
from .options import PASS_ROWS
from .program import Program

DEFAULT_SEQUENCES = 256
MAX_SEQUENCES = 1024
MAX_KV_TOKENS = 1 << 30
ATTENDED_TOKENS = 1 << 21
LARGEST_PAGE = 64
MEMORY_SHARE = 0.9  # of what is free, for the weights, the pool and the scratch memory
WINDOWS_SHARE = 2 / 3  # of that pool, and half as much if it would cut the context

STATES_SHARE = 1 / 2  # of the memory for the pool, if the model is recurrent

# A pool that grows starts with some short contexts.
FIRST_CONTEXT = 4096
FIRST_CONTEXTS = 16
FIRST_KV_BYTES = 2 << 30

KvTokens = int | Literal["max"] | None

logger = logging.getLogger("rooftop")


class Room(NamedTuple):
    """This much of a capacity has memory behind it."""

    context: int
    pages: tuple[int, ...]  # of each cache group
    states: int = 0  # recurrent ones

    def holds(self, other: "Room") -> bool:
        mine, theirs = ((room.context, room.states, *room.pages) for room in (self, other))
        return all(map(operator.le, theirs, mine))


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    kv_tokens: int  # of all sequences together
    sequences: int = DEFAULT_SEQUENCES  # that run at a time, each in a slot
    windows: int = MAX_SEQUENCES  # the sequences for which a window's layers have room
    start: "Capacity | None" = None  # the smaller one from which it grows
    states: int = 0  # recurrent ones, of running sequences and of snapshots

    @property
    def longest(self) -> int:
        """No sequence has more tokens than this."""
        return min(self.context, self.kv_tokens)

    @property
    def attended_tokens(self) -> int:
        """The running sequences' lengths add up to this at most, however many pages they share."""
        return max(self.kv_tokens, ATTENDED_TOKENS)

    def pool_tokens(self, window: int | None) -> int:
        """Sizes a cache group. A window juts into a page at each end, and one is lent ahead."""
        if window is None:
            return self.kv_tokens
        return min(self.kv_tokens, self.windows * (window + 3 * LARGEST_PAGE) + PASS_ROWS)

    def layer_bytes(self, program: Program, token_bytes: Sequence[int]) -> list[int]:
        """Sizes each layer's pool, from what a token takes in one layer of each cache group."""
        groups = zip(program.caches, token_bytes, strict=True)
        return [size * self.pool_tokens(g.mixer.window) for g, size in groups for _ in g.layers]

    def room(self, program: Program, page_tokens: int) -> Room:
        tokens = (self.pool_tokens(cache.mixer.window) for cache in program.caches)
        return Room(
            self.context, tuple(ceil_div(each, page_tokens) for each in tokens), self.states
        )

    def first_room(self, program: Program, page_tokens: int) -> Room:
        return (self.start or self).room(program, page_tokens)


class Budget(NamedTuple):
    """A budget says what memory a device has, and what an executor needs of it."""

    free: int
    token_bytes: Sequence[int]  # in one layer of each cache group
    beside_pool: Callable[[Capacity], int]  # the weights and the scratch memory
    state_bytes: int = 0  # of one sequence in all recurrent layers


def states_for(sequences: int) -> int:
    """Counts the states with which so many can run, and some snapshots remain."""
    return sequences + 2 + sequences // 4


def choose_capacity(
    program: Program,
    budget: Budget,
    max_context: int | None = None,
    kv_tokens: KvTokens = None,
    max_sequences: int = DEFAULT_SEQUENCES,
) -> Capacity:
    sequences = integer("max_sequences", max_sequences, 1, MAX_SEQUENCES)
    context = _checked_context(program, max_context)
    least = min(context, FIRST_CONTEXT) if max_context is None else context
    whole = ceil_div(least, LARGEST_PAGE) * LARGEST_PAGE
    capacity = Capacity(context, MAX_KV_TOKENS, sequences, max(sequences, FIRST_CONTEXTS))

    if not (kv_tokens is None or kv_tokens == "max"):
        if isinstance(kv_tokens, str):
            raise ValueError(f"kv_tokens must be a number, 'max' or None, not {kv_tokens!r:.40}")
        tokens = integer("kv_tokens", kv_tokens, 2, MAX_KV_TOKENS)
        capacity = replace(capacity, context=max(least, min(context, tokens)), kv_tokens=tokens)
        pool = sum(capacity.layer_bytes(program, budget.token_bytes))
        return _with_states(capacity, budget._replace(free=budget.free - pool))

    states = _with_states(replace(capacity, context=least, kv_tokens=whole), budget)
    capacity = replace(capacity, sequences=states.sequences, states=states.states)
    capacity = _fitted(program, capacity, budget, grows=kv_tokens is None)
    tokens = max(capacity.kv_tokens, whole)
    capacity = replace(capacity, context=max(least, min(context, tokens)), kv_tokens=tokens)
    if kv_tokens is not None:
        return capacity

    modest = min(FIRST_CONTEXTS * whole, FIRST_KV_BYTES // program.kv_token_bytes, tokens)
    windows = min(capacity.windows, FIRST_CONTEXTS)
    few = min(states_for(FIRST_CONTEXTS), FIRST_KV_BYTES // max(budget.state_bytes, 1))
    few = min(max(few, states_for(1)), capacity.states)
    start = Capacity(least, max(whole, modest), capacity.sequences, windows, states=few)
    return replace(capacity, start=start)


def _with_states(capacity: Capacity, budget: Budget) -> Capacity:
    """Lets only as many sequences run as have room for their states."""
    if not budget.state_bytes:
        return capacity
    room = STATES_SHARE * (MEMORY_SHARE * budget.free - budget.beside_pool(capacity))
    counts = range(1, capacity.sequences + 1)
    sequences = max(1, bisect.bisect(counts, room / budget.state_bytes, key=states_for))
    return replace(capacity, sequences=sequences, states=states_for(sequences))


def _checked_context(program: Program, max_context: int | None) -> int:
    longest, steady = program.model.rope.longest, program.model.rope.steady_context()
    if max_context is None:
        return min(longest, steady)
    if integer("max_context", max_context, 2) > longest:
        raise ValueError(
            f"max_context={max_context} is beyond the {longest} positions that the model's "
            "config allows (max_position_embeddings)"
        )
    if max_context > steady:
        logger.warning(
            "This model's RoPE changes beyond %d tokens. With max_context=%d every sequence, "
            "however short, uses the long form.",
            steady,
            max_context,
        )
    return int(max_context)


def _fitted(program: Program, wanted: Capacity, budget: Budget, grows: bool) -> Capacity:
    """Finds the largest pool, and halves its windows while they crowd out long sequences."""
    groups = zip(program.caches, budget.token_bytes, strict=True)
    windowed = [size if group.mixer.window else 0 for group, size in groups]

    def pool_bytes(capacity: Capacity) -> int:
        layers = capacity.layer_bytes(program, budget.token_bytes)
        return sum(layers) + grows * max(layers)  # a layer is there twice as it moves

    def largest(capacity: Capacity, room: float) -> Capacity:
        contexts = capacity.windows if all(windowed) else MAX_SEQUENCES
        most = min(contexts * capacity.context + LARGEST_PAGE, MAX_KV_TOKENS + 1)
        sizes = range(LARGEST_PAGE, most, LARGEST_PAGE)
        count = bisect.bisect(sizes, room, key=lambda n: pool_bytes(replace(capacity, kv_tokens=n)))
        found = replace(capacity, kv_tokens=sizes[max(count - 1, 0)])
        is_cut, of_windows = found.kv_tokens < found.context, found.layer_bytes(program, windowed)
        if found.windows == 1 or sum(of_windows) <= WINDOWS_SHARE * room / (1 + is_cut):
            return found
        fewer = largest(replace(capacity, windows=capacity.windows // 2), room)
        is_useful = not all(windowed) and fewer.kv_tokens <= fewer.windows * fewer.context
        return fewer if is_useful or is_cut else found

    share = MEMORY_SHARE * budget.free - wanted.states * budget.state_bytes
    roughly = largest(wanted, share)  # the scratch memory depends on the pool, but only a little
    return largest(wanted, share - budget.beside_pool(replace(roughly, context=roughly.longest)))
