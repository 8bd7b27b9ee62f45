"""Learns what a chat template can do, and what it teaches its model to write, by rendering trials.

A template's source proves nothing: some name a call's tags and never show the model its tools.
"""

import itertools
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .messages import Message
from .replies import (
    CALL_FORMATS,
    TAGGED_JSON,
    THINKING_FORMATS,
    Call,
    CallFormat,
    Markers,
    ReplyFormat,
    ReplyParser,
)
from .template import ANSWER, ARGUMENTS, QUESTION, TOOL, TOOLS, Tools, calling
from .tokenizer import Tokenizer

THOUGHT = "Trial thought"


@dataclass(frozen=True)
class TemplateTraits:
    format: ReplyFormat  # its `calls` is None unless the model both sees tools and can call them
    prints_calls: bool  # of earlier messages
    prints_parallel_calls: bool
    takes_empty_answers: bool
    switches_thinking: bool  # by the variable enable_thinking
    reads_effort: bool  # the variable reasoning_effort


def learn_traits(tokenizer: Tokenizer) -> TemplateTraits:
    def varies(variable: str, *values: object) -> bool:
        return (
            len({_render(tokenizer, [QUESTION], variables={variable: value}) for value in values})
            > 1
        )

    prompt = _render(tokenizer, [QUESTION], TOOLS)
    one, two = (_said(tokenizer, prompt, calling(count)) for count in (1, 2))
    calls = None
    if TOOL in prompt and TOOL in one:
        calls = next((format for format in CALL_FORMATS if _parses_back(format, one)), None)
    elif TOOL in prompt and TAGGED_JSON.open in prompt and '"arguments"' in prompt:
        calls = TAGGED_JSON  # it only describes calls, and leaves them to a message's content
    return TemplateTraits(
        format=ReplyFormat(
            next((m for m in THINKING_FORMATS if _thinks(tokenizer, m)), None), calls
        ),
        prints_calls=TOOL in one,
        prints_parallel_calls=two.count(ARGUMENTS["city"]) == 2,
        takes_empty_answers=bool(
            _render(tokenizer, [QUESTION, ANSWER | {"content": ""}, QUESTION])
        ),
        switches_thinking=varies("enable_thinking", True, False),
        reads_effort=varies("reasoning_effort", "low", "high"),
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


def _said(tokenizer: Tokenizer, prompt: str, answer: Message) -> str:
    """Gives what the template adds to `prompt` for an answer."""
    whole = _render(tokenizer, [QUESTION, answer], TOOLS)
    return whole[sum(itertools.takewhile(bool, map(operator.eq, prompt, whole))) :]


def _parses_back(format: CallFormat, said: str) -> bool:
    reply = "".join(said.rpartition(format.close or "}")[:2])  # without the end of the turn
    events = ReplyParser(ReplyFormat(calls=format), tools={TOOL}).feed(reply, is_last=True)
    return any(isinstance(e, Call) and json.loads(e.arguments) == ARGUMENTS for e in events)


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
