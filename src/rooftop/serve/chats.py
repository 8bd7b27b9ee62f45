"""Turns a conversation of any protocol into a prompt, and a parser for its replies."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..engine.text.replies import ReplyParser, ends_with
from ..engine.text.trials import learn_traits
from .errors import BadField, Unsupported, blaming
from .jobs import ServedModel
from .wire import Json

ENDING_TOKENS = 32  # of a prompt: more than a marker and the blank space after it can take


@dataclass(frozen=True, kw_only=True)
class Chat:
    """Holds messages and tools in the form that transformers gives to chat templates."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Json = field(default_factory=dict)
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the tokenizer's, besides those that the template writes


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    markers: list[str]  # the special tokens that must show in a reply's text, for its parser
    new_parser: Callable[[], ReplyParser]


class Chats:
    """Prepares conversations for one model, whose template it tries out once."""

    def __init__(self, model: ServedModel) -> None:
        self._tokenizer, self._context = model.tokenizer, model.engine.max_context
        self._traits = learn_traits(self._tokenizer)
        thinking, calls = self._traits.format.thinking, self._traits.format.calls
        special = self._tokenizer.special_tokens_in
        self._thinking_markers = special((thinking.open, thinking.close) if thinking else ())
        self._call_markers = special(
            (calls.open, calls.close) if calls and not calls.is_bare else ()
        )

    def prompt(self, chat: Chat) -> ChatPrompt:
        format = self._traits.format
        if chat.tools and format.calls is None:
            raise Unsupported("tools", "tools with this model's chat template")
        variables = self._variables(chat)
        with blaming("messages"):
            ids = self._tokenizer.encode_chat(
                list(self._history(chat.messages)),
                chat.tools or None,
                variables,
                chat.add_generation_prompt,
                self._context,
            )
        ending = self._tokenizer.decode(ids[-ENDING_TOKENS:], special_tokens=True)
        is_thinking = format.thinking and ends_with(ending, format.thinking.open)
        if chat.reasoning_effort == "none" and is_thinking:
            raise Unsupported("reasoning_effort", '"none" with a template that always thinks')
        tools = {tool["function"]["name"] for tool in chat.tools}
        return ChatPrompt(
            self._with_special_tokens(ids) if chat.add_special_tokens else ids,
            self._thinking_markers + (self._call_markers if tools else []),
            partial(ReplyParser, format, ending, tools),
        )

    def _variables(self, chat: Chat) -> Json:
        given, effort, traits = chat.variables, chat.reasoning_effort, self._traits
        if given and (reserved := given.keys() & self._tokenizer.reserved_variables()):
            raise BadField("chat_template_kwargs", f"{min(reserved)} is not a template's variable")
        if effort is None:
            return given
        implied: Json = {}
        if effort == "none" and traits.switches_thinking:
            implied["enable_thinking"] = False
        elif traits.reads_effort:
            implied["reasoning_effort"] = effort
        elif effort != "none":
            raise Unsupported("reasoning_effort", "levels of effort with this model's template")
        for name, value in implied.items():
            if given.get(name, value) != value:
                raise BadField("reasoning_effort", f"contradicts chat_template_kwargs.{name}")
        return given | implied

    def _history(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Recasts what the model may have said, but its template would refuse, drop or misread."""
        for message in messages:
            if message["role"] == "assistant":
                yield from self._with_printable_calls(self._with_printable_text(message))
            else:
                yield message

    def _with_printable_text(self, answer: Json) -> Json:
        content, thinking = answer["content"], self._traits.format.thinking
        if not (content or answer.get("tool_calls") or self._traits.takes_empty_answers):
            return answer | {"content": " "}
        if (
            thinking
            and thinking.close in content
            and not content.lstrip().startswith(thinking.open)
        ):
            # Unless it is given some reasoning, a template cuts it out of the content.
            return answer | {"reasoning_content": answer.get("reasoning_content") or "\n"}
        return answer

    def _with_printable_calls(self, answer: Json) -> list[Json]:
        calls, format = answer.get("tool_calls") or (), self._traits.format.calls
        if calls and format and not self._traits.prints_calls:
            spelt = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            lines = [answer["content"], *(f"{format.open}\n{c}\n{format.close}" for c in spelt)]
            return [answer | {"content": "\n".join(filter(None, lines)), "tool_calls": None}]
        if len(calls) > 1 and not self._traits.prints_parallel_calls:
            later = [{"role": "assistant", "tool_calls": [call]} for call in calls[1:]]
            return [answer | {"tool_calls": calls[:1]}, *later]
        return [answer]

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Surrounds a prompt with what the tokenizer would put around any text."""
        bare, whole = (self._tokenizer.encode("a", special) for special in (False, True))
        start = whole.index(bare[0])
        return whole[:start] + ids + whole[start + len(bare) :]
