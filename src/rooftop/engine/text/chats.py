"""Turns a conversation, from Python or any protocol, into a prompt and a parser for its replies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .constraints import Constraint
from .grammars import ReplyGrammar, may_start_blank
from .messages import Message, clean_messages, clean_tools
from .prompts import FieldError
from .replies import ReplyParser
from .replies.formats import ends_with
from .replies.signatures import signature_of
from .teaching import repeated_tool, with_calls
from .tokenizer import Tokenizer
from .trials import LEVELS, learn_traits

ENDING_TOKENS = 32  # of a prompt: more than a marker and the blank space after it can take


@dataclass(frozen=True, kw_only=True)
class Chat:
    """Holds messages and tools in the form that transformers gives to chat templates."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_paths: Sequence[str] = ()  # of their fields, if those are not tools[0], tools[1] and so on
    is_parallel: bool = True  # else only a reply's first call is kept
    constraints: Sequence[Constraint] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # "none", a level, or "any" for the template's own level
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the tokenizer's, besides those that the template writes
    has_raw_answers: bool = False  # whose content may still hold thinking, for the template to cut


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    markers: list[str]  # the special tokens that must show in a reply's text, for its parser
    new_parser: Callable[..., ReplyParser]  # it takes `previews`
    grammar: ReplyGrammar


class Chats:
    """Prepares conversations for one tokenizer, whose template it tries out once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._traits = tokenizer, learn_traits(tokenizer)
        self.format = self._traits.format
        self._markers = {
            has_tools: tokenizer.special_tokens_in(self.format.markers(has_tools))
            for has_tools in (False, True)
        }

    @property
    def can_think(self) -> bool:
        """Says whether a request can make sure that the model thinks."""
        traits = self._traits
        return traits.opens_thinking or traits.switches_thinking or bool(traits.efforts)

    def prompt(self, chat: Chat, context: int) -> ChatPrompt:
        format, tools = self.format, clean_tools(chat.tools) or []
        if tools and not format.calls:
            raise FieldError("tools", unsupported="tools with this model's chat template")
        taught = []
        if tools and self._tokenizer.lacks_tools:
            taught = [Constraint("tools", "taught", repeated_tool(clean_messages(chat.messages)))]
        ids = self._tokenizer.encode_chat(
            self._history(chat),
            tools,
            self._variables(chat),
            chat.add_generation_prompt,
            context,
        )
        ending = self._ending(ids)
        is_thinking = format.thinking and ends_with(ending, format.thinking.open)
        if chat.reasoning_effort == "none" and is_thinking:
            raise _always_thinks()
        needs_types = format.calls and format.calls.needs_types
        functions = [tool.get("function", tool) for tool in tools]
        signatures = {f["name"]: signature_of(f) if needs_types else {} for f in functions}
        paths = chat.tool_paths or [f"tools[{number}]" for number in range(len(tools))]
        constraints = [*chat.constraints, *taught]
        is_held = any(each.kind in ("strict", "forced", "taught") for each in constraints)
        return ChatPrompt(
            self._with_special_tokens(ids) if chat.add_special_tokens else ids,
            self._markers[bool(tools)],
            partial(
                ReplyParser,
                format,
                ending,
                signatures,
                is_parallel=chat.is_parallel,
                is_held=is_held,
                keeps_blanks=may_start_blank(constraints),
            ),
            ReplyGrammar(
                tokenizer=self._tokenizer,
                format=format,
                ending=ending,
                functions=dict(zip(paths, functions, strict=True)),
                is_parallel=chat.is_parallel and not taught,  # a small model would never stop
                constraints=constraints,
            ),
        )

    def _ending(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids[-ENDING_TOKENS:], special_tokens=True)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        given = chat.variables
        if given and (reserved := given.keys() & self._tokenizer.reserved_variables()):
            problem = f"{min(reserved)} is not a template's variable"
            raise FieldError("chat_template_kwargs", problem)
        implied = self._switches(chat.reasoning_effort) if chat.reasoning_effort else {}
        for name, value in implied.items():
            if given.get(name, value) != value:
                raise FieldError("reasoning_effort", f"contradicts chat_template_kwargs.{name}")
        return {**given, **implied}

    def _switches(self, effort: str) -> dict[str, Any]:
        """Sets the template's switch, and its nearest level. The higher wins a tie."""
        traits, is_on = self._traits, effort != "none"
        if is_on and not self.can_think:
            raise FieldError("reasoning_effort", unsupported="thinking with this model's template")
        if traits.switches_thinking and effort in ("none", "any"):
            return {"enable_thinking": is_on}
        if not is_on:
            if traits.efforts and effort not in traits.efforts:
                raise _always_thinks()
            return {"reasoning_effort": effort} if traits.efforts else {}
        switches: dict[str, Any] = {"enable_thinking": True} if traits.switches_thinking else {}
        if levels := [level for level in reversed(LEVELS) if level in traits.efforts]:
            wanted = LEVELS.index("medium" if effort == "any" else effort)
            switches["reasoning_effort"] = min(levels, key=lambda e: abs(LEVELS.index(e) - wanted))
        return switches

    def _history(self, chat: Chat) -> list[Message]:
        """Recasts what the model may have said, but its template would refuse, drop or misread."""
        messages = [
            self._printable(m, chat.has_raw_answers) if m["role"] == "assistant" else m
            for m in clean_messages(chat.messages)
        ]
        return messages if self._traits.prints_parallel_calls else list(_call_by_call(messages))

    def _printable(self, answer: Message, is_raw: bool) -> Message:
        content, calls = answer["content"], answer.get("tool_calls")
        if not (content or calls or self._traits.takes_empty_answers):
            return answer | {"content": " "}
        thinking, format = None if is_raw else self.format.thinking, self.format.calls
        if (
            thinking
            and thinking.close in content
            and not content.lstrip().startswith(thinking.open)
        ):
            # Unless it is given some reasoning, a template cuts it out of the content.
            answer = answer | {"reasoning_content": answer.get("reasoning_content") or "\n"}
        if calls and format and not self._traits.prints_calls:
            return answer | {"content": with_calls(content, format, calls), "tool_calls": []}
        return answer

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Surrounds a prompt with what the tokenizer would put around any text."""
        bare, whole = (self._tokenizer.encode("a", special) for special in (False, True))
        start = whole.index(bare[0])
        return whole[:start] + ids + whole[start + len(bare) :]


def _always_thinks() -> FieldError:
    return FieldError("reasoning_effort", unsupported="turning this model's thinking off")


def _call_by_call(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message, and then its result, since gpt-oss pairs them by order."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(str(messages[at].get("tool_call_id")), []).append(messages[at])
            at += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(str(call.get("id")), ()) if call.get("id") else ()
            message = {"role": "assistant", "content": ""}
        for unmatched in results.values():
            yield from unmatched
