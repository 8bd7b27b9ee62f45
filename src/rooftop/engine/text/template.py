"""What a chat template does with a request, learnt by rendering and never from its source."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .controls import secret_digits
from .messages import Message
from .replies.formats import PHI_LIST, TAGGED_JSON
from .teaching import taught

Tools = Sequence[Mapping[str, Any]] | None
Render = Callable[[list[Message], Tools], str]

ID_CHARACTERS = 9  # the only length that Mistral's older templates take
RULE_WITH_TOOLS = "You are a helpful assistant with some tools."  # as Phi-4-mini was taught

THOUGHT = "Trial thought"
TOOL, ARGUMENTS = "trial_tool", {"city": "Trialtown"}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": TOOL, "description": "", "parameters": _PARAMETERS}}
]
QUESTION: Message = {"role": "user", "content": "Why?"}
ANSWER: Message = {"role": "assistant", "content": "Trial answer"}
_RULE: Message = {"role": "system", "content": "Trial rule"}
_RESULT: Message = {"role": "tool", "content": "Seen.", "tool_call_id": "trial0000", "name": TOOL}


def calling(count: int = 1, text: str = "") -> Message:
    """Makes a trial answer with that many calls."""
    function = {"name": TOOL, "arguments": ARGUMENTS}
    calls = [{"id": f"trial{i:04}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "content": text, "tool_calls": calls}


# A chat for each role, which needs only the roles before it.
_TRIALS = {
    "user": [QUESTION],
    "assistant": [QUESTION, ANSWER, QUESTION],
    "system": [_RULE, QUESTION],
    "tool": [QUESTION, calling(), _RESULT],
}


class Habits:
    """This is the form in which one template wants its messages, and what it writes around them."""

    def __init__(self, render: Render, tools: Tools) -> None:
        self.markup = ""
        self._wants_parts: set[str] = set()  # the roles whose content must be a list
        self._drops_names: set[str] = set()  # of these roles
        self._wants_calls_alone = self._wants_one_system = self._wants_no_system = False
        self._wants_short_ids = self._wants_thinking_key = self._wants_one_answer = False
        self._with_text = {"content", "reasoning_content"}  # if that is parted from the calls
        self._wants_whole_tools = self._wants_tools_in_system = False
        self.lacks_tools = self._refuses_system = self._loses_system_in_loops = False

        def prompt_of(chat: list[Message], tools: Tools = tools) -> str | None:
            with contextlib.suppress(ValueError):
                self.markup += (prompt := render(*self.fitted(chat, tools)))
                return prompt
            return None

        def shows(text: str, chat: list[Message]) -> bool:
            return text in (prompt_of(chat) or "")

        def drops_rules(chat: list[Message]) -> bool:
            """A template that refuses a chat in so many words is not overruled."""
            prompt, rules = prompt_of(chat), (m["content"] for m in chat if m["role"] == "system")
            return prompt is not None and any(rule not in prompt for rule in rules)

        for role, chat in _TRIALS.items():
            text = next(message["content"] for message in chat if message["role"] == role)
            if not shows(text, chat):
                self._wants_parts.add(role)
                if not shows(text, chat):
                    self._wants_parts.remove(role)
            named = [m | {"name": "Trialist"} if m["role"] == role else m for m in chat]
            if not shows("Trialist", named):
                self._drops_names.add(role)
        waiting = [QUESTION, calling(text="Wait."), _RESULT]
        prompts = prompt_of(waiting) or "", prompt_of([*waiting, ANSWER, QUESTION]) or "Wait."
        self._wants_calls_alone = any(
            "Wait." not in prompt.partition(ARGUMENTS["city"])[0] for prompt in prompts
        )
        self._wants_one_answer = not prompt_of([*waiting, ANSWER, QUESTION]) and bool(
            prompt_of([*_TRIALS["tool"], ANSWER, QUESTION])
        )
        self._wants_thinking_key = shows(THOUGHT, _calling_with(thinking=THOUGHT)) and not shows(
            THOUGHT, _calling_with(reasoning_content=THOUGHT)
        )
        if not shows(THOUGHT, _calling_with(content="Wait.", reasoning_content=THOUGHT)):
            self._with_text.remove("reasoning_content")
        long_id = [calling()["tool_calls"][0] | {"id": "call_" + "0" * 24}]
        self._wants_short_ids = bool(prompt_of(_calling_with())) and not prompt_of(
            _calling_with(tool_calls=long_id)
        )
        late = [_RULE, QUESTION, ANSWER, _RULE | {"content": "Later rule"}, QUESTION]
        self._wants_one_system = drops_rules(late)
        self._wants_no_system = drops_rules(_TRIALS["system"])
        # Mistral's older templates show it only within a last message of the user's.
        self._loses_system_in_loops = drops_rules([_RULE, *_TRIALS["tool"]])
        if tools:
            least = [{"type": "function", "function": {"name": TOOL}}]
            self._wants_whole_tools = prompt_of([QUESTION], least) is None
            in_system = with_tools_in_system([QUESTION], tools)
            if not shows(TOOL, [QUESTION]) and shows(TOOL, in_system):
                self._wants_tools_in_system = True
                self.markup += PHI_LIST.open + PHI_LIST.close
        self._refuses_system = prompt_of(_TRIALS["system"]) is None
        offers = (
            prompt_of(c, TOOLS) for c in ([QUESTION], with_tools_in_system([QUESTION], TOOLS))
        )
        if prompt_of([QUESTION]) and not any(TOOL in (offer or "") for offer in offers):
            self.lacks_tools = True
            self.markup += TAGGED_JSON.open + TAGGED_JSON.close

    def fitted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Recasts whatever the template would pass over into a form that it shows."""
        if self.lacks_tools and (tools or any("tool_calls" in message for message in messages)):
            messages, tools = taught(messages, tools), None
            messages = _without_system(messages) if self._refuses_system else messages
        if tools and self._wants_whole_tools:
            tools = list(map(_whole_tool, tools))
        if tools and self._wants_tools_in_system:
            messages = with_tools_in_system(messages, tools)
        if self._wants_short_ids:
            messages = list(map(_with_short_ids, messages))
        if self._wants_thinking_key:
            messages = list(map(_with_thinking_key, messages))
        messages = [_name_in_text(m) if m["role"] in self._drops_names else m for m in messages]
        if self._wants_no_system or (
            self._loses_system_in_loops and messages[-1]["role"] == "tool"
        ):
            messages = _without_system(messages)
        elif self._wants_one_system:
            messages = _with_one_system(messages)
        if self._wants_calls_alone:
            messages = [each for message in messages for each in self._text_then_calls(message)]
        if self._wants_one_answer:
            messages = _with_one_answer_a_turn(messages)
        return [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self._wants_parts
            else message
            for message in messages
        ], tools

    def without_idle_names(self, messages: list[Message]) -> list[Message]:
        """A sole assistant's name only repeats its role, and the model would copy it from text."""
        names = {message.get("name") for message in messages if message["role"] == "assistant"}
        if "assistant" not in self._drops_names or len(names - {None}) != 1:
            return messages
        return [_nameless(m) if m["role"] == "assistant" else m for m in messages]

    def _text_then_calls(self, message: Message) -> list[Message]:
        """Llama 3's template shows either a message's text or its calls. Gemma 4's swaps them."""
        if "tool_calls" not in message or not message["content"].strip():
            return [message]
        text = {key: value for key, value in message.items() if key in self._with_text}
        rest = {key: value for key, value in message.items() if key not in text}
        return [{"role": message["role"], **text}, rest | {"content": ""}]


