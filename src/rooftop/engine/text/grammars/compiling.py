"""Starts a matcher. As a program, it tries grammars out in processes that can be killed.

The library's own limits let some grammars take minutes and gigabytes, and nothing stops a thread.
This file imports nothing of Rooftop, so that the program has no PyTorch and no threads.
"""

import json
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

# The library follows a chain of references by recursion, and an overflow would end the process.
STACK_BYTES = 256 << 20
EXCERPT = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>", re.DOTALL)

_stack_lock = threading.Lock()


def started(lark: str, vocabulary: "LLTokenizer") -> "LLMatcher":
    """Some faults show only in the first mask. Logs and errors get none of a user's text."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"


def problem_of(matcher: "LLMatcher") -> str:
    problem = " ".join(EXCERPT.sub("", matcher.get_error()).split())
    return f"{problem:.300}".replace("NoExtensionBias", "no token fits")


def with_deep_stack(work: Callable[[], T]) -> T:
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


def _try_out(line: socket.socket, vocabulary: "LLTokenizer") -> None:
    """Sends ever better verdicts, each a field and its problem or nothing, until it is killed."""

    def say(*verdict: str) -> None:
        line.sendall(json.dumps(verdict).encode() + b"\n")

    seconds, lark, field, parts = json.loads(line.makefile("rb").readline())
    say(field, f"it is too complex to compile in {seconds} s")
    signal.setitimer(signal.ITIMER_PROF, seconds)  # of processor time, whatever the machine's load
    if is_wrong := (whole := started(lark, vocabulary)).is_error():
        say(field, problem_of(whole))
    for part, field in parts:
        # A stray brace would close a nested grammar, and could leave the whole one sound.
        if (is_wrong or nested(part) in lark) and (alone := started(part, vocabulary)).is_error():
            return say(field, problem_of(alone))
    return None if is_wrong else say()


def _serve(requests: socket.socket) -> None:
    """Forks for each socket that it is sent, until its parent has gone."""
    from llguidance import LLTokenizer

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    vocabulary = LLTokenizer(*json.load(sys.stdin.buffer))
    while lines := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=lines[0]) as line:
            if os.fork() == 0:
                try:
                    requests.close()
                    with_deep_stack(partial(_try_out, line, vocabulary))
                    line.shutdown(socket.SHUT_WR)  # sooner than the exit would
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
