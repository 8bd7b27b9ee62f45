"""Bad input, a full queue, clients that leave, faults, and the end of the server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from rooftop.serve.errors import ApiError
from rooftop.serve.openai.chat import ChatBody
from rooftop.serve.server import serving
from rooftop.serve.settings import MAX_BODY_BYTES, Settings

from ..engine.executors import Brake, eventually, free_pages
from .servers import CHAT, HELLO, TEXT, connect, events_of, ledger_engine, response_on, served

LONG = {"prompt": [5], "max_tokens": 400, "ignore_eos": True}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BROKEN_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "["}}]}


@pytest.fixture(scope="module")
def shared_server():
    with served(ledger_engine(kv_tokens=8192)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.executor.before_step = lambda: None


BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
    (CHAT, {"messages": [{"role": "user", "content": [7]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": IMAGE}, "messages[0].content[0]"),
    (CHAT, {"messages": [BROKEN_CALL]}, "messages[0].tool_calls[0].function.arguments"),
    (CHAT, {"messages": [{"role": "user", "content": "q" * 600}]}, "messages"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"logprobs": 1}, "logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f g"}}]}, "tools[0]"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
    (CHAT, {"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": HELLO}, "prompt"),
    (TEXT, {"prompt": [5, 331]}, "prompt"),
    (TEXT, {"prompt": [[5], [-1]]}, "prompt[1]"),
    (TEXT, {"prompt": ["a", 5]}, "prompt[1]"),
    (TEXT, {"prompt": [5] * 512}, "prompt"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
    (TEXT, {"max_tokens": 0}, "max_tokens"),
    (TEXT, {"max_tokens": "3"}, "max_tokens"),
    (TEXT, {"n": 0}, "n"),
    (TEXT, {"seed": 2**64}, "seed"),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"temperature": 10**400}, "temperature"),
    (TEXT, {"top_p": float("nan")}, "top_p"),
    (TEXT, {"presence_penalty": 3}, "presence_penalty"),
    (TEXT, {"repetition_penalty": 0}, "repetition_penalty"),
    (TEXT, {"logit_bias": {"331": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"fox": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"5": 101}}, "logit_bias"),
    (TEXT, {"logit_bias": {"5": "1"}}, "logit_bias"),
    (TEXT, {"logit_bias": {"5": True}}, "logit_bias"),
    (TEXT, {"logit_bias": {"5": float("nan")}}, "logit_bias"),
    (TEXT, {"logit_bias": {"5": 10**400}}, "logit_bias"),
    (TEXT, {"stop": [""]}, "stop"),
    (TEXT, {"stop": {"a": 1}}, "stop"),
    (TEXT, {"stop": ["a"] * 65}, "stop"),
    (TEXT, {"suffix": "x"}, "suffix"),
    ("/tokenize", {"prompt": [5]}, "prompt"),
    ("/detokenize", {"tokens": [2**70]}, "tokens"),
]


def test_a_bad_field_gets_a_400_that_names_it(server):
    computed = server.executor.computed
    for path, fields, named in BAD_FIELDS:
        text = {"messages": HELLO} if "chat" in path else {"prompt": "a"}
        body = json.dumps(text | {"stream": True} | fields)
        response = server.http.post(path, content=body)
        assert response.status_code == 400, (fields, response.text)
        error = response.json()["error"]
        assert (error["param"], error["type"]) == (named, "invalid_request_error"), error
        assert error["message"].startswith(named)
    assert server.executor.computed == computed


def test_many_bad_items_do_not_each_cost_an_error():
    """A million of them would hold up every stream for seconds."""
    messages = [{"role": "assistant", "tool_calls": [1] * 99}] * 99
    body = {"messages": messages, "tools": [1] * 99, "logit_bias": dict.fromkeys(range(99), "")}
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate_json(json.dumps(body))
    assert caught.value.error_count() == 2


def test_a_body_may_start_with_a_bom_and_its_messages_are_counted():
    assert ChatBody.parse(json.dumps({"messages": HELLO * 8192}).encode("utf-8-sig")).messages
    with pytest.raises(ApiError, match="at most 8192"):
        ChatBody.parse(json.dumps({"messages": HELLO * 8193}).encode())


def test_a_reply_that_could_be_huge_is_refused():
    with served(ledger_engine(context=4096)) as server:
        body = {"messages": HELLO, "n": 64, "logprobs": True, "top_logprobs": 20}
        assert server.http.post(CHAT, json=body).json()["error"]["param"] == "logprobs"


def test_a_chat_with_logprobs_needs_no_max_tokens_in_a_long_context():
    with served(ledger_engine(context=1 << 18, kv_tokens=1 << 18)) as server:
        server.engine._worker.executor.script = [5, 1]
        body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
        assert server.http.post(CHAT, json=body).status_code == 200


def test_a_body_that_is_no_json_object_gets_a_400(server):
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 10**5):
        response = server.http.post(TEXT, content=body)
        assert response.status_code == 400
        assert "must be a JSON object" in response.json()["error"]["message"]


def test_what_is_not_here_is_explained_in_the_same_shape(server):
    for response, status, named in (
        (server.http.post(TEXT, json={"model": "other", "prompt": "a"}), 404, "'test' is"),
        (server.http.get("/v1/models/a/b"), 404, "'a/b' is not served"),
        (server.http.post("/v1/embeddings"), 404, "/v1/embeddings"),
        (server.http.get(CHAT), 405, "GET"),
    ):
        assert response.status_code == status
        assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_it_is_all_sent(server, chunked):
    size = MAX_BODY_BYTES + 1
    header = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {size}"
    start = b"%x\r\n%s\r\n" % (size, b" " * size) if chunked else b"{"
    with connect(server.url, TEXT, start, header) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_only_health_is_open_without_the_key():
    with served(ledger_engine(), api_key="s3cret") as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/tokenizer_info", "/tokenize", CHAT, "/health/x"):
            for header in (b"", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff"):
                response = server.http.get(path, headers={"Authorization": header})
                assert response.json()["error"]["code"] == "invalid_api_key"
                assert response.status_code == 401
        server.http.headers["Authorization"] = "Bearer s3cret"
        assert server.metric("responses_total", status="401") == 24


def test_a_full_queue_gets_429_until_there_is_room():
    with served(ledger_engine(), max_queue=3) as server, ThreadPoolExecutor() as threads:
        with Brake(server.executor, steps=0) as brake:
            held = threads.submit(server.post, TEXT, prompt=[5], n=2)
            assert brake.holds.wait(60)
            refused = server.http.post(TEXT, json={"prompt": [5], "n": 2, "stream": True})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.http.post(TEXT, json={"prompt": [5], "n": 4}).status_code == 400
        assert len(held.result()["choices"]) == 2
        assert len(server.post(TEXT, prompt=[5], n=3)["choices"]) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "steps", [1, 20, 49], ids=["in prefill", "in mid-stream", "on the last token"]
)
def test_a_disconnect_stops_the_work_and_frees_the_pages(server, stream, steps):
    """Ten steps of prompt and 40 more, with one of the 17 sequences in the queue."""
    pages, batch = free_pages(server.engine), server.engine._worker.policy
    prompts = [[10 + number, steps, 2 + stream] * 100 for number in range(17)]
    body = json.dumps(LONG | {"prompt": prompts, "max_tokens": 41, "stream": stream}).encode()
    with Brake(server.executor, steps) as brake:
        with connect(server.url, TEXT, body):
            assert brake.holds.wait(60)
            assert server.metric("waiting") > 0
            running = len(batch.running)
            computed = server.executor.computed
        eventually(lambda: server.metric("running") + server.metric("waiting") == 0)
    assert free_pages(server.engine) == pages
    assert server.executor.computed - computed <= running * server.executor.chunk


def test_tokens_that_are_ready_share_a_chunk_but_the_first_does_not_wait(server):
    with (
        Brake(server.executor, steps=1) as brake,
        server.http.stream(
            "POST", TEXT, json=LONG | {"stream": True, "return_token_ids": True}
        ) as response,
    ):
        lines = response.iter_lines()
        first = next(lines)
        brake.__exit__()
        chunks = events_of("\n".join([first, *lines, ""]))
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert (sizes[0], sum(sizes)) == (1, 400)
    assert max(sizes) > 1


def test_a_fault_ends_its_requests_and_fails_health_while_it_lasts(server, caplog):
    server.executor.before_step = lambda: 1 / 0
    response = server.http.post(TEXT, json={"prompt": "a secret"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "division by zero" in server.post(TEXT, prompt="a", stream=True)[-1]["error"]["message"]
    assert server.http.get("/health").status_code == 503
    assert "ZeroDivisionError" in caplog.text
    assert "secret" not in caplog.text
    server.executor.before_step = lambda: None
    assert server.http.get("/health").status_code == 200


def test_a_closed_engine_fails_health():
    with served(ledger_engine()) as server:
        server.engine.close()
        assert server.http.get("/health").status_code == 503
        assert server.http.post(TEXT, json=LONG).status_code == 503


def test_an_engine_that_closed_itself_asks_for_a_restart(caplog):
    with served(ledger_engine()) as server:
        server.engine._worker.policy.plan = lambda: 1 / 0
        assert server.http.post(TEXT, json=LONG).status_code == 500
        for response in (server.http.get("/health"), server.http.post(TEXT, json=LONG)):
            assert response.status_code == 503
            assert response.json()["error"]["code"] == "engine_closed"
    assert caplog.text.count("restart the server: ZeroDivisionError") == 1


@pytest.mark.parametrize("grace", [0, 600])
def test_shutting_down_finishes_a_stream_or_ends_it_with_an_error(grace):
    with ledger_engine() as engine, Brake(engine._worker.executor, steps=1) as brake:
        with serving(engine, Settings(name="test", grace_seconds=grace)) as url:
            connection = connect(url, TEXT, json.dumps(LONG | {"stream": True}).encode())
            assert brake.holds.wait(60)
            if grace:
                threading.Timer(0.4, brake.__exit__).start()
        with connection, connection.makefile() as reply:
            *_, last, done = (line for line in reply if line.startswith("data: "))
    assert done == "data: [DONE]\n"
    assert ('"finish_reason":"length"' if grace else '"code":"shutting_down"') in last


@pytest.mark.parametrize("header", ["Content-Length: 99", "Transfer-Encoding: chunked"])
def test_shutting_down_ends_an_upload_with_503(header, capfd):
    with ledger_engine() as engine, serving(engine, Settings(name="test", grace_seconds=0)) as url:
        connection = connect(url, TEXT, header=f"{header}\r\nExpect: 100-continue")
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
    status, text = response_on(connection)
    assert (status, json.loads(text)["error"]["code"]) == (503, "shutting_down")
    assert capfd.readouterr().err == ""


def test_metrics_come_in_the_format_that_is_asked_for(server):
    for accepted in ("text/plain", "application/openmetrics-text"):
        response = server.http.get("/metrics", headers={"Accept": accepted})
        assert response.headers["Content-Type"].startswith(accepted)
        assert response.text.endswith("# EOF\n") == (accepted != "text/plain")


def test_every_label_starts_at_zero():
    with served(ledger_engine()) as server:
        lines = server.http.get("/metrics").text.splitlines()
    for series in (
        *(f'sequences_total{{reason="{r}"}}' for r in ("stop", "length", "cancelled", "error")),
        *(f'responses_total{{status="{status}"}}' for status in (200, 400, 408, 429, 500, 503)),
        *(f'timeouts_total{{during="{wait}"}}' for wait in ("read", "write")),
    ):
        assert f"rooftop_{series} 0.0" in lines
