"""A field that would change the answer is honoured, or gets a 400 that names it."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionAssistantMessageParam
from openai.types.chat import completion_create_params as chat_create_params

from ..checkpoints import random_ids
from ..engine.executors import engine_on
from .servers import CHAT, HELLO, TEXT, ledger_engine, served
from .test_tools import QWEN, TURNS

# Each field with a value that asks for something, and one that clients send to ask for nothing.
REFUSED = {
    "bad_words": (["fox"], []),
    "min_new_tokens": (5, 0),
    "structural_tag": ("{}", None),
    "ebnf": ('root ::= "a"', None),
    "truncate_prompt_tokens": (3, None),
    "chat_template": ("{{ 1 }}", ""),
    "system": ("Be brief.", ""),
    "samplers": (["top_k"], []),
    "moderation": ({"model": "omni-moderation-latest"}, None),
    "verbosity": ("low", "medium"),
    "documents": ([{"text": "a"}], []),
    "lora_path": ("other", None),
    "stop_regex": ("a", None),
    "n_predict": (3, -1),
    "repeat_penalty": (1.3, 1.0),
    "typical_p": (0.5, 1.0),
    "mirostat": (2, 0),
    "include_reasoning": (False, True),
    "thinking_token_budget": (9, None),
    "return_tokens_as_token_ids": (True, False),
}
# These say nothing about the answer.
IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


@pytest.fixture(scope="module")
def server():
    with served(ledger_engine()) as server:
        yield server


def prompt_of(server, messages=HELLO, **fields):
    reply = server.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    return server.engine.tokenizer.decode(reply["prompt_token_ids"], special_tokens=True)


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_is_not_honoured_is_refused_unless_it_asks_for_nothing(server, name):
    asking, idle = REFUSED[name]
    for path, body in ((CHAT, {"messages": HELLO}), (TEXT, {"prompt": "a"})):
        assert server.refusal(path, **body, **{name: asking}) == name
        server.post(path, **body, max_tokens=1, **{name: idle})


def test_a_trainers_fields_give_the_engines_own_samples(saved_llama):
    fields = {"temperature": 9.0, "seed": 3, "top_k": -1, "max_tokens": 4, "min_tokens": 2}
    fields |= {"allowed_token_ids": [40, 50, 60], "stop_token_ids": [50]}
    fields |= {"logprobs_mode": "processed"}
    with served(engine_on("float32", saved_llama)) as server:
        expected = server.engine.generate_batch([[5, 6]], n=4, logprobs=True, **fields)
        reply = server.post(TEXT, prompt=[5, 6], n=4, logprobs=5, return_token_ids=True, **fields)
    assert len({done.finish_reason for done in expected}) == 2
    for choice, done in zip(reply["choices"], expected, strict=True):
        assert (choice["token_ids"], choice["seed"]) == (done.token_ids, done.seed)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(done.logprobs, abs=1e-5)
        assert len(choice["logprobs"]["top_logprobs"][0]) == 2


def test_a_trainers_bad_fields_are_named(server):
    for name, value, more in (
        ("stop_token_ids", [10**6], {}),
        ("allowed_token_ids", [10**6], {}),
        ("allowed_token_ids", [], {}),
        ("allowed_token_ids", [5], {"regex": "a"}),
        ("allowed_token_ids", [1], {"min_tokens": 1}),
        ("min_tokens", 9, {"max_tokens": 8}),
        ("min_tokens", 1, {"regex": "a"}),
        ("logprobs_mode", "cooked", {}),
    ):
        for path, body in ((CHAT, {"messages": HELLO}), (TEXT, {"prompt": "a"})):
            assert server.refusal(path, **body, **more, **{name: value}) == name


def test_a_completion_with_max_tokens_null_runs_to_the_end_of_the_context(server):
    asked = {"prompt": [5], "ignore_eos": True}
    assert server.post(TEXT, **asked)["usage"]["completion_tokens"] == 16
    usage = server.post(TEXT, **asked, max_tokens=None, min_tokens=300)["usage"]
    assert usage["total_tokens"] == server.engine.max_context


def test_no_field_of_the_sdk_goes_unread(server):
    """A field that is read refuses a value that could mean nothing."""
    nonsense = [[{"?": 1}]]
    for path, fields, body in (
        (CHAT, chat_create_params.CompletionCreateParamsStreaming, {"messages": HELLO}),
        (TEXT, completion_create_params.CompletionCreateParamsStreaming, {"prompt": "a"}),
    ):
        for name in sorted(fields.__annotations__.keys() - IGNORED):
            assert server.refusal(path, **body | {name: nonsense}).startswith(name)
    for name in ChatCompletionAssistantMessageParam.__annotations__:
        message = {"role": "assistant", "content": "a", name: nonsense}
        assert server.refusal(CHAT, messages=[*HELLO, message]).startswith(f"messages[1].{name}")


def test_a_field_of_the_other_route_is_refused(server):
    assert server.refusal(CHAT, messages=HELLO, echo=True) == "echo"
    assert server.refusal(CHAT, messages=HELLO, prompt="a") == "prompt"
    assert server.refusal(TEXT, messages=HELLO, prompt="a") == "messages"
    for name, value in (("top_logprobs", 2), ("tools", [{}]), ("chat_template_kwargs", {"a": 1})):
        assert server.refusal(TEXT, prompt="a", **{name: value}) == name


def test_a_message_loses_none_of_its_fields(server):
    def said(**fields):
        return [*HELLO, {"role": "assistant", **fields}, *HELLO]

    older = said(function_call={"name": "f", "arguments": "{}"})
    assert server.refusal(CHAT, messages=older) == "messages[1].function_call"
    server.post(CHAT, messages=said(content="Yes.", function_call={}), max_tokens=1)
    both = said(reasoning="a", reasoning_content="b")
    assert server.refusal(CHAT, messages=both) == "messages[1].reasoning"
    with served(ledger_engine(QWEN)) as qwen:
        assert "(Hm.)Yes." in prompt_of(qwen, said(content="Yes.", reasoning="Hm."))


def test_a_refusal_is_what_the_assistant_said(server):
    parts, plain = [{"type": "refusal", "refusal": "No."}], {"content": "No."}
    prompts = {
        prompt_of(server, [*HELLO, {"role": "assistant", **fields}, *HELLO])
        for fields in ({"content": parts}, {"refusal": "No."}, plain)
    }
    assert len(prompts) == 1


def test_only_the_same_salt_shares_the_cache(server):
    def cached(**salt):
        reply = server.post(TEXT, prompt=random_ids(33), max_tokens=1, **salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt=salt) for salt in ("a", "a", "b", None)] == [0, 32, 0, 0]
    assert server.refusal(TEXT, prompt="a", cache_salt="") == "cache_salt"


def test_the_switches_of_the_prompt(server):
    usual = prompt_of(server)
    assert prompt_of(server, add_generation_prompt=False) + "assistant:" == usual
    assert prompt_of(server, add_special_tokens=True) == "<s>" + usual
    for adds, ids in ((None, [0, 66]), (True, [0, 66]), (False, [66])):
        reply = server.post(TEXT, prompt="a", add_special_tokens=adds, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == ids


def test_the_switches_of_the_text():
    with served(ledger_engine()) as server:
        server.says("the<s> fox! Go")
        for fields, text in (
            ({"stop": "!"}, "the fox"),
            ({"stop": "!", "include_stop_str_in_output": True}, "the fox!"),
            ({"skip_special_tokens": False}, "the<s> fox! Go"),
        ):
            chat = server.post(CHAT, messages=HELLO, **fields)["choices"][0]
            raw = server.post(TEXT, prompt="a", logprobs=0, **fields)["choices"][0]
            assert chat["message"]["content"] == raw["text"] == text
        assert raw["logprobs"]["text_offset"][-1] == len(text)


def test_no_effort_turns_thinking_off_where_it_can(server):
    assert prompt_of(server, reasoning_effort="none") == prompt_of(server)
    assert server.refusal(CHAT, messages=HELLO, reasoning_effort="high") == "reasoning_effort"
    with served(ledger_engine(QWEN)) as qwen:
        assert prompt_of(qwen, reasoning_effort="none").endswith("<think></think>")
        torn = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
        assert qwen.refusal(CHAT, messages=HELLO, **torn) == "reasoning_effort"
    with served(ledger_engine(TURNS + "<think>\n")) as always:
        assert always.refusal(CHAT, messages=HELLO, reasoning_effort="none") == "reasoning_effort"
    with served(ledger_engine("{{ reasoning_effort }}" + TURNS)) as levelled:
        assert prompt_of(levelled, reasoning_effort="high").startswith("high[user]")


def test_a_whole_number_may_have_a_point(server):
    def choices(number):
        counts = dict.fromkeys(("max_tokens", "n", "seed", "top_k", "logprobs"), number(2))
        return server.post(TEXT, prompt=[number(5)], **counts)["choices"]

    assert choices(float) == choices(int)
    assert server.post("/detokenize", tokens=[66.0]) == {"prompt": "a"}
    assert server.refusal(TEXT, prompt="a", max_tokens=2.5) == "max_tokens"
    assert server.refusal(TEXT, prompt="a", seed=1e18) == "seed"


def test_so_may_one_of_the_generation_config():
    config = {"max_new_tokens": 12.0, "top_k": 20.0}
    with served(ledger_engine(generation_config=config)) as server:
        assert server.post(TEXT, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 12
