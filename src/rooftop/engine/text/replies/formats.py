"""The markers with which each family sets its thinking and its calls apart."""

from dataclasses import dataclass

from . import calls
from .values import GEMMA_QUOTE

EXACT_MARGIN = "\n\n"  # between thinking and a form that may begin with blank space


@dataclass(frozen=True)
class Markers:
    open: str
    close: str


@dataclass(frozen=True)
class CallFormat(Markers):
    """`read` takes what lies between the markers. Bare calls are the whole reply, and need none."""

    read: calls.ReadCalls
    inner: tuple[str, ...] = ()  # further markers, which may be special tokens too
    is_bare: bool = False
    needs_types: bool = False


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Markers | None = None
    calls: CallFormat | None = None

    def markers(self, has_tools: bool) -> list[str]:
        """Lists what a parser must see of a reply."""
        found = [self.thinking.open, self.thinking.close] if self.thinking else []
        if self.calls and not self.calls.is_bare and (has_tools or self == HARMONY):
            found += self.calls.open, self.calls.close, *self.calls.inner
        return found


THINK_TAGS = Markers("<think>", "</think>")  # Qwen, DeepSeek and most others
GEMMA_CHANNEL = Markers("<|channel>thought", "<channel|>")
MISTRAL_THINK = Markers("[THINK]", "[/THINK]")
THINKING_FORMATS = (THINK_TAGS, GEMMA_CHANNEL, MISTRAL_THINK)

TAGGED_JSON = CallFormat("<tool_call>", "</tool_call>", calls.json_objects)  # Qwen2.5, 3, SmolLM3
TAGGED_XML = CallFormat("<tool_call>", "</tool_call>", calls.xml_call, needs_types=True)  # Qwen3.5
GEMMA_CALL = CallFormat("<|tool_call>", "<tool_call|>", calls.gemma_call, (GEMMA_QUOTE,))
MISTRAL_CALL = CallFormat("[TOOL_CALLS]", "", calls.mistral_call, (calls.CALL_ID, calls.ARGS))
PHI_LIST = CallFormat("<|tool_call|>", "<|/tool_call|>", calls.json_list)
BARE_JSON = CallFormat("<|python_tag|>", "", calls.json_objects, is_bare=True)  # Llama 3
CALL_FORMATS = (TAGGED_JSON, TAGGED_XML, GEMMA_CALL, MISTRAL_CALL, PHI_LIST, BARE_JSON)

# A reply of gpt-oss is a series of messages, whose headers say what each is and whom it calls.
HEADER_MARKERS, BODY, END = ("<|start|>", "<|channel|>", "<|constrain|>"), "<|message|>", "<|end|>"
HARMONY = ReplyFormat(
    Markers(f"<|channel|>analysis{BODY}", END),
    CallFormat(BODY, "", calls.json_objects, HEADER_MARKERS),
)


def ends_with(prompt: str, marker: str) -> bool:
    return prompt.rstrip().endswith(marker)
