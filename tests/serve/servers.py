"""Real servers on loopback, and what their tests share."""

import contextlib
import functools
import json
from dataclasses import dataclass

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
def tokenizer_with(template=None):
    backend = byte_tokenizer()
    backend.chat_template = template or backend.chat_template
    return Tokenizer(backend)


def ledger_engine(template=None, generation_config=None, **options):
    return Engine(Ledger(**options), tokenizer_with(template), generation_config=generation_config)


def events_of(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]
