"""A checkpoint's tokenizer and chat template, safe to use from several threads."""

import hashlib
import json
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runtime.cache import remembered
from ..runtime.json_file import read_json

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


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._lock = threading.Lock()

    @property
    def has_template(self) -> bool:
        return bool(self._backend.chat_template)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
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

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self.has_template:
            raise ValueError("this model has no chat template; give the prompt as a string")
        conversation = [_plain_message(number, m) for number, m in enumerate(messages)]
        try:
            return str(
                self._backend.apply_chat_template(
                    conversation, add_generation_prompt=True, tokenize=False
                )
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def decode(self, token_ids: list[int]) -> str:
        with self._lock:
            return str(
                self._backend.decode(
                    token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
            )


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
