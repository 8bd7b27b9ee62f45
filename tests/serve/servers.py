"""Real servers on loopback, and what their tests share."""

import contextlib
import functools
import json
import socket
from dataclasses import dataclass
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rooftop import Engine
from rooftop.engine.text.tokenizer import Tokenizer
from rooftop.serve.server import serving
from rooftop.serve.settings import Settings

from ..checkpoints import byte_tokenizer
from ..engine.executors import Ledger

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]


@dataclass
class Served:
    engine: Engine
    url: str
    http: httpx.Client

    @property
    def executor(self):
        return self.engine._worker.executor

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return events_of(response.text) if body.get("stream") else response.json()

    def refusal(self, path, **body):
        """Gives the field that the 400 names."""
        response = self.http.post(path, json=body)
        assert response.status_code == 400, (body, response.text)
        return response.json()["error"]["param"]

    def says(self, text):
        self.executor.script = [*self.engine.tokenizer.encode(text, special_tokens=False), 1]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if (s.name, s.labels) == (f"rooftop_{name}", labels))


@contextlib.contextmanager
def served(engine, **settings):
    with (
        engine,
        serving(engine, Settings(name="test", **settings)) as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False) as http,
    ):
        yield Served(engine, url, http)


@functools.cache
def tokenizer_with(template=None, special=()):
    backend = byte_tokenizer()
    backend.add_tokens(list(special), special_tokens=True)
    backend.chat_template = template or backend.chat_template
    return Tokenizer(backend)


def ledger_engine(template=None, special=(), generation_config=None, **options):
    tokenizer = tokenizer_with(template, special)
    return Engine(Ledger(**options), tokenizer, generation_config=generation_config)


def with_alternatives(put):
    """Makes a listener's `put` add the top log-probs that `Ledger` does not compute."""

    def adding(listener, event):
        count = event.request.sampling.top_logprobs
        rankings = ({300 + i: -i - 0.5 for i in range(count)},)
        put(listener, event._replace(samples=event.samples._replace(rankings=rankings)))

    return adding


def connect(url, path, body=b"", header=None):
    """Sends a POST on a socket that buffers little, so that a reader who stops is soon felt."""
    address, header = urlsplit(url), header or f"Content-Length: {len(body)}"
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((address.hostname, address.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def response_on(connection):
    """Gives the status and the text."""
    with connection, contextlib.closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read().decode()


def events_of(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]
