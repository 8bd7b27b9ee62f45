"""Learns what a chat template can do, and what it teaches its model to write, by rendering trials.

A template's source proves nothing: some name a call's tags and never show the model its tools.
"""

import itertools
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .messages import Message
from .replies import THINKING_FORMATS, Arguments, ReplyFormat, ReplyParser
from .replies.formats import (
    CALL_FORMATS,
    HARMONY,
    PHI_LIST,
    TAGGED_JSON,
    CallFormat,
    Markers,
    ends_with,
)
from .template import (
    ANSWER,
    ARGUMENTS,
    QUESTION,
    THOUGHT,
    TOOL,
    TOOLS,
    Tools,
    calling,
    with_tools_in_system,
)
from .tokenizer import Tokenizer

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_LEVELS = (
    "low",
    "medium",
    "high",
)  # its template prints any word, but the model knows these


@dataclass(frozen=True)
class TemplateTraits:
    format: ReplyFormat  # its `calls` is None if the template writes them in an unknown way
    prints_calls: bool  # of earlier messages
    prints_parallel_calls: bool
    takes_empty_answers: bool
    opens_thinking: bool  # unless a variable says otherwise
    switches_thinking: bool  # by the variable enable_thinking
    efforts: Sequence[str]  # the values that it takes for the variable reasoning_effort


def learn_traits(tokenizer: Tokenizer) -> TemplateTraits:
    def asked(**variables: object) -> str:
        return _render(tokenizer, [QUESTION], variables=variables)

    prompt = _render(tokenizer, [QUESTION], TOOLS)
    one, two = (_render(tokenizer, [QUESTION, calling(count)], TOOLS) for count in (1, 2))
    if _parses_back(HARMONY, one):
        format, efforts = HARMONY, list(HARMONY_LEVELS)
    else:
        thinking = next((m for m in THINKING_FORMATS if _thinks(tokenizer, m)), None)
        format = ReplyFormat(thinking, _call_format(tokenizer, prompt, one))
        by_effort = {e: asked(enable_thinking=True, reasoning_effort=e) for e in ("none", *LEVELS)}
        taken = {effort: text for effort, text in by_effort.items() if text}
        efforts = list(taken) if len(set(taken.values())) > 1 else []
    return TemplateTraits(
        format=format,
        prints_calls=tokenizer.lacks_tools or TOOL in _added(prompt, one),
        prints_parallel_calls=tokenizer.lacks_tools or two.count(ARGUMENTS["city"]) == 2,
        takes_empty_answers=bool(
            _render(tokenizer, [QUESTION, ANSWER | {"content": ""}, QUESTION])
        ),
        opens_thinking=bool(format.thinking and ends_with(asked(), format.thinking.open)),
        switches_thinking=asked(enable_thinking=True) != asked(enable_thinking=False),
        efforts=efforts,
    )


def _render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Tools = None,
    variables: Mapping[str, object] | None = None,
) -> str:
    """Gives the empty string for what the template refuses."""
    try:
        return tokenizer.render(messages, tools, variables, messages[-1]["role"] != "assistant")
    except ValueError:
        return ""


def _added(prompt: str, whole: str) -> str:
    return whole[sum(itertools.takewhile(bool, map(operator.eq, prompt, whole))) :]


def _call_format(tokenizer: Tokenizer, prompt: str, called: str) -> CallFormat | None:
    """`prompt` offers a tool, and `called` adds an answer that calls it."""
    if tokenizer.lacks_tools:
        return TAGGED_JSON
    if TOOL not in prompt:
        in_system = _render(tokenizer, with_tools_in_system([QUESTION], TOOLS))
        return PHI_LIST if TOOL in in_system else None
    if TOOL not in (answer := _added(prompt, called)):
        # SmolLM3's only describes calls, and leaves them to a message's content.
        return TAGGED_JSON if TAGGED_JSON.open in prompt and '"arguments"' in prompt else None
    for format in CALL_FORMATS:
        reply = answer[: answer.rfind("}") + 1] if format.is_bare else called
        if _parses_back(ReplyFormat(calls=format), reply):
            return format
    return None


def _parses_back(format: ReplyFormat, reply: str) -> bool:
    events = ReplyParser(format, tools={TOOL: {}}).feed(reply, is_last=True)
    return any(isinstance(e, Arguments) and json.loads(e.text) == ARGUMENTS for e in events)


def _thinks(tokenizer: Tokenizer, markers: Markers) -> bool:
    """A model thinks in markers that it has a token for, or that its template writes or removes."""
    if tokenizer.decode(tokenizer.encode(markers.close, False)[-1:], True) == markers.close:
        return True
    chats = [QUESTION], [QUESTION, {**calling(), "reasoning_content": THOUGHT}]
    switches = [{"enable_thinking": is_on} for is_on in (True, False)]
    written = [_render(tokenizer, chat, None, switch) for chat in chats for switch in switches]
    marked = ANSWER | {"content": markers.open + THOUGHT + markers.close + ANSWER["content"]}
    history = _render(tokenizer, [QUESTION, marked, QUESTION])
    is_removed = ANSWER["content"] in history and THOUGHT not in history
    return is_removed or any(markers.open in text for text in written)
