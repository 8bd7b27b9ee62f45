"""`rooftop serve` in a process of its own, with SmolLM2-135M-Instruct and OpenAI's SDK."""

import contextlib
import re
import signal
import subprocess
import sys

import openai
import pytest

from .sdk import sdk_client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@contextlib.contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "rooftop", "serve", "--port", "0", *arguments]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", said)):
                said += (more := process.stdout.readline())
                assert more, said
            assert re.search(r"The context is 8192 tokens, and the KV pool \d{4,}", said)
            yield process, found[1]
        finally:
            process.kill()


@pytest.mark.network
def test_the_sdk_from_start_to_sigterm(smollm):
    options = "--device", "cpu", "--api-key", "k", "--served-model-name", "smol", "--grace", "0"
    with command("--model", smollm, *options) as (process, url):
        with pytest.raises(openai.AuthenticationError), sdk_client(url) as stranger:
            stranger.models.list()
        with sdk_client(url, "k") as client:
            assert [model.id for model in client.models.list()] == ["smol"]
            ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "stop": "."}
            whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2).choices[0]
            assert whole.message.content == "The capital of France is Paris"
            paris = whole.logprobs.content[5]
            assert (paris.token, paris.logprob) == (" Paris", paris.top_logprobs[0].logprob)

            *chunks, last = client.chat.completions.create(
                **ask, stream=True, stream_options={"include_usage": True}
            )
            assert (
                "".join(c.choices[0].delta.content or "" for c in chunks) == whole.message.content
            )
            assert chunks[-1].choices[0].finish_reason == "stop"
            assert last.usage.prompt_tokens_details.cached_tokens == 32
            with pytest.raises(openai.BadRequestError, match="top_p"):
                client.chat.completions.create(**ask, top_p=2)

            count = {"model": "smol", "prompt": "1, 2, 3,", "temperature": 0}
            assert client.completions.create(**count, max_tokens=3).choices[0].text == " 4,"
            endless = client.completions.create(
                **count, max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
            )
            next(endless)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(endless)
        log = process.stdout.read().splitlines()
        assert " ".join(line.split()[4] for line in log) == "401 200 200 200 400 200 200"
        assert (log[-1].endswith("error=shutting_down"), process.wait()) == (True, 0)
