"""Every protocol's conversation becomes one `Chat`, and from there a prompt and a job."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal

from ...engine import Sampling
from ...engine.text.chats import Chat, ChatPrompt
from ..errors import BadField, blaming
from ..jobs import Job, ServedModel, Writer
from ..wire import Json
from .fields import Sampled

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Conversation(Sampled):
    """A body holds a conversation. `PATHS` has its own names for the chat route's fields."""

    PATHS: ClassVar[Mapping[str, str]] = {}

    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self, model: ServedModel) -> Chat:
        raise NotImplementedError

    def prompt(self, model: ServedModel, context: int) -> ChatPrompt:
        model.check_name(self.model)
        chat = self.chat(model)
        with blaming("messages", self.PATHS):
            return model.chats.prompt(chat, context)

    def job(
        self,
        model: ServedModel,
        new_writer: Callable[[list[int], Sampling], Writer],
        max_tokens: int | None,
        n: int = 1,
        **more: Any,
    ) -> Job:
        """The writer is given the prompt and its sampling. `more` are fields of `Sampling`."""
        prompt = self.prompt(model, model.engine.max_context)
        with blaming("tools"):
            grammar = prompt.grammar()
        sampling = self.sampling(
            model,
            max_tokens=max_tokens or model.default_max_tokens or model.engine.max_context,
            show_special_tokens=prompt.markers or None,
            grammar=grammar,
            **more,
        )
        with blaming("messages", self.PATHS):
            ids = model.engine.encode(prompt.ids)
            samplings = model.choices(ids, sampling, n)
        return Job(
            prompts=[ids],
            n=n,
            samplings=samplings,
            writer=new_writer(ids, samplings[0]),
            is_chat=True,
            new_parser=partial(prompt.new_parser, previews=bool(self.stream)),
        )


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def earlier_call(id: str | None, name: str, arguments: Json) -> Json:
    return {"id": id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def turn_of(parts: list[Json], gap: str) -> Json:
    """Joins messages of one role, each with a `content`, a `reasoning_content` or a `call`.

    The model's own text has its gaps already.
    """

    def all_of(key: str) -> list[Any]:
        return [part[key] for part in parts if key in part]

    if parts[0]["role"] != "assistant":
        return parts[0] | {"content": gap.join(all_of("content"))}
    return {
        "role": "assistant",
        "content": "".join(all_of("content")),
        "reasoning_content": "".join(all_of("reasoning_content")),
        "tool_calls": all_of("call"),
    }


def arguments_of(path: str, given: object) -> Json:
    """A stream may have ended a call midway, and the model is shown that as it was."""
    if given in (None, ""):
        return {}
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            return dict(json.loads(given))
        except (ValueError, RecursionError):
            return {"invalid_json": given}
    if not isinstance(given, dict):
        raise BadField(path, "must be the JSON of an object")
    return given
