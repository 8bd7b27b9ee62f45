"""Compiles grammars with llguidance, and follows an answer through one."""

import os
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import numpy.typing as npt

from ....runtime.integers import ceil_div
from ..prompts import FieldError
from ..tokenizer import Tokenizer
from .rules import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
Masks = npt.NDArray[np.int32]  # token t is bit t % 32 of word t // 32

# The library follows a chain of references by recursion, and an overflow would end the process.
STACK_BYTES = 256 << 20
MOST_THREADS = 8
EXCERPT = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>", re.DOTALL)

_stack_lock = threading.Lock()


class Matcher:
    """Lives with one request. Once it has an `error`, its mask allows nothing."""

    def __init__(self, inner: "LLMatcher", words: int) -> None:
        self._inner, self.words = inner, words
        self._taken = 0
        self.error: Exception | None = None

    def copy(self) -> "Matcher":
        assert not self._taken
        return Matcher(self._inner.deep_copy(), self.words)

    def follow(self, tokens: Sequence[int], end: int) -> None:
        """Takes those that are new of `tokens`, with which the answer has `end` tokens."""
        if (new := end - self._taken) > 0:
            self._taken = end
            self._inner.consume_tokens(list(tokens[-new:]))

    def allowed(self, vocabulary: int) -> npt.NDArray[np.bool_]:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        bits = np.unpackbits(mask, count=vocabulary, bitorder="little")
        return bits.astype(np.bool_) if self._is_sound() else np.zeros(vocabulary, np.bool_)

    def _is_sound(self) -> bool:
        """The mask of a broken matcher allows the end tokens, as if the answer were whole."""
        if self._inner.is_error():
            self.error = RuntimeError(f"the constraint failed midway: {_problem(self._inner)}")
        return self.error is None


class MatcherPool:
    """Makes many masks at a time, on several cores and without the GIL."""

    def __init__(self) -> None:
        from llguidance import LLExecutor

        self._threads = LLExecutor(min(MOST_THREADS, os.cpu_count() or 1))

    def fill(self, rows: Mapping[Matcher, int], masks: Masks) -> None:
        """Writes each matcher's mask into its row. A failure is theirs, and is not raised."""
        try:
            if pairs := [(matcher._inner, row) for matcher, row in rows.items()]:
                where = masks.ctypes.data, masks.strides[0], len(masks)
                self._threads.unsafe_compute_mask_ptr(pairs, *where)
        except BaseException as error:  # as which Rust's panics come
            for matcher in rows:
                matcher.error = RuntimeError(f"the constraint failed midway: {error}")
        for matcher, row in rows.items():
            if not matcher._is_sound():
                masks[row] = 0


class Compiler:
    """Compiles for one model. That takes milliseconds, so nothing is kept but the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._source = tokenizer, vocabulary, sorted(end_tokens)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(self, grammar: Grammar) -> Matcher:
        """Raises a `FieldError` for the constraint that cannot be enforced."""
        return _with_deep_stack(partial(self._compile, grammar, self._indexed_vocabulary()))

    def _compile(self, grammar: Grammar, vocabulary: "LLTokenizer") -> Matcher:
        if not (whole := _started(grammar, vocabulary)).is_error():
            return Matcher(whole, vocabulary.vocab_size // 32)
        alone = ((field, _started(part, vocabulary)) for part, field in grammar.parts.items())
        field, broken = next((p for p in alone if p[1].is_error()), (grammar.field, whole))
        raise FieldError(field, f"cannot be enforced: {_problem(broken)}")

    def _indexed_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer, size, end_tokens = self._source
        with self._lock:
            if self._vocabulary is None:
                # A mask is whole vectors of 16 bytes, and allows no id beyond the tokenizer's.
                text, size = tokenizer.serialised(), 128 * ceil_div(max(size, tokenizer.size), 128)
                try:
                    self._vocabulary = LLTokenizer(text, n_vocab=size, eos_token=end_tokens)
                except ValueError as error:
                    raise ValueError(f"constraints cannot use this tokenizer: {error}") from None
            return self._vocabulary


def _started(lark: str, vocabulary: "LLTokenizer") -> "LLMatcher":
    """Some faults show only in the first mask. Logs and errors get none of a user's text."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _problem(matcher: "LLMatcher") -> str:
    problem = " ".join(EXCERPT.sub("", matcher.get_error()).split())
    return f"{problem:.300}".replace("NoExtensionBias", "no token fits")


def _with_deep_stack(work: Callable[[], T]) -> T:
    done: list[T | BaseException] = []

    def run() -> None:
        try:
            done.append(work())
        except BaseException as error:
            done.append(error)

    thread = threading.Thread(target=run, name="rooftop-grammar")
    with _stack_lock:
        usual = threading.stack_size(STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    if isinstance(result := done.pop(), BaseException):
        raise result
    return result
