"""Tests on a real cluster of two nodes. Only `test_ray.py` may run them, in its namespace."""

import asyncio
import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy
import openai
import psutil
import pyarrow
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from rooftop import Engine
from rooftop.batch.requests import Options
from rooftop.ray import generate
from rooftop.ray.cluster import Engines, joining
from rooftop.ray.data import Generate
from rooftop.ray.replicas import deployed
from rooftop.serve.settings import Settings

from ..batch.conftest import batch, rooftop  # noqa: F401
from ..batch.files import questions
from ..engine.executors import eventually
from ..serve.sdk import sdk_client
from ..serve.servers import HELLO, ledger_engine
from .test_ray import environment  # noqa: F401

SET_FLAGS, UP = 0x8914, 1  # of a network interface
PATIENCE = 240  # seconds, for engines to start on a busy machine
DOCS = Path(__file__).parents[2] / "docs" / "batches.md"


@pytest.fixture(scope="module")
def head():
    """Starts two nodes by the manual's lines. Each claims a GPU, which only a `Ledger` is given."""
    assert os.getpid() == 1, "these tests need the namespace of test_ray.py"
    assert not any(interface.isup for interface in psutil.net_if_stats().values())
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    for line in re.findall(r"^ray (.+)", DOCS.read_text(), re.MULTILINE):
        words = line.replace("FIRST_MACHINE", "127.0.0.1").split()
        words += ["--num-cpus=2", "--num-gpus=1"] * (words[0] == "start")
        command = sys.executable, Path(__file__).with_name("ray_command.py"), *words
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    assert len(running("raylet/raylet")) == 2
    yield "127.0.0.1:6379"
    assert not running("dashboard/dashboard.py")
    assert all("ray_command.py" in str(each.cmdline()) for each in running("dashboard/agent.py"))
    assert not running("DashboardAgent")


def running(part):
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if part in " ".join(each.info["cmdline"] or ())]


@pytest.mark.parametrize("address", ["local", "", "auto", ":6379", "ray://127.0.0.1:10001"])
def test_it_never_starts_a_cluster(address, head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="HOST:PORT"), joining(address):
        pass
    with pytest.raises(RuntimeError, match="join a cluster first"):
        generate(None, "a model", replicas=1)
    assert not ray.is_initialized()


def test_an_address_without_a_cluster_is_refused_at_once(head):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        with pytest.raises(OSError, match=f"no Ray cluster answers at {address}"), joining(address):
            pass


@pytest.mark.parametrize(("device", "most"), [("cuda", 2), ("cpu", 3)])
def test_it_says_when_engines_may_have_to_wait(head, saved_llama, caplog, device, most):
    with joining("auto"):
        Engines.on_cluster({"model": saved_llama, "device": device}, most)
        assert "may wait" not in caplog.text
        Engines.on_cluster({"model": saved_llama, "device": device}, most + 1)
        assert f"for {most + 1} engines, so they may wait" in caplog.text


def test_the_stage_in_a_users_pipeline(head, saved_llama):
    """A step in NumPy's format leaves arrays and pickled objects in the columns."""
    rows = [{"id": n, "messages": HELLO if n else None} for n in range(20)]
    engine = {"device": "cpu", "kv_tokens": 4096, "max_sequences": 1}

    def embed(block):
        return block | {"embedding": numpy.ones((len(block["id"]), 2, 3))}

    with joining(head):
        dataset = ray.data.from_items(rows, override_num_blocks=1).map_batches(embed)
        with pytest.raises(TypeError, match="max_context"):
            generate(dataset, saved_llama, max_context=9)
        with pytest.raises(ValueError, match="temperature"):
            generate(dataset, saved_llama, temperature=-1)
        staged = generate(dataset, saved_llama, replicas=1, engine=engine, max_tokens=6, top_p=None)
        bad, *good = sorted(staged.take_all(), key=lambda row: row["id"])
    assert "must have messages or a prompt" in bad["generation"]["error"]
    kept = [(row["id"], list(row["messages"]), row["embedding"].shape) for row in good]
    assert kept == [(n, HELLO, (2, 3)) for n in range(1, 20)]
    answers = [row["generation"] for row in good]
    seeds = [json.loads(answer["json"])["seed"] for answer in answers]
    assert len(set(seeds)) == 19
    with Engine.from_pretrained(saved_llama, "cpu") as judge:
        for answer, seed in zip(answers, seeds, strict=True):
            alone = judge.generate(HELLO, max_tokens=6, temperature=1, seed=seed)
            assert answer["text"] == alone.text


def test_the_stage_refuses_a_dataset_without_prompts():
    stage = Generate(SimpleNamespace(load=ledger_engine), Options(name="test"))
    with pytest.raises(ValueError, match=r"messages or prompt: \['question'\]"):
        asyncio.run(stage(pyarrow.table({"question": ["Why?"]})))