def with_tools_in_system(messages: list[Message], tools: Tools) -> list[Message]:
    """Phi-4-mini's template takes the tools as JSON text, from a system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": RULE_WITH_TOOLS}, *messages]
    functions = [tool.get("function", tool) for tool in tools or ()]
    return [messages[0] | {"tools": json.dumps(functions, ensure_ascii=False)}, *messages[1:]]


def _calling_with(**fields: object) -> list[Message]:
    return [QUESTION, calling() | fields, _RESULT]


def _whole_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    least = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": {**least, **tool.get("function", tool)}}


def _with_short_ids(message: Message) -> Message:
    def short(name: object) -> str:
        if isinstance(name, str) and len(name) == ID_CHARACTERS:
            return name
        return hashlib.sha256(ascii(name or "").encode()).hexdigest()[:ID_CHARACTERS]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _with_thinking_key(message: Message) -> Message:
    return {"thinking" if key == "reasoning_content" else key: v for key, v in message.items()}


def _nameless(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "name"}


def _is_named(message: Message) -> bool:
    """A name says nothing if it repeats the role, or the call that a result answers."""
    return message["role"] not in ("tool", message.get("name", message["role"]))


def _name_in_text(message: Message) -> Message:
    """Small models copy a name before a colon into their answer, but not one in brackets."""
    if not _is_named(message):
        return message
    return _nameless(message) | {"content": f"[{message['name']}] {message['content']}"}


def _with_one_system(messages: list[Message]) -> list[Message]:
    rules = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_joined(rules), *others] if rules else others


def _without_system(messages: list[Message]) -> list[Message]:
    """The system's text goes before the user's first words, as in Gemma's own template."""
    first, *rest = _with_one_system(messages)
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [_joined([first, rest[0]]), *rest[1:]]
    return [first | {"role": "user"}, *rest]


