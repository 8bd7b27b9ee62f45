"""A checkpoint's tokenizer and chat template, safe to use from several threads."""

import functools
import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .controls import ControlTokens, encode
from .detokenizer import INCOMPLETE
from .messages import Message, clean_messages, clean_tools
from .prompts import ChatTokenCache, ContextError
from .template import TOOLS, Habits, Tools, check_shown

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token")
TRUSTED_ROLES = ("system", "assistant")  # whose text may spell control tokens
# Tokenising takes some 140 bytes for each byte, so text that may not fit is counted in pieces.
PIECE_CHARACTERS = 1 << 14
USUAL_BYTES_PER_TOKEN = 6
TOKENS_PER_CUT = 32  # far more than cutting a text in two adds to it
# Byte-level BPE spells a printable byte as itself, and the others as the letters from 256 on.
UNPRINTABLE = (*range(33), *range(127, 161), 173)
BYTE_OF_LETTER = {
    chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte): byte for byte in range(256)
}


class Tokenizer:
    """Wraps a tokenizer of transformers, which nothing else may use from then on."""

    def __init__(self, backend: Any) -> None:
        if not hasattr(backend, "backend_tokenizer"):
            raise ValueError(
                f"{type(backend).__name__} is not supported: "
                "a tokenizer must be backed by the Rust library `tokenizers`"
            )
        # The Rust tokenizer needs no lock, and decodes a token several times faster than its
        # wrapper. One call through the wrapper turns its padding and truncation off.
        self._backend, self._core = backend, backend.backend_tokenizer
        backend.encode("")
        self._bytes: dict[int, bytes] = {}
        self._cache = ChatTokenCache()
        # A checkpoint may have a template of its own for chats with tools.
        self._habits = {False: Habits(self.render, None), True: Habits(self.render, TOOLS)}
        markup = [*self._templates.values(), *(each.markup for each in self._habits.values())]
        self._controls = ControlTokens(self._core, "\0".join(markup))

    @property
    def template(self) -> str:
        """Gives the text of the template for chats without tools, or an empty string."""
        return self._templates.get("default", "")

    @property
    def has_template(self) -> bool:
        return bool(self._backend.chat_template)

    @property
    def lacks_tools(self) -> bool:
        """Says whether the template shows no tools, so that a chat's are described in words."""
        return self._habits[True].lacks_tools

    @property
    def named_tokens(self) -> dict[str, str | None]:
        return {name: getattr(self._backend, name) for name in NAMED_TOKENS}

    @property
    def size(self) -> int:
        """Counts its tokens, which need not be as many as the model has rows."""
        return int(self._core.get_vocab_size())

    @property
    def eos_token_id(self) -> int | None:
        return self._backend.eos_token_id  # type: ignore[no-any-return]

    def encode(
        self, text: str, special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """Tokenises raw text, in which a special token's spelling is that token.

        More than `context` tokens raise a `ContextError`, at a cost that `context` bounds.
        """
        self._check_text(text, context)
        ids = encode(self._core, text, special_tokens)
        if context is not None and len(ids) > context:
            raise ContextError(f"the prompt's {len(ids)} tokens exceed max_context={context}")
        return ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        context: int | None = None,
    ) -> list[int]:
        """Gives the ids of a chat, in which the words of users and tools always stay text.

        A `ValueError` names whatever the template would leave out. `context` is as for `encode`.
        """
        tools = clean_tools(tools)
        habits = self._habits[bool(tools)]
        chat = habits.without_idle_names(clean_messages(messages))

        def render(chat: list[Message], tools: Tools) -> str:
            return self.render(*habits.fitted(chat, tools), variables, add_generation_prompt)

        text = render(chat, tools)
        self._check_text(text, context)
        check_shown(render, chat, tools)
        escape = self._controls.escape
        try:
            escaped = [m if m["role"] in TRUSTED_ROLES else escape(m) for m in chat], escape(tools)
            if escaped != (chat, tools):
                text = render(*escaped)
        except (ValueError, RecursionError):  # the cause may quote the secret mark
            raise ValueError(
                "the chat cannot be rendered with its special tokens as text"
            ) from None
        return self._encode_turns(text, context)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Gives what the template writes, with none of the checks of `encode_chat`."""
        if not self.has_template:
            raise ValueError("this model has no chat template; give the prompt as a string")
        if variables and (reserved := variables.keys() & self.reserved_variables()):
            raise ValueError(f"{min(reserved)} is not a template's variable")
        try:
            return str(
                self._backend.apply_chat_template(
                    messages,
                    tools,
                    add_generation_prompt=add_generation_prompt,
                    tokenize=False,
                    **variables or {},
                )
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def reserved_variables(self) -> Collection[str]:
        """Lists the names that transformers takes as its own options, and hides from templates."""
        return {"messages", *inspect.signature(self._backend.apply_chat_template).parameters}

    def decode(self, token_ids: list[int], special_tokens: bool = False) -> str:
        return str(self._core.decode(token_ids, not special_tokens))

    def hidden_tokens(self, texts: Sequence[str]) -> frozenset[int]:
        """Finds the special tokens among `texts`, which decoding leaves out."""
        encoded = [self.encode(text, special_tokens=False) for text in texts]
        return frozenset(
            ids[-1]
            for text, ids in zip(texts, encoded, strict=True)
            if ids and not self.decode(ids) and self._backend.convert_ids_to_tokens(ids[-1]) == text
        )

    def special_tokens_in(self, texts: Iterable[str]) -> list[str]:
        """Spells the special tokens within `texts`, which decoding leaves out."""
        ids = (token for text in texts for token in self.encode(text, special_tokens=False))
        return [self.decode([t], special_tokens=True) for t in ids if not self.decode([t])]

    def split_at_added_tokens(self, text: str) -> list[int | str]:
        """Gives the ids of the added tokens that a short text spells, and the text between them."""
        added = {word: token for word, token in self._added_tokens.items() if word in text}
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        return [added.get(part, part) for part in re.split(f"({pattern})", text) if part]

    def serialised(self) -> str:
        """Gives the text of its tokenizer.json."""
        return str(self._core.to_str())

    def token_bytes(self, token: int) -> bytes:
        """A token may stand for part of a character, and an unknown id stands for nothing."""
        if (found := self._bytes.get(token)) is None:
            found = self._bytes[token] = self._spell(token)
        return found

    def _spell(self, token: int) -> bytes:
        piece: str = self._backend.convert_ids_to_tokens(token) or ""
        alone = self.decode([token], special_tokens=True)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        if INCOMPLETE in alone and BYTE_OF_LETTER.keys() >= set(piece):
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        # SentencePiece drops the space before a text's first word.
        return (alone if alone == piece or "▁" not in piece else piece.replace("▁", " ")).encode()

    @property
    def _templates(self) -> dict[str, str]:
        templates = self._backend.chat_template or {}
        return {"default": templates} if isinstance(templates, str) else templates

    @functools.cached_property
    def _added_tokens(self) -> dict[str, int]:
        added = self._core.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.content.strip()}

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._core.get_vocab()))

    def _check_text(self, text: str, context: int | None) -> None:
        """Refuses text that is far too long, without ever tokenising all of it at once."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        if context is None or size <= max(PIECE_CHARACTERS, context * USUAL_BYTES_PER_TOKEN):
            return
        least = len(text) // self._longest_token
        counted = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            counted += len(encode(self._core, text[start : start + PIECE_CHARACTERS]))
            counted -= TOKENS_PER_CUT
            if max(least, counted) > context:
                raise ContextError(
                    f"the prompt's {len(text)} characters cannot fit max_context={context} tokens"
                )

    def _encode_turns(self, text: str, context: int | None) -> list[int]:
        ids: list[int] = []
        new: dict[str, Sequence[int]] = {}
        for turn in self._controls.turns(text):
            if (known := new.get(turn) or self._cache.get(turn)) is None:
                known = new[turn] = self._controls.encode(turn)
            ids += known
        if context is not None and len(ids) > context:
            raise ContextError(f"the prompt's {len(ids)} tokens exceed max_context={context}")
        self._cache.keep(new)
        return ids