@pytest.mark.slow
def test_a_replica_that_cannot_start_says_why(head, saved_llama):
    loading = {"model": saved_llama, "device": "cpu", "max_context": 1 << 30}
    with joining(head):
        replicas = deployed(Engines.on_cluster(loading, 1), Settings(name="tiny"), "tiny")
        with pytest.raises(RuntimeError, match=r"max_context=\d+ is beyond"), replicas:
            pass


def of_replicas(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == f"rooftop_{name}")
    return {sample.labels["replica"]: sample.value for sample in samples}


def check_conversations(client):
    for number in range(8):
        chat = [{"role": "user", "content": f"{number} is the start of a talk that fills pages"}]
        first = client.chat.completions.create(model="tiny", messages=chat, max_tokens=2)
        chat += [{"role": "assistant", "content": "so"}, {"role": "user", "content": "and?"}]
        with client.chat.completions.stream(
            model="tiny", messages=chat, max_tokens=2, stream_options={"include_usage": True}
        ) as stream:
            usage = stream.until_done().current_completion_snapshot.usage
        assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16 > 0

        ask = {"model": "tiny", "max_output_tokens": 2}
        *_, last = client.responses.create(**ask, input=f"talk {number}", stream=True)
        response = last.response
        for turn in ("more", "and more"):
            before = response.usage.input_tokens
            response = client.responses.create(**ask, input=turn, previous_response_id=response.id)
            assert response.usage.input_tokens > before


def check_losses(http):
    endless = {"prompt": "a", "stream": True, "max_tokens": 4000, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=endless) as leaving:
        next(leaving.iter_lines())
    cancelled = re.compile(r'reason="cancelled",replica="\w+"} 1')
    eventually(lambda: cancelled.search(http.get("/metrics").text))

    with http.stream("POST", "/v1/completions", json=endless) as stream:
        next(lines := stream.iter_lines())
        (busy,) = (name for name, count in of_replicas(http, "running").items() if count)
        actors = ray.util.list_named_actors(all_namespaces=True)
        ray.kill(ray.get_actor(**next(actor for actor in actors if busy in actor["name"])))
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
    assert http.get("/health").json() == {"status": "ok"}
    for _ in range(8):
        assert http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success


def test_serving_keeps_a_conversation_on_its_replica(head, saved_llama):
    options = "--ray", head, "--replicas", "2", "--device", "cpu", "--kv-tokens", "4096"
    options += "--port", "0", "--name", "tiny", "--api-key", "k", "--no-request-log"
    line = [sys.executable, "-m", "rooftop", "serve", saved_llama, *options]
    with (
        subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process,
        joining(head),
    ):
        try:
            said = ""
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", said)):
                said += (more := process.stderr.readline())
                assert more, said
            http = httpx.Client(
                base_url=found[1], headers={"x-api-key": "k"}, trust_env=False, timeout=60
            )
            with http, sdk_client(found[1], "k") as client, sdk_client(found[1]) as stranger:
                with pytest.raises(openai.AuthenticationError):
                    stranger.models.list()
                with pytest.raises(openai.BadRequestError, match="temperature"):
                    client.completions.create(model="tiny", prompt="a", temperature=-1)
                check_conversations(client)
                assert sum(map(bool, of_replicas(http, "generated_tokens_total").values())) == 2
                check_losses(http)
            process.send_signal(signal.SIGTERM)
            rest = process.communicate(timeout=60)[1]
            assert process.returncode == 0, rest
        finally:
            process.kill()
        eventually(lambda: ray.available_resources().get("CPU") == 4)


class Ledgers(Engines):
    """The second node's engine stops midway and says so. The first one's waits for that."""

    def load(self):
        folder, engine = Path(self.loading["model"]), ledger_engine()
        ledger, stalled = engine._worker.executor, folder / "stalled"

        def stall():
            if ledger.computed > 100:
                stalled.touch()
                threading.Event().wait()

        is_doomed = ray.get_runtime_context().get_node_id() == (folder / "doomed").read_text()
        ledger.before_step = stall if is_doomed else lambda: eventually(stalled.exists, PATIENCE)
        return engine


def test_a_node_dies_midway_and_every_row_is_there_once(head, batch, folder, monkeypatch):  # noqa: F811
    batch.model = folder
    (doomed,) = (each for each in running("raylet/raylet") if "--head" not in each.cmdline())
    batch.records([*questions(600), "not JSON"], status=3)
    lines = (on_one_engine := batch.out.read_bytes()).splitlines(keepends=True)
    batch.out.write_bytes(b"".join(lines[:50])[:-9])
    (folder / "doomed").write_text(re.search(r"--node_id=(\w+)", str(doomed.cmdline()))[1])
    monkeypatch.setattr("rooftop.ray.cluster.Engines", Ledgers)

    def kill():
        try:
            eventually((folder / "stalled").exists, PATIENCE)
        finally:
            for process in doomed, *doomed.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill)
        status, said = batch.run(None, "--ray", "auto", "--max-sequences", 16)
    assert status == 3, said
    killing.result()
    assert (batch.ledger, batch.out.read_bytes()) == (None, on_one_engine)
