"""Control tokens, which frame a chat's turns, and how their spellings stay text in a user's words.

Before a chat is rendered, a secret mark goes in front of each such spelling in what a user or a
tool wrote. A turn in which a mark breaks a spelling goes through a twin of the tokenizer, which
knows control tokens only under secret aliases. Any other has the tokenizer's own ids.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import tokenizers

WORDS = re.compile(r"[\w\s]*")


def secret_digits() -> str:
    """Digits pass a template's filters unchanged. The one 9 keeps two copies from overlapping."""
    return f"9{secrets.randbits(48):016o}"


def encode(core: tokenizers.Tokenizer, text: str, special_tokens: bool = False) -> list[int]:
    """Only the batch form lets go of the GIL."""
    return list(core.encode_batch_fast([text], False, special_tokens)[0].ids)


class ControlTokens:
    """These are the special tokens, and the other added tags that `markup` holds."""

    def __init__(self, core: tokenizers.Tokenizer, markup: str) -> None:
        self._core, self._mark = core, secret_digits()
        self._added = {
            number: token
            for number, token in core.get_added_tokens_decoder().items()
            if not (token.special and core.encode_special_tokens)
        }
        self._spellings = {
            number: token.content
            for number, token in self._added.items()
            if token.special or (token.content in markup and not WORDS.fullmatch(token.content))
        }
        spellings = set(self._spellings.values())
        pattern = _any_of(spellings) if spellings else "(?!)"
        self._starts = re.compile(f"(?={pattern})")
        self._marked_or_control = re.compile(f"(?:{self._mark})+(.?)|{pattern}", re.DOTALL)
        self._longest = max(map(len, spellings), default=0)
        self._heads = _parts(each[:n] for each in spellings for n in range(1, len(each)))
        self._tails = _parts(each[n:] for each in spellings for n in range(1, len(each)))
        self._insides = _parts(each[1:-1] for each in spellings)
        self.boundaries = _boundaries(self._added.values())

    def escape(self, value: Any) -> Any:
        """Marks the spellings in every string of a JSON value, keys included."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        cuts = sorted(
            {*(found.start() for found in self._starts.finditer(value)), *self._edges(value)}
        )
        return self._mark.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def turns(self, text: str) -> Iterator[str]:
        """Cuts a rendered chat into parts whose ids, one after another, are those of the whole."""
        start = 0
        for found in self._marked_or_control.finditer(text):
            if found[0] in self.boundaries and found.start():
                yield text[start : found.start()]
                start = found.start()
        yield text[start:]

    def encode(self, turn: str) -> list[int]:
        plain, meant = turn.replace(self._mark, ""), self._controls_in(turn)
        if plain == turn or self._controls_in(plain) == meant:
            ids = encode(self._core, plain)
            # A normaliser may make a control token out of letters that only look like it.
            if sum(token in self._spellings for token in ids) <= len(meant):
                return ids
        twin, meanings = self._twin
        aliased = self._marked_or_control.sub(
            lambda found: self._mark + found[0] if found[1] is None else found[1], turn
        )
        return [each for token in encode(twin, aliased) for each in meanings.get(token, (token,))]

    def _controls_in(self, text: str) -> list[str]:
        return [found[0] for found in self._marked_or_control.finditer(text) if found[1] is None]

    def _edges(self, text: str) -> Iterator[int]:
        """Finds the parts of spellings at a string's ends, which a neighbour could complete."""
        body, start = text.strip(), len(text) - len(text.lstrip())
        sizes = range(1, min(len(body), self._longest) + 1)
        if body in self._insides or any(body[:n] in self._tails for n in sizes):
            yield start
        yield from (start + len(body) - n for n in sizes if body[-n:] in self._heads)

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """The twin shares the vocabulary. The dict gives the real ids of those that differ."""
        model = self._core.model
        twin = tokenizers.Tokenizer(model)
        twin.normalizer, twin.pre_tokenizer = self._core.normalizer, self._core.pre_tokenizer
        aliases = {
            number: tokenizers.AddedToken(
                self._mark + token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            if number in self._spellings
            else token
            for number, token in self._added.items()
        }
        twin.add_tokens(list(aliases.values()))
        # Some vocabularies can merge plain letters into a control token, so it is spelt out again.
        meanings = {
            number: [piece.id for letter in spelling for piece in model.tokenize(letter)]
            for number, spelling in self._spellings.items()
            if model.token_to_id(spelling) == number
            and spelling != getattr(model, "unk_token", None)
        }
        added = {token.content: n for n, token in twin.get_added_tokens_decoder().items()}
        return twin, meanings | {added[alias.content]: [n] for n, alias in aliases.items()}


def _parts(parts: Iterable[str]) -> frozenset[str]:
    """Plain words are left out, since a template may look for them among roles and keys."""
    return frozenset(part for part in parts if not WORDS.fullmatch(part))


def _boundaries(added: Collection[tokenizers.AddedToken]) -> frozenset[str]:
    """Finds the special tokens that always begin a token, and change nothing before them."""
    if any(token.lstrip or token.single_word for token in added):
        return frozenset()
    inner = {letter for token in added for letter in token.content[1:]}
    return frozenset(
        t.content for t in added if t.special and not t.normalized and t.content[0] not in inner
    )


def _any_of(words: Collection[str]) -> str:
    """Writes a pattern for the longest word as a trie, so that many words cost no more than few."""
    branches = "|".join(
        re.escape(letter) + _any_of([word[1:] for word in group])
        for letter, group in groupby(sorted(filter(None, words)), lambda word: word[0])
    )
    return branches and f"(?:{branches})" + "?" * ("" in words)
