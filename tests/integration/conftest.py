"""`rooftop serve` with SmolLM2-135M-Instruct, for clients that must reach nothing else."""

import json
import os
from pathlib import Path

import pytest

from ..serve.test_command import command

# Before any of the libraries is imported.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
)


@pytest.fixture(scope="package")
def url(smollm, tmp_path_factory):
    """The clients keep their defaults, so it is the checkpoint that asks for greedy sampling."""
    folder = tmp_path_factory.mktemp("smollm")
    for file in Path(smollm).iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file.resolve())
    greedy = {"do_sample": False, "max_new_tokens": 80}
    (folder / "generation_config.json").write_text(json.dumps(greedy))
    options = "--device", "cpu", "--name", "smol", "--kv-tokens", "8192", "--no-request-log"
    with command(str(folder), *options) as (_, url):
        yield url


@pytest.fixture(autouse=True)
def environment(url, monkeypatch):
    """This is all that a user has to set."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for vendor, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url + path)
        monkeypatch.setenv(f"{vendor}_API_KEY", "unused")
