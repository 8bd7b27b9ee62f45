"""Fields of OpenAI, vLLM, SGLang and llama.cpp that would change an answer, and are not honoured.

A field that none of them defines is ignored, since front ends forward whatever their user set. So
is one that changes no answer, such as `user`, `metadata`, `store`, `priority` or `prediction`.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import Unsupported

# What a field asks for, and the values besides null with which it asks for nothing.
Refusals = Mapping[str, tuple[str, tuple[object, ...]]]


def each(what: str, **harmless: object) -> Refusals:
    return {name: (what, v if isinstance(v, tuple) else (v,)) for name, v in harmless.items()}


EVERYWHERE: Refusals = {
    **each("this kind of grammar; give Lark in grammar", ebnf="", structural_tag=()),
    **each("a pattern for JSON's blank space", guided_whitespace_pattern=()),
    **each("lists of words; use logit_bias", bad_words=[]),
    **each("the older form of tools", functions=[], function_call=("none", "auto")),
    **each("output other than text", modalities=["text"], audio=()),
    **each("web search", web_search_options=()),
    **each("moderation", moderation=()),
    **each("levels of verbosity", verbosity="medium"),
    **each("continuing a message; use /v1/completions", continue_final_message=False),
    **each("inserting text", suffix="", input_prefix="", input_suffix="", n_indent=0),
    **each("choosing among samples", best_of=1, use_beam_search=False, length_penalty=1),
    **each("this name of a field; use min_tokens", min_new_tokens=0),
    **each("this name of a field; use max_tokens", n_predict=-1, max_new_tokens=()),
    **each("this name of a field; use n", n_cmpl=1),
    **each("this name of a field; use repetition_penalty", repeat_penalty=1),
    **each("this name of a field; use include_stop_str_in_output", no_stop_trim=False),
    **each("sampling options in an object of their own", sampling_params={}),
    **each("this way to stop", stop_regex=("", []), repetition_detection=()),
    **each("a limit of time", t_max_predict_ms=(0, -1)),
    **each("cutting a prompt short", truncate_prompt_tokens=(), n_keep=0, n_discard=0),
    **each("a template in a request; see --chat-template", chat_template=""),
    **each("documents; put them in a message", documents=[]),
    **each("this kind of prompt", prompt_embeds=(), input_ids=(), image_data=[]),
    **each("sessions; send the whole prompt", session_params={}),
    **each("an adapter for a request; see --adapter", lora=[], lora_path=""),
    **each(
        "this sampler",
        typical_p=1,
        tfs_z=1,
        top_n_sigma=(-1, 0),
        mirostat=0,
        dynatemp_range=0,
        xtc_probability=0,
        dry_multiplier=0,
        adaptive_target=-1,
        min_keep=(0, 1),
        repeat_last_n=-1,
        samplers=[],
    ),
    **each("watermarks", watermarking=False, watermark=({}, {"enabled": False})),
    **each(
        "extensions of the sampler",
        logits_processors=[],
        custom_logit_processor="",
        custom_params={},
        vllm_xargs={},
    ),
    **each(
        "a budget for thinking",
        thinking_token_budget=-1,
        thinking_budget_tokens=-1,
        reasoning_budget=-1,
    ),
    **each("this switch; use reasoning_effort", reasoning={}),
    **each(
        "other ways to report reasoning and calls",
        include_reasoning=True,
        separate_reasoning=True,
        stream_reasoning=True,
        reasoning_format=("auto", "deepseek"),
        parse_tool_calls=True,
    ),
    **each("this field; use echo and logprobs in /v1/completions", prompt_logprobs=()),
    **each(
        "these forms of log-probs",
        logprob_token_ids=[],
        return_tokens_as_token_ids=False,
        n_probs=0,
        post_sampling_probs=False,
    ),
    **each(
        "returning this",
        return_hidden_states=False,
        return_routed_experts=False,
        return_prompt_text=False,
        response_fields=[],
    ),
}
IN_CHATS: Refusals = {
    **EVERYWHERE,
    **each("echo in a chat", echo=False),
    **each("text outside the messages of a chat", prompt=("", []), system=("", [])),
}
IN_COMPLETIONS: Refusals = {
    **EVERYWHERE,
    **each("this field in a completion; give the number in logprobs", top_logprobs=0),
    **each(
        "this field in a completion, which has no template",
        messages=[],
        system=("", []),
        tools=[],
        tool_choice=("auto", "none"),
        chat_template_kwargs={},
        reasoning_effort="none",
        add_generation_prompt=False,
    ),
}
BEYOND_CHATS: Refusals = {
    **EVERYWHERE,
    **each(
        "this field here; use /v1/chat/completions",
        n=1,
        stop=[],
        max_completion_tokens=(),
        logprobs=False,
        top_logprobs=0,
        echo=False,
        reasoning_effort=(),
        add_generation_prompt=True,
        add_special_tokens=False,
        skip_special_tokens=True,
        include_stop_str_in_output=False,
        return_token_ids=False,
    ),
}
IN_MESSAGES: Refusals = {
    **each("the older form of calls; use tool_calls", function_call={}),
    **each("input other than text", audio=(), images=[]),
    **each("continuing a message; use /v1/completions", prefix=False, partial=False),
    **each("tools in a message", tools=[]),
    **each("this name of a field; use reasoning_content", thinking=""),
}
IN_FUNCTIONS = each("loading a tool later", defer_loading=False)


def refuse(fields: Mapping[str, Any] | None, refusals: Refusals, path: str = "") -> None:
    for name, value in (fields or {}).items():
        if name in refusals and value is not None:
            what, harmless = refusals[name]
            if value not in harmless:
                raise Unsupported(path + name, what)
