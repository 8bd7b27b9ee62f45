"""Every kind of greedy client at once, against a server on loopback under a memory cap."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from rooftop.serve.settings import MAX_BODY_BYTES

from ..engine.executors import eventually
from .capped import memory_of
from .servers import CHAT, HELLO, Served, connect, response_on
from .test_stalls import LARGEST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")

BOUND_BYTES = 750 << 20


@pytest.fixture(scope="module")
def capped():
    line, root = [sys.executable, "-m", "tests.serve.capped"], Path(__file__).parents[2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(line, cwd=root, text=True, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield Served(None, url, http), process.pid, memory_of(process.pid, "VmRSS")
            assert process.communicate(timeout=60) == ("", None)
        finally:
            process.kill()


@pytest.mark.parametrize("scale", [1, 10])
def test_memory_is_bounded_and_others_are_served(capped, scale):
    server, pid, idle = capped
    upload = b" " * (MAX_BODY_BYTES - 1)
    text = json.dumps({"prompt": "the fox " * 40_000}).encode()
    emoji = json.dumps({"messages": [{"role": "user", "content": "😀" * 500_000}]}).encode()
    largest = json.dumps(LARGEST | {"n": 96, "max_tokens": 2000, "stream": True}).encode()

    def stall_an_upload(connection):
        with contextlib.suppress(OSError):
            connection.sendall(upload)

    def status(path, body):
        return response_on(connect(server.url, path, body))[0]

    def has_settled():
        """Says whether all is generated, or else the readers have begun to take turns."""
        is_idle = server.metric("running") + server.metric("waiting") == 0
        return is_idle or server.metric("timeouts_total", during="write") > stalls + 1

    stalls = server.metric("timeouts_total", during="write")
    with ThreadPoolExecutor(9 * scale) as threads, contextlib.ExitStack() as stack:
        texts = [threads.submit(status, "/tokenize", text) for _ in range(scale)]
        chats = [threads.submit(status, CHAT, emoji) for _ in range(scale)]
        for _ in range(scale):
            stack.enter_context(connect(server.url, CHAT, largest))
        assert [call.result() for call in texts + chats] == [200] * scale + [400] * scale
        for _ in range(6 * scale):
            stalled = connect(server.url, CHAT, header=f"Content-Length: {MAX_BODY_BYTES}")
            stack.enter_context(stalled)
            stack.callback(hang_up, stalled)
            threads.submit(stall_an_upload, stalled)
        eventually(lambda: time.sleep(0.1) or has_settled())
        assert server.post(CHAT, messages=HELLO, max_tokens=1)["usage"]["completion_tokens"] == 1
    assert server.metric("responses_total", status="500") == 0
    assert memory_of(pid, "VmHWM") - idle < BOUND_BYTES


def hang_up(connection):
    """Wakes a thread that is sending, as closing would not."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
