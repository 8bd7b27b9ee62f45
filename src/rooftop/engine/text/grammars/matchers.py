"""Compiles grammars with llguidance, and follows an answer through one."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from ....runtime.integers import ceil_div
from ..prompts import FieldError
from ..tokenizer import Tokenizer
from . import compiling
from .compiling import problem_of, started, with_deep_stack
from .rules import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Masks = npt.NDArray[np.int32]  # token t is bit t % 32 of word t // 32
Verdict = list[str]  # a field and its problem, or nothing

COMPILE_SECONDS = 2  # twenty times what the slowest of 150 real schemas took
KEPT_VERDICTS = 4096
MOST_THREADS = 8


class Matcher:
    """Lives with one request. Once it has an `error`, its mask allows nothing."""

    def __init__(self, inner: "LLMatcher", words: int) -> None:
        self._inner, self.words = inner, words
        self._taken = 0
        self.error: Exception | None = None

    def copy(self) -> "Matcher":
        twin = Matcher(self._inner.deep_copy(), self.words)
        twin._taken = self._taken
        return twin

    def follow(self, tokens: Sequence[int], end: int) -> None:
        """Takes those that are new of `tokens`, with which the answer has `end` tokens."""
        if (new := end - self._taken) > 0:
            self._taken = end
            self._inner.consume_tokens(list(tokens[-new:]))

    def take(self, token: int) -> None:
        """A token that the grammar forbids leaves an `error`."""
        self._taken += 1
        if not self._inner.try_consume_tokens([token]):
            self.error = ValueError(f"the constraint forbids the token {token}")

    def forced(self) -> list[int]:
        """Lists the next tokens, as far as the grammar leaves no choice."""
        return self._inner.compute_ff_tokens()

    def allowed(self, vocabulary: int) -> npt.NDArray[np.bool_]:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        bits = np.unpackbits(mask, count=vocabulary, bitorder="little")
        return bits.astype(np.bool_) if self._is_sound() else np.zeros(vocabulary, np.bool_)

    def _is_sound(self) -> bool:
        """The mask of a broken matcher allows the end tokens, as if the answer were whole."""
        if self._inner.is_error():
            self.error = RuntimeError(f"the constraint failed midway: {problem_of(self._inner)}")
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
    """Compiles for one model, once another process has shown that the grammar is not too heavy."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._source = tokenizer, vocabulary, sorted(end_tokens)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._trials: Trials | None = None
        self._verdicts: dict[bytes, Verdict] = {}  # by a request's digest

    def compile(self, grammar: Grammar) -> Matcher:
        """Raises a `FieldError` for the constraint that cannot be enforced."""
        vocabulary, trials = self._prepared()
        fields = set(grammar.parts.values())
        field = fields.pop() if len(fields) == 1 else grammar.field
        request = json.dumps([COMPILE_SECONDS, grammar, field, [*grammar.parts.items()]]).encode()
        if (verdict := self._verdicts.get(key := hashlib.sha256(request).digest())) is None:
            if len(self._verdicts) >= KEPT_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = trials.verdict(request)
        if verdict:
            raise FieldError(verdict[0], f"cannot be enforced: {verdict[1]}")
        matcher = with_deep_stack(partial(started, grammar, vocabulary))
        return Matcher(matcher, vocabulary.vocab_size // 32)

    def close(self) -> None:
        with self._lock:
            self._trials = None

    def _prepared(self) -> tuple["LLTokenizer", "Trials"]:
        from llguidance import LLTokenizer

        tokenizer, size, end_tokens = self._source
        with self._lock:
            if self._vocabulary is None or self._trials is None or self._trials.has_ended:
                # A mask is whole vectors of 16 bytes, and allows no id beyond the tokenizer's.
                text, size = tokenizer.serialised(), 128 * ceil_div(max(size, tokenizer.size), 128)
                try:
                    self._vocabulary = self._vocabulary or LLTokenizer(text, size, end_tokens)
                except ValueError as error:
                    raise ValueError(f"constraints cannot use this tokenizer: {error}") from None
                self._trials = Trials(text, size, end_tokens)
            return self._vocabulary, self._trials


class Trials:
    """Runs `compiling` as a program, which ends with this object or with this process."""

    def __init__(self, tokenizer: str, size: int, end_tokens: list[int]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", compiling.__file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C
            )
        weakref.finalize(self, _end, self._process, self._requests)
        assert self._process.stdin
        with self._process.stdin as source:
            source.write(json.dumps([tokenizer, size, end_tokens]).encode())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def verdict(self, request: bytes) -> Verdict:
        line, theirs = socket.socketpair()
        with line, line.makefile("rb") as replies:
            try:
                with theirs:
                    socket.send_fds(self._requests, [b"."], [theirs.fileno()])
                line.sendall(request + b"\n")
                return list(json.loads(replies.readlines()[-1]))
            except (OSError, IndexError) as error:
                raise RuntimeError("the process that tries grammars out has failed") from error


def _end(process: "subprocess.Popen[bytes]", requests: socket.socket) -> None:
    requests.close()
    process.kill()
    process.wait()