def _with_one_answer_a_turn(messages: list[Message]) -> list[Message]:
    """Mistral's older templates want one text between two of the user's, however many calls."""
    fitted: list[Message] = []
    said: int | None = None  # where the text of this turn is
    for message in messages:
        if message["role"] == "user":
            if said is None and fitted and fitted[-1]["role"] == "tool":
                fitted.append({"role": "assistant", "content": " "})
            said = None
        elif message["role"] == "assistant" and "tool_calls" not in message:
            message = message if said is None else _joined([fitted.pop(said), message])
            said = len(fitted)
        fitted.append(message)
    return fitted


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(filter(None, (m["content"] for m in messages)))}


def check_shown(render: Render, messages: list[Message], tools: Tools) -> None:
    """Renders the request with a tag on each thing that it holds, and refuses if one is lost."""
    tags = _Tags()
    tagged_tools = tools and [tags.on_tool(number, tool) for number, tool in enumerate(tools)]
    tagged = [tags.on_message(number, message) for number, message in enumerate(messages)]
    if lost := tags.first_lost(render(tagged, tagged_tools)):
        raise ValueError(f"the model's chat template would leave {lost} out of the prompt")


class _Tags:
    def __init__(self) -> None:
        self._secret = secret_digits()
        self._wanted: list[tuple[str, str, int]] = []  # a tag, what it is on, and its least count

    def on_tool(self, number: int, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        function = tool.get("function", tool)
        tag = self._new(f"tool {number} of the tools")
        tagged = {**function, "name": function["name"] + tag}
        return tagged if function is tool else {**tool, "function": tagged}

    def on_message(self, number: int, message: Message) -> Message:
        role, tagged = message["role"], dict(message)
        which = f"message {number} (role {role!r:.40})"
        if message["content"].strip():
            # Templates cut the old thinking off the start of an answer on purpose.
            tag = self._new(f"the text of {which}", times=1 if role == "assistant" else 2)
            tagged["content"] = tag + message["content"] + tag
        if _is_named(message):
            tagged["name"] = f"{message['name']}{self._new(f'the name of {which}')}"
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [
                self._on_call(f"call {i} of {which}", call) for i, call in enumerate(calls)
            ]
        return tagged

    def first_lost(self, prompt: str) -> str | None:
        shown = Counter(after[:8] for after in prompt.split(self._secret)[1:])
        return next((what for tag, what, times in self._wanted if shown[tag] < times), None)

    def _on_call(self, which: str, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call["function"]
        name = function["name"] + self._new(which)
        arguments = {
            key: value + self._new(f"an argument of {which}") if isinstance(value, str) else value
            for key, value in function["arguments"].items()
        }
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def _new(self, what: str, times: int = 1) -> str:
        self._wanted.append((tag := f"{len(self._wanted):08}", what, times))
        return self._secret + tag
