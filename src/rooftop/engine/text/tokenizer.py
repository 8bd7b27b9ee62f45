"""A checkpoint's tokenizer and chat template, safe to use from several threads."""

import hashlib
import inspect
import json
import re
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...runtime.cache import remembered
from ...runtime.json_file import read_json
from .detokenizer import INCOMPLETE
from .prompts import check_length

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# The keys of config.json by which transformers chooses a tokenizer.
CONFIG_HINTS = ("model_type", "tokenizer_class", "transformers_version", "_name_or_path")
NAMED_TOKENS = ("bos_token", "eos_token", "pad_token")
# Byte-level BPE spells a printable byte as itself, and the others as the letters from 256 on.
UNPRINTABLE = (*range(33), *range(127, 161), 173)
BYTE_OF_LETTER = {
    chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte): byte for byte in range(256)
}


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        # The Rust tokenizer needs no lock, and decodes a token several times faster than its
        # wrapper. One call through the wrapper turns its padding and truncation off.
        self._core = getattr(backend, "backend_tokenizer", None)
        backend.encode("")
        self._bytes: dict[int, bytes] = {}

    @property
    def template(self) -> str:
        return str(self._backend.get_chat_template()) if self.has_template else ""

    @property
    def has_template(self) -> bool:
        return bool(self._backend.chat_template)

    @property
    def named_tokens(self) -> dict[str, str | None]:
        return {name: getattr(self._backend, name) for name in NAMED_TOKENS}

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        context: int | None = None,
    ) -> list[int]:
        conversation = [_plain_message(number, m) for number, m in enumerate(messages)]
        text = self.render(conversation, tools, variables, add_generation_prompt)
        return self.encode(text, False, context)  # a template has its own BOS

    def encode(
        self, text: str, special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        if context is not None:
            check_length(text, context)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        if self._core is not None:  # the batch form lets go of the GIL
            return list(self._core.encode_batch_fast([text], False, special_tokens)[0].ids)
        with self._lock:
            return list(
                self._backend.encode(text, add_special_tokens=special_tokens, verbose=False)
            )

    def hidden_tokens(self, texts: Sequence[str]) -> frozenset[int]:
        """The special tokens among `texts`, which decoding leaves out."""
        encoded = [self.encode(text, special_tokens=False) for text in texts]
        return frozenset(
            ids[-1]
            for text, ids in zip(texts, encoded, strict=True)
            if ids and not self.decode(ids) and self._backend.convert_ids_to_tokens(ids[-1]) == text
        )

    def boundary_tokens(self) -> list[str]:
        """Special tokens that always begin a token, and change nothing in the text before them."""
        added = self._core.get_added_tokens_decoder().values() if self._core else ()
        if any(token.lstrip or token.single_word for token in added):
            return []
        inner = {letter for token in added for letter in token.content[1:]}
        return [
            t.content for t in added if t.special and not t.normalized and t.content[0] not in inner
        ]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        if not self.has_template:
            raise ValueError("this model has no chat template; give the prompt as a string")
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
        """Names that transformers would take as its own options, and not give to the template."""
        return {"messages", *inspect.signature(self._backend.apply_chat_template).parameters}

    def decode(self, token_ids: list[int], special_tokens: bool = False) -> str:
        if self._core is not None:
            return str(self._core.decode(token_ids, not special_tokens))
        with self._lock:
            return str(
                self._backend.decode(
                    token_ids,
                    skip_special_tokens=not special_tokens,
                    clean_up_tokenization_spaces=False,
                )
            )

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character. Empty for an unknown id."""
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


def load_tokenizer(folder: Path | None) -> Tokenizer | None:
    if folder is None or not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return None
    # transformers rejects a BOM, so it gets clean copies.
    with tempfile.TemporaryDirectory() as clean:
        config = read_json(folder / "config.json")
        hints = {key: config[key] for key in CONFIG_HINTS if isinstance(config.get(key), str)}
        Path(clean, "config.json").write_text(json.dumps(hints))
        for name in TOKENIZER_FILES:
            if (folder / name).is_file():
                Path(clean, name).write_bytes(_clean_bytes(folder / name))
        try:
            backend = _open(Path(clean))
        except Exception as error:  # the tokenizers library raises bare Exceptions
            for name in TOKENIZER_FILES:  # the error does not say which file is broken
                if name.endswith(".json") and (folder / name).is_file():
                    read_json(folder / name)
            cause = str(error).replace(clean, str(folder))
            raise ValueError(f"the tokenizer in {folder} does not load: {cause}") from error
    return Tokenizer(backend)


def _open(folder: Path) -> Any:
    """Importing AutoTokenizer can take seconds, so the class that it chose is remembered."""
    import transformers

    opened = []

    def choose() -> bytes:
        opened.append(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        return type(opened[0]).__name__.encode()

    files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    key = json.dumps([transformers.__version__, files], sort_keys=True)
    name = remembered("tokenizer", key, choose).decode()
    if opened:
        return opened[0]
    kind = getattr(transformers, name, None) or transformers.AutoTokenizer
    return kind.from_pretrained(folder, trust_remote_code=False)


def _clean_bytes(path: Path) -> bytes:
    content = path.read_bytes()
    if path.suffix == ".model":
        return content
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").encode()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _plain_message(number: int, message: object) -> dict[str, Any]:
    """A template would quietly print nothing for a missing content, or the repr of a list."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {number} must be a dict with a role and a content")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"the content of message {number} must be text, not {content!r:.40}")
    return {**message, "content": content}
