"""What the routes answer, judged by the same engine called in process."""

import pytest
import torch

from rooftop import Sampling
from rooftop.engine.executor import Samples
from rooftop.engine.generation import Inbox
from rooftop.serve.jobs import checkpoint_defaults

from ..checkpoints import byte_tokenizer, random_ids
from ..emulator import GPU
from ..engine.executors import engine_on
from .servers import CHAT, HELLO, TEXT, ledger_engine, served

SEEDED = {"temperature": 2, "seed": 5, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module", params=["float32", GPU])
def server(request, saved_llama):
    with served(engine_on(request.param, saved_llama, prefix_cache=True)) as server:
        yield server


def ids_of(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2, "temperature": 0.4},
        {"frequency_penalty": -2, "temperature": 0.4},
        {"logit_bias": {7: 12}},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_engine(server, fields):
    reply = server.post(CHAT, messages=HELLO, return_token_ids=True, **SEEDED | fields)
    expected = server.engine.generate(HELLO, **SEEDED | fields)
    without = SEEDED | {k: v for k, v in fields.items() if k == "temperature" and v}
    assert (
        ids_of(reply)
        == [expected.token_ids]
        != [server.engine.generate(HELLO, **without).token_ids]
    )
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": expected.text}


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_stream_joins_to_the_whole_reply(server, path):
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    body = (
        SEEDED
        | {"n": 2}
        | (chat if path == CHAT else {"prompt": "fox", "logprobs": 3, "echo": True})
    )
    server.post(path, **body)  # PyTorch's bits differ between a hit and a miss
    whole = server.post(path, **body)
    *chunks, last = server.post(path, **body, stream=True, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 24)
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for choice in whole["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        if path == CHAT:
            assert (
                "".join(p["delta"].get("content", "") for p in parts)
                == choice["message"]["content"]
            )
        else:
            assert "".join(part["text"] for part in parts) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [v for part in parts for v in part["logprobs"][key] or ()] == (values or [])


def test_n_samples_differ_and_repeat_as_a_group(server):
    def sample(**fields):
        return server.post(TEXT, prompt=[[5], [6]], n=3, return_token_ids=True, **SEEDED | fields)

    reply = sample()
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert ids_of(reply) == ids_of(sample())
    assert len(set(map(tuple, ids_of(reply) + ids_of(sample(seed=6))))) == 12
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (2, 74)
    for choice in reply["choices"]:
        alone = server.engine.generate(
            choice["prompt_token_ids"], **SEEDED | {"seed": choice["seed"]}
        )
        assert alone.token_ids == choice["token_ids"]
    unseeded = sample(seed=None)
    assert ids_of(sample(seed=unseeded["choices"][0]["seed"])) == ids_of(unseeded) != ids_of(reply)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_as_the_harness_does_on_a_warm_cache(server, max_tokens):
    """The generated token is the end token, and still has its entry."""
    ids = random_ids(70)
    server.post(TEXT, prompt=ids, max_tokens=1)
    body = {"echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {1: 100}}
    (choice,) = server.post(TEXT, prompt=[ids], max_tokens=max_tokens, **body)["choices"]
    scores, judged = choice["logprobs"], server.engine.logits(ids).log_softmax(-1).cpu()
    assert choice["finish_reason"] == ("stop" if max_tokens else "length")
    assert {len(column) for column in scores.values()} == {70 + max_tokens}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    chosen = judged[range(69), ids[1:]].tolist()
    assert scores["token_logprobs"][1:70] == pytest.approx(chosen, abs=1e-4)
    best = [max(top.values()) for top in scores["top_logprobs"][1:70]]
    assert best == pytest.approx(judged[:69].amax(1).tolist(), abs=1e-4)


def test_greedy_tokens_score_exactly_their_top_logprob(server):
    ids = [5, *server.engine.generate([5], max_tokens=20, ignore_eos=True).token_ids]
    reply = server.post(TEXT, prompt=ids, max_tokens=0, echo=True, logprobs=20)
    scores = reply["choices"][0]["logprobs"]
    assert scores["token_logprobs"][1:] == [max(top.values()) for top in scores["top_logprobs"][1:]]


def test_tokens_that_read_alike_leave_the_likelier(server):
    """Ids past the tokenizer's have no text."""
    reply = server.post(TEXT, prompt=random_ids(40), max_tokens=0, echo=True, logprobs=20)
    done = server.engine.generate(
        random_ids(40), max_tokens=0, prompt_logprobs=True, top_logprobs=20
    )
    blanks = [[v for t, v in top.items() if t >= 320] for top in done.prompt_top_logprobs]
    assert max(map(len, blanks)) > 1
    for values, top in zip(
        blanks, reply["choices"][0]["logprobs"]["top_logprobs"][1:], strict=True
    ):
        assert not values or top[""] == max(values)


def test_offsets_and_bytes_spell_the_text(server):
    prompt = "the fox 😀 jumps"
    choice = server.post(TEXT, prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"][0]
    places = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    whole = [(token, at) for token, at in places if not token.startswith(("<s>", "bytes:"))]
    assert (choice["text"], len(whole) > 3) == (prompt, True)
    assert all(prompt.startswith(token, at) for token, at in whole)

    bias = {"logit_bias": {0: -100, 1: -100}}
    choice = server.post(CHAT, messages=HELLO, logprobs=True, **SEEDED, **bias)["choices"][0]
    spelt = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert spelt.decode(errors="replace") == choice["message"]["content"]


def test_an_impossible_token_is_no_infinity_in_json(monkeypatch):
    with served(ledger_engine()) as server:
        put, samples = Inbox.put, Samples((5,), (-torch.inf,))
        monkeypatch.setattr(Inbox, "put", lambda to, e: put(to, e._replace(samples=samples)))
        reply = server.post(TEXT, prompt=[5], max_tokens=1, logprobs=0)
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [-9999]


def test_usage_reports_the_cached_tokens(server):
    def cached(ids):
        reply = server.post(TEXT, prompt=ids, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    ids, before = random_ids(130, seed=9), server.metric("cached_tokens_total")
    assert [cached(ids), cached(ids), cached([*ids[:64], 0, 0])] == [0, 128, 64]
    assert server.metric("cached_tokens_total") - before == 192


def test_metrics_count_drafts(server, monkeypatch):
    def put(to, event, put=Inbox.put):
        put(to, event._replace(samples=event.samples._replace(drafted=5, accepted=2)))

    names = "drafted_tokens_total", "accepted_tokens_total"
    before = [server.metric(name) for name in names]
    monkeypatch.setattr(Inbox, "put", put)
    server.post(TEXT, prompt=[5], max_tokens=1)
    assert [server.metric(name) for name in names] == [before[0] + 5, before[1] + 2]


def test_the_forms_that_clients_use_mean_the_same(server):
    def prompt_of(messages, **more):
        body = {"max_completion_tokens": 2, "max_tokens": 9, "ignore_eos": True} | more
        reply = server.post(CHAT, messages=messages, return_token_ids=True, **body)
        assert reply["usage"]["completion_tokens"] == 2
        return reply["prompt_token_ids"]

    plain = [{"role": "system", "content": "the fox"}, *HELLO]
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "fox"}]
    harmless = {"stop": None, "top_k": -1, "seed": -1, "tools": [], "num_ctx": 1, "user": "x"}
    harmless |= {"response_format": {"type": "text"}, "tool_choice": "auto", "model": "test"}
    expected = byte_tokenizer().apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert prompt_of(plain) == expected
    assert prompt_of([{"role": "developer", "content": parts}, *HELLO], **harmless) == expected


def test_the_tokenizer_routes(server):
    reference = byte_tokenizer()
    ids = server.post("/tokenize", prompt="naïve fox")["tokens"]
    assert ids == reference.encode("naïve fox")
    assert (
        server.post("/tokenize", prompt="naïve fox", add_special_tokens=False)["tokens"] == ids[1:]
    )
    assert server.post("/detokenize", tokens=ids) == {"prompt": "<s>naïve fox"}
    assert server.post("/detokenize", tokens=[]) == {"prompt": ""}
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", reference.chat_template)


def test_missing_fields_come_from_the_checkpoint_and_else_from_openai():
    assert checkpoint_defaults({"top_p": None}) == (Sampling(temperature=1), None)
    assert checkpoint_defaults({"do_sample": False, "temperature": 0.6})[0].temperature == 0
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p must be"):
        checkpoint_defaults({"top_p": 7})

    config, seen = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 3}, []
    with served(ledger_engine(generation_config=config)) as server:
        running = server.engine._worker.policy.running
        server.executor.before_step = lambda: seen.append(running[0].sampling)
        server.post(TEXT, prompt=[5], top_k=4, seed=1)
    assert seen[0] == Sampling(temperature=0.6, top_k=4, max_tokens=3, seed=1)

    with served(ledger_engine(context=100, kv_tokens=80)) as server:
        assert server.post(TEXT, prompt=[5], ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert server.post(CHAT, messages=HELLO, ignore_eos=True)["usage"]["total_tokens"] == 80
