"""Makes one of the server's requests of a row."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pydantic_core

from ..engine import Sampling
from ..engine.options import SEED_BITS
from ..serve.errors import ApiError, BadField
from ..serve.jobs import INHERITED, Heavier, Job, ServedModel
from ..serve.openai.chat import ChatBody, read_chat
from ..serve.openai.completions import CompletionBody, read_completion
from ..serve.openai.responses.request import read_response
from ..serve.openai.responses.store import Store
from ..serve.protocol.forms import FIELDS
from ..serve.settings import MAX_BODY_BYTES
from ..serve.wire import Json, to_utf8
from .readers import TOO_LONG, plain_name
from .rows import Row, by_plain_name

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
RAW_TOKENS = 256  # a base model need never stop, and the route's 16 would cut every answer
FORMS = ("response_format", "structured_outputs", *FIELDS)
# A plain row's other fields are the user's data, such as the model that wrote an earlier answer.
OWN_FIELDS = {
    plain_name(name): name
    for name in (*ChatBody.model_fields, *CompletionBody.model_fields, *FORMS, "tool_choice")
    if name not in ("model", "stream", "stream_options")
}
TEXT_FIELDS = ("prompt", "stop", "cache_salt", "regex", "grammar", "guided_regex", "guided_grammar")
# Where a field is text, these are the cells that hold a list, as JSON or as Python prints it.
STOPS = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)
TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Options:
    """These hold for all rows of a run."""

    name: str  # of the model
    seed: int = 0
    raw: bool = False
    column: str = "generation"
    is_csv: bool = False  # which has no way to tell a chat from a text
    sampling: Mapping[str, Any] = field(default_factory=dict)  # for rows that give none

    def __post_init__(self) -> None:
        """Makes a bad option one error, and not one for each row."""
        names = self.sampling.keys() & {*INHERITED, "max_tokens", "stop", "json_schema"}
        Sampling(**{name: self.sampling[name] for name in names})


class Requests:
    def __init__(self, model: ServedModel, options: Options) -> None:
        self._options = options
        self._has_template = model.tokenizer.has_template
        self._readers: dict[str, Callable[[bytes], Job | Heavier]] = {
            CHAT: partial(read_chat, model),
            TEXT: partial(read_completion, model),
            RESPONSES: partial(read_response, model, Store()),
        }

    def job(self, row: Row, is_openai: bool) -> Job:
        if row.problem:
            raise ApiError(400, row.problem, code="invalid_row")
        named = by_plain_name(row.fields)
        for key, value in row.fields.items():
            if (name := plain_name(key)) in OWN_FIELDS and value not in (None, "", named.get(name)):
                raise BadField(OWN_FIELDS[name], "is given twice, in two spellings")
        url, body = self._of_openai(named) if is_openai else self._of_plain(named)
        body = {name: value for name, value in body.items() if value is not None}
        body = self._defaults(url, body, row.key) | body | {"model": None, "stream": False}
        if url == TEXT and not is_openai:
            body.setdefault("max_tokens", RAW_TOKENS)
        if url == RESPONSES:
            body["store"] = False
        if len(content := to_utf8(body)) > MAX_BODY_BYTES:
            raise ApiError(413, TOO_LONG, code="body_too_large")
        job = self._readers[url](content)
        return job.read() if isinstance(job, Heavier) else job

    def _defaults(self, url: str, body: Json, key: str) -> Json:
        digest = hashlib.sha256(f"{self._options.seed}/{key}".encode()).digest()
        defaults = {"seed": int.from_bytes(digest[:8]) >> (64 - SEED_BITS)}
        defaults |= self._options.sampling
        has_form = body.keys() & FORMS or (
            isinstance(text := body.get("text"), dict) and "format" in text
        )
        if has_form:
            defaults.pop("json_schema", None)
        if url == RESPONSES and "max_tokens" in defaults:
            defaults["max_output_tokens"] = defaults.pop("max_tokens")
        return defaults

    def _of_openai(self, named: Json) -> tuple[str, Json]:
        if type(named.get("customid")) not in (str, int):
            raise BadField("custom_id", "must be a string, and every request needs one")
        if str(named.get("method", "POST")).upper() != "POST":
            raise BadField("method", "must be POST")
        if not isinstance(body := named.get("body"), dict):
            raise BadField("body", "must be an object, since the file is in OpenAI's format")
        url = "/v1/" + str(named.get("url")).strip("/").removeprefix("v1/")
        if url not in self._readers:
            raise BadField("url", f"must be one of {', '.join(self._readers)}")
        return url, body

    def _of_plain(self, named: Json) -> tuple[str, Json]:
        body = {OWN_FIELDS[name]: value for name, value in named.items() if name in OWN_FIELDS}
        body = {name: typed for name in body if (typed := _typed(name, body[name])) is not None}
        if ("messages" in body) == ("prompt" in body):
            problem = "messages or a prompt" + ", and not both" * ("prompt" in body)
            raise ApiError(400, f"the row must have {problem}", code="invalid_row")
        prompt, is_chat = body.get("prompt"), self._has_template and not self._options.raw
        if isinstance(prompt, str) and self._options.is_csv and TURNS.fullmatch(prompt):
            body["messages"] = _json_of("prompt", body.pop("prompt"))
        elif isinstance(prompt, str) and is_chat:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):  # as TRL has it
            body["messages"] = body.pop("prompt")
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            raise BadField("prompt", "must be one prompt; give each a row of its own")
        if "system" in named:
            if not isinstance(body.get("messages"), list):
                raise BadField("system", "needs a chat, and this prompt gets no template")
            body["messages"] = [{"role": "system", "content": named["system"]}, *body["messages"]]
        return CHAT if "messages" in body else TEXT, body


def _typed(name: str, value: object) -> object:
    """Reads the JSON in a table's cell. Any other text is left for the server to judge."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if name in TEXT_FIELDS and not (name == "stop" and STOPS.fullmatch(text)):
        return value
    if text.lower() in ("true", "false", "nan", ""):
        return {"true": True, "false": False}.get(text.lower())
    if text.startswith(("[", "{")):
        return _json_of(name, text)
    with contextlib.suppress(ValueError):
        return pydantic_core.from_json(text)
    return value


def _json_of(name: str, cell: str) -> object:
    try:
        return pydantic_core.from_json(cell)
    except ValueError as error:
        problem = f"is not JSON ({error}); write such a cell with json.dumps"
        raise BadField(name, problem) from None
