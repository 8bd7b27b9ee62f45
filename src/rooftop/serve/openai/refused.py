"""Fields of OpenAI, vLLM, SGLang and llama.cpp that would change an answer, and are not honoured.

A field that none of them defines is ignored, since front ends forward whatever their user set. So
is one that changes no answer, such as `user`, `metadata`, `store`, `priority` or `prediction`.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import Unsupported

# What a field asks for, and the values besides null with which it asks for nothing.
Refusals = Mapping[str, tuple[str, tuple[object, ...]]]


def _each(what: str, **harmless: object) -> Refusals:
    return {name: (what, v if isinstance(v, tuple) else (v,)) for name, v in harmless.items()}


EVERYWHERE: Refusals = {
    **_each("JSON mode or schemas", response_format=({"type": "text"}, {})),
    **_each(
        "constrained output",
        structured_outputs={},
        guided_json=(),
        guided_regex=(),
        guided_choice=(),
        guided_grammar=(),
        structural_tag=(),
        json_schema=(),
        regex="",
        ebnf="",
        grammar="",
    ),
    **_each("lists of tokens or words; use logit_bias", allowed_token_ids=(), bad_words=[]),
    **_each('a forced tool; use "auto" or "none"', tool_choice=("auto", "none")),
    **_each("the older form of tools", functions=[], function_call=("none", "auto")),
    **_each("output other than text", modalities=["text"], audio=()),
    **_each("web search", web_search_options=()),
    **_each("moderation", moderation=()),
    **_each("levels of verbosity", verbosity="medium"),
    **_each("continuing a message; use /v1/completions", continue_final_message=False),
    **_each("inserting text", suffix="", input_prefix="", input_suffix="", n_indent=0),
    **_each("choosing among samples", best_of=1, use_beam_search=False, length_penalty=1),
    **_each("a least length", min_tokens=0, min_new_tokens=0),
    **_each("this name of a field; use max_tokens", n_predict=-1, max_new_tokens=()),
    **_each("this name of a field; use n", n_cmpl=1),
    **_each("this name of a field; use repetition_penalty", repeat_penalty=1),
    **_each("this name of a field; use include_stop_str_in_output", no_stop_trim=False),
    **_each("sampling options in an object of their own", sampling_params={}),
    **_each("stop ids; give their text in stop", stop_token_ids=[]),
    **_each("this way to stop", stop_regex=("", []), repetition_detection=()),
    **_each("a limit of time", t_max_predict_ms=(0, -1)),
    **_each("cutting a prompt short", truncate_prompt_tokens=(), n_keep=0, n_discard=0),
    **_each("a template in a request; see --chat-template", chat_template=""),
    **_each("documents; put them in a message", documents=[]),
    **_each("this kind of prompt", prompt_embeds=(), input_ids=(), image_data=[]),
    **_each("sessions; send the whole prompt", session_params={}),
    **_each("an adapter for a request; see --adapter", lora=[], lora_path=""),
    **_each(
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
    **_each("watermarks", watermarking=False, watermark=({}, {"enabled": False})),
    **_each(
        "extensions of the sampler",
        logits_processors=[],
        custom_logit_processor="",
        custom_params={},
        vllm_xargs={},
    ),
    **_each(
        "a budget for thinking",
        thinking_token_budget=-1,
        thinking_budget_tokens=-1,
        reasoning_budget=-1,
    ),
    **_each("this switch; use reasoning_effort", reasoning={}),
    **_each(
        "other ways to report reasoning and calls",
        include_reasoning=True,
        separate_reasoning=True,
        stream_reasoning=True,
        reasoning_format=("auto", "deepseek"),
        parse_tool_calls=True,
    ),
    **_each("this field; use echo and logprobs in /v1/completions", prompt_logprobs=()),
    **_each(
        "these forms of log-probs",
        logprob_token_ids=[],
        return_tokens_as_token_ids=False,
        n_probs=0,
        post_sampling_probs=False,
    ),
    **_each(
        "returning this",
        return_hidden_states=False,
        return_routed_experts=False,
        return_prompt_text=False,
        response_fields=[],
    ),
}
IN_CHATS: Refusals = {
    **EVERYWHERE,
    **_each("echo in a chat", echo=False),
    **_each("text outside the messages of a chat", prompt=("", []), system=("", [])),
}
IN_COMPLETIONS: Refusals = {
    **EVERYWHERE,
    **_each("this field in a completion; give the number in logprobs", top_logprobs=0),
    **_each(
        "this field in a completion, which has no template",
        messages=[],
        system=("", []),
        tools=[],
        chat_template_kwargs={},
        reasoning_effort="none",
        add_generation_prompt=False,
    ),
}
IN_MESSAGES: Refusals = {
    **_each("the older form of calls; use tool_calls", function_call={}),
    **_each("input other than text", audio=(), images=[]),
    **_each("continuing a message; use /v1/completions", prefix=False, partial=False),
    **_each("tools in a message", tools=[]),
    **_each("this name of a field; use reasoning_content", thinking=""),
}
IN_FUNCTIONS: Refusals = {
    **_each("holding arguments to a schema", strict=False),
    **_each("loading a tool later", defer_loading=False),
}


def refuse(fields: Mapping[str, Any] | None, refusals: Refusals, path: str = "") -> None:
    for name, value in (fields or {}).items():
        if name in refusals and value is not None:
            what, harmless = refusals[name]
            if value not in harmless:
                raise Unsupported(path + name, what)
