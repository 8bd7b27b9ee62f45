"""Tokenises each turn of a conversation once. With its KV cached, that is most of what it costs.

A tokenizer cuts text at its special tokens before it does anything else. So the ids of a text are
those of its parts, if each part begins with such a token.
"""

import re

from .tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 22  # of all that is remembered
MAX_TURNS = 4096


class Turns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        marks = "|".join(map(re.escape, tokenizer.boundary_tokens()))
        self._mark = re.compile(marks) if marks else None
        self._ids: dict[str, list[int]] = {}
        self._characters = 0  # threads may miscount it by a turn, which does no harm

    def encode(self, text: str) -> list[int]:
        """What a chat template wrote, which has its own BOS."""
        cuts = [found.start() for found in self._mark.finditer(text)] if self._mark else []
        if len(cuts) > MAX_TURNS:
            cuts = []
        ids: list[int] = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            ids += self._turn(text[start:end])
        return ids

    def _turn(self, text: str) -> list[int]:
        if (ids := self._ids.get(text)) is None:
            ids = self._tokenizer.encode(text, special_tokens=False)
            if self._characters + len(text) > MAX_CHARACTERS:
                self._ids, self._characters = {}, 0
            if len(text) <= MAX_CHARACTERS:
                self._ids[text] = ids
                self._characters += len(text)
        return ids
