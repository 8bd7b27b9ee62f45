import pytest

from ..servers import served
from .protocols import prompts_of, qwen_engine

pytest.importorskip("anthropic", reason="needs the extra `dev`")


@pytest.fixture(scope="package")
def shared_server():
    with served(qwen_engine()) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.says("Yes.")
    yield shared_server
    shared_server.executor.before_step = lambda: None


@pytest.fixture
def prompts(server, monkeypatch):
    return prompts_of(server, monkeypatch)
