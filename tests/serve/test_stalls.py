"""No client stalls the others. Work is counted or measured in CPU time, and never by the clock."""

import asyncio
import contextlib
import gc
import json
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from rooftop.engine.generation import Inbox
from rooftop.serve import admission
from rooftop.serve import server as server_module
from rooftop.serve.settings import MAX_BODY_BYTES

from ..engine.executors import Brake, eventually
from .servers import (
    CHAT,
    HELLO,
    TEXT,
    connect,
    events_of,
    ledger_engine,
    response_on,
    served,
    with_alternatives,
)

WIDE = {"messages": HELLO, "n": 128, "max_tokens": 50, "ignore_eos": True, "logprobs": True}
LARGEST = WIDE | {"max_tokens": 1560, "top_logprobs": 20}
TIMEOUT = {"client_timeout": 0.2}


def posting(server, path, **body):
    return connect(server.url, path, json.dumps(body).encode())


def is_idle(server):
    return server.metric("running") + server.metric("waiting") == 0


def is_cut(connection):
    with connection, contextlib.suppress(ConnectionResetError):
        return b"[DONE]" not in b"".join(iter(lambda: connection.recv(1 << 16), b""))
    return True


@pytest.fixture
def longest_turn(monkeypatch):
    """Gives the most CPU seconds that one callback of an event loop has taken."""
    run, seconds = asyncio.Handle._run, [0.0]

    def timed(handle):
        start = time.thread_time()
        run(handle)
        seconds[0] = max(seconds[0], time.thread_time() - start)

    monkeypatch.setattr(asyncio.Handle, "_run", timed)
    gc.freeze()  # as `rooftop serve` does
    yield lambda: seconds[0]
    gc.unfreeze()


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes a write wait after some kilobytes, where the kernel would take megabytes."""
    bind = server_module.bind

    def bind_with_a_small_buffer(*address):
        (listener := bind(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        return listener

    monkeypatch.setattr(server_module, "bind", bind_with_a_small_buffer)


@pytest.mark.usefixtures("small_buffers")
def test_a_reader_who_pauses_and_reads_on_holds_up_nobody(longest_turn, monkeypatch):
    monkeypatch.setattr(Inbox, "put", with_alternatives(Inbox.put))
    with served(ledger_engine()) as server:
        connection = posting(server, CHAT, **WIDE | {"top_logprobs": 20}, stream=True)
        eventually(lambda: server.executor.computed > 128 * 50)
        _, text = response_on(connection)
    choices = [chunk["choices"][0] for chunk in events_of(text)]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices) == 128 * 50
    assert longest_turn() < 0.1


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_who_stops_is_cut_off_and_counted(stream, capfd):
    with served(ledger_engine(), max_queue=128, **TIMEOUT) as server:
        connection = posting(server, CHAT, **WIDE, stream=stream)
        eventually(lambda: server.metric("timeouts_total", during="write") == 1)
        server.post(TEXT, prompt=[5], n=128, max_tokens=1)
        assert is_cut(connection)
    assert capfd.readouterr().err == ""


@pytest.mark.usefixtures("small_buffers")
def test_a_reader_who_stops_gives_way_long_before_the_timeout():
    with served(ledger_engine(), max_queue=128, client_timeout=3600) as server:
        connection = posting(server, CHAT, **WIDE, stream=True)
        eventually(lambda: server.executor.computed > 128 and is_idle(server))
        eventually(
            lambda: time.sleep(0.1) or server.http.post(TEXT, json={"prompt": [5]}).is_success
        )
        assert is_cut(connection)


def test_a_client_who_waits_for_the_engine_has_not_stalled():
    with served(ledger_engine(), **TIMEOUT) as server:
        with Brake(server.executor, steps=1):
            connections = [posting(server, TEXT, prompt=[5], stream=on) for on in (False, True)]
            assert response_on(connect(server.url, TEXT, b"{", "Content-Length: 9"))[0] == 408
        assert [response_on(connection)[0] for connection in connections] == [200, 200]
        assert server.metric("timeouts_total", during="write") == 0


def test_a_request_that_stalls_times_out_and_is_counted():
    with served(ledger_engine(), **TIMEOUT) as server:
        address = urlsplit(server.url)
        silent, half = (
            socket.create_connection((address.hostname, address.port), 60) for _ in "ab"
        )
        half.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        for header in ("Content-Length: 99", "Transfer-Encoding: chunked"):
            status, text = response_on(connect(server.url, TEXT, b"", header))
            assert (status, json.loads(text)["error"]["code"]) == (408, "timeout")
        assert [is_cut(silent), is_cut(half)] == [True, True]
        assert server.metric("timeouts_total", during="read") == 4


def test_uploads_that_stall_give_way_to_one_that_does_not():
    with served(ledger_engine(), client_timeout=3600) as server, contextlib.ExitStack() as stack:
        for _ in range(9):
            stack.enter_context(
                connect(server.url, TEXT, b"{", f"Content-Length: {MAX_BODY_BYTES}")
            )
        server.post(TEXT, prompt=[5], padding=" " * (MAX_BODY_BYTES // 4))
        server.post(TEXT, prompt=[5], padding=" " * (MAX_BODY_BYTES - 99))
        assert 0 < server.metric("timeouts_total", during="read") < 9


def test_idle_connections_give_way_to_a_new_one(monkeypatch):
    monkeypatch.setattr(server_module, "SPARE_CONNECTIONS", 2)
    with served(ledger_engine(), max_queue=1, client_timeout=3600) as server:
        address = urlsplit(server.url)
        idle = [socket.create_connection((address.hostname, address.port), 60) for _ in range(3)]
        server.post(TEXT, prompt=[5])
        assert is_cut(idle[0])
        for connection in idle:
            connection.close()


def test_a_chat_does_not_wait_for_the_tokenizer_routes(monkeypatch):
    with served(ledger_engine()) as server, ThreadPoolExecutor(40) as threads:
        tokenizer, held, released = server.engine.tokenizer, [], threading.Event()
        encode = tokenizer.encode

        def slow_on_long_text(text, *how, **more):
            if len(text) > 999:
                held.append(released)
                released.wait()
            return encode(text[:9], *how, **more)

        monkeypatch.setattr(tokenizer, "encode", slow_on_long_text)
        calls = [threads.submit(server.post, "/tokenize", prompt="a" * 2**20) for _ in range(40)]
        try:
            eventually(lambda: held)
            server.http.timeout = 20
            server.post("/tokenize", prompt="short")
            server.post(CHAT, messages=HELLO, max_tokens=1, padding=" " * 2**20)
            assert len(held) == 1
        finally:
            released.set()
        assert all(call.result()["count"] for call in calls)
        assert server.http.post("/tokenize", json={"prompt": "a" * 2**21}).status_code == 413


def test_a_body_of_countless_values_is_refused_unparsed():
    with served(ledger_engine()) as server:
        for item in (b"[],", b"5,"):
            body = b'{"prompt": [5], "unknown": [%s5]}' % (item * (2**21 + 1))
            assert server.http.post(TEXT, content=body).status_code == 413


def test_the_largest_replies_take_turns_and_let_small_ones_by():
    def sequences():
        return server.metric("running") + server.metric("waiting")

    with served(ledger_engine(context=2048)) as server, Brake(server.executor, steps=0):
        first = posting(server, CHAT, **LARGEST, stream=True)
        eventually(lambda: sequences() == 128)
        second = posting(server, CHAT, **LARGEST | {"n": 127})
        with posting(server, CHAT, **LARGEST | {"n": 1}), second:
            eventually(lambda: sequences() > 128)
            time.sleep(0.2)  # for the second to start, if nothing kept it
            assert sequences() == 129
            first.close()
            eventually(lambda: sequences() == 128)


def test_a_trainers_rollouts_with_logprobs_all_start_at_once():
    body = {"prompt": [5], "max_tokens": 8000, "logprobs": 1, "stream": True}
    engine = ledger_engine(context=8192, kv_tokens=8192)
    with served(engine) as server, Brake(server.executor, steps=0), contextlib.ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(posting(server, TEXT, **body))
        eventually(lambda: server.metric("running") + server.metric("waiting") == 256)
        assert server.metric("responses_total", status="429") == 0


def test_the_biases_of_all_open_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(admission, "KEPT_BYTES", 500 * admission.BIAS_BYTES)
    body = {"prompt": [5], "logit_bias": dict.fromkeys(range(300), 1)}
    with served(ledger_engine()) as server:
        with Brake(server.executor, steps=0) as brake:
            first = posting(server, TEXT, **body)
            assert brake.holds.wait(60)
            assert server.http.post(TEXT, json=body).status_code == 429
        assert response_on(first)[0] == 200
        server.post(TEXT, **body)


def test_stop_strings_are_prepared_once_for_all_choices(monkeypatch):
    with served(ledger_engine()) as server:
        encode, texts = server.engine.tokenizer.encode, []
        monkeypatch.setattr(
            server.engine.tokenizer, "encode", lambda t, **how: texts.append(t) or encode(t, **how)
        )
        stop = [f"{number:1024}" for number in range(64)]
        server.post(TEXT, prompt=[5], n=128, max_tokens=1, stop=stop)
    assert texts == stop


def test_a_refused_chat_is_forgotten():
    chat = json.dumps({"messages": [{"role": "user", "content": "😀" * 10**5}]}).encode()
    with served(ledger_engine()) as server:
        server.post(CHAT, messages=HELLO, max_tokens=1)
        gc.disable()  # a cycle would keep it for as long as no collection happens to run
        tracemalloc.start()
        try:
            assert response_on(connect(server.url, CHAT, chat))[0] == 400
            server.post(CHAT, messages=HELLO, max_tokens=1)
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert kept < 300_000
