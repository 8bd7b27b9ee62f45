"""Real chat templates over a small tokenizer, in which each family's markers are special."""

import functools
import importlib.util
import re
from pathlib import Path

from huggingface_hub import hf_hub_download

from rooftop.engine.text.tokenizer import Tokenizer

from ...checkpoints import byte_tokenizer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLLM3_COMMIT = "fcdab600285a1a9288ed2b08a38e2499bb9cca79"
MARKER = re.compile(r'<\|[\w/"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>')
# It has the habits of Mistral 7B v0.3's and Nemo's, which `trl` lacks.
OLDER_MISTRAL = """
{%- set rule = messages[0].content ~ "\\n\\n" if messages[0].role == "system" %}<s>
{%- set asked = messages | selectattr("role", "eq", "user") | list | last %}
{%- for m in messages if m.role in ("user", "assistant") and not m.tool_calls %}
{{- raise_exception("roles must alternate") if (m.role == "user") != (loop.index is odd) }}
{%- endfor %}
{%- for m in messages %}
{%- if m.role == "user" %}
{%- if tools and m == asked %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif -%}
[INST] {{ rule if loop.last }}{{ m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS] [
{%- for c in m.tool_calls %}{{ raise_exception("nine") if c.id | length != 9 }}
{{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}
{%- endfor %}]</s>
{%- elif m.role == "assistant" %} {{ m.content }}</s>
{%- elif m.role == "tool" %}[TOOL_RESULTS] {{ m.content }}[/TOOL_RESULTS]
{%- endif %}{% endfor %}"""


def template_of(name):
    if name == "older_mistral":
        return OLDER_MISTRAL
    if name == "smollm3":
        file = hf_hub_download(SMOLLM3, "chat_template.jinja", revision=SMOLLM3_COMMIT)
    else:  # importing trl would take seconds
        file = Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja"
    return Path(file).read_text(encoding="utf-8")


@functools.cache
def tokenizer_of(name, *more_markers):
    backend = byte_tokenizer()
    backend.chat_template = template_of(name)
    markers = {*MARKER.findall(backend.chat_template), *more_markers}
    backend.add_tokens(sorted(markers), special_tokens=True)
    return Tokenizer(backend)
