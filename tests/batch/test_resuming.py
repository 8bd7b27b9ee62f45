"""However a run ends, the same command leaves the file of a run that was never stopped."""

import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rooftop.batch.output import Output

from ..engine.executors import eventually
from ..serve.servers import HELLO
from .files import json_lines, questions, records_in, request

ROWS = questions(30)
# The command over a `Ledger` that never ends its last rows.
STALLING = """
import threading
from rooftop.cli import batch, main
from tests.serve.servers import ledger_engine

engine = ledger_engine()
ledger = engine._worker.executor
ledger.before_step = lambda: ledger.computed > 3000 and threading.Event().wait()
batch.open_engine = lambda *_, **__: engine
main()
"""


def finished(batch, rows=ROWS):
    batch.records(rows)
    return batch.out.read_bytes()


def test_cut_at_any_byte_it_does_only_the_missing_rows(batch):
    whole, chance = finished(batch), random.Random(0)
    lines = whole.splitlines(keepends=True)
    for end in (0, 1, len(whole) - 1, *chance.sample(range(len(whole)), 12)):
        batch.out.write_bytes(left := b"".join(chance.sample(lines, len(lines)))[:end])
        status, said = batch.run(None)
        assert (status, batch.out.read_bytes()) == (0, whole)
        assert f"Answered {len(lines) - left.count(10)} rows" in said


def test_requests_resume_too(batch):
    rows = [request(f"r{n}", messages=HELLO, max_tokens=3) for n in range(9)]
    lines = finished(batch, rows).splitlines(keepends=True)
    batch.out.write_bytes(lines[7] + lines[2] + lines[4][:50])
    assert batch.run(None)[0] == 0
    assert [record["custom_id"] for record in records_in(batch.out)] == [f"r{n}" for n in range(9)]
    assert batch.out.read_bytes().splitlines(keepends=True)[7] == lines[7]


def test_a_live_run_keeps_others_out_and_a_killed_one_resumes(batch):
    whole = finished(batch, questions(2000))
    batch.out.unlink()
    arguments = "batch", batch.folder / "in.jsonl", "-o", batch.out, "-m", batch.model
    line, root = [sys.executable, "-c", STALLING, *arguments], Path(__file__).parents[2]
    with subprocess.Popen(line, cwd=root) as process:
        try:
            eventually(lambda: batch.out.exists() and batch.out.read_bytes().count(10) > 20)
            status, said = batch.run(None)
        finally:
            process.kill()
    assert status == 1
    assert "another run is writing" in said
    status, said = batch.run(None)
    assert (status, batch.out.read_bytes()) == (0, whole)
    assert "of the 2000 rows already" in said


def test_a_broken_engine_ends_the_run_and_blames_no_row(batch):
    def prepare(ledger):
        ledger.before_step = lambda: ledger.computed > 120 and 1 / 0

    whole = finished(batch)
    batch.out.unlink()
    batch.prepare = prepare
    status, said = batch.run(None, "--max-sequences", 2)
    assert status == 1
    assert "the engine failed: division by zero" in said
    assert set() < set(batch.out.read_bytes().splitlines()) < set(whole.splitlines())
    batch.prepare = lambda ledger: None
    assert (batch.run(None)[0], batch.out.read_bytes()) == (0, whole)


def test_failed_rows_are_tried_again(batch):
    whole = finished(batch, [*ROWS[:3], {"prompt": "x" * 200, "max_tokens": 2}, *ROWS[3:]])
    batch.records(None, "--max-context", 100, status=3)
    assert (batch.run(None, "--max-context", 100)[0], len(records_in(batch.out))) == (3, 31)
    status, said = batch.run(None)
    assert (status, batch.out.read_bytes()) == (0, whole)
    assert "Answered 1 rows" in said


def test_a_finished_run_loads_no_model_even_if_its_files_moved(batch, folder):
    whole = finished(batch)
    batch.model, written = folder, batch.out.stat().st_mtime_ns
    assert batch.run("\ufeff\r\n" + json_lines(ROWS), name="saved again.jsonl")[0] == 0
    assert (batch.ledger, batch.out.read_bytes()) == (None, whole)
    assert batch.out.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows": ROWS[::-1]}, "another input"),
        ({"rows": [*ROWS, ROWS[0]]}, "another input"),
        ({"options": ["--seed", 1]}, "another --seed (0, and now 1)"),
        ({"options": ["--temperature", 0]}, "another --temperature"),
        ({"options": ["--weight-format", "nf4"]}, "another --weight-format"),
        ({"options": ["--raw"]}, "another --raw"),
        ({"edit": "checkpoint/model.safetensors"}, "another model"),
        ({"remove": "out.jsonl.run"}, "no out.jsonl.run says what made it"),
        ({"add": b"a note of mine\n"}, "line 31: this is not a record"),
        ({"add": b'{"generation": {"row": 2}}\n'}, "line 31: this is not a record"),
        ({"add": b'{"generation": {"row": 0}}\n'}, "line 31: this is not a record"),
    ],
)
def test_it_refuses_to_mix_results_and_changes_nothing(batch, folder, change, cause):
    batch.model = folder
    batch.out.write_bytes(before := finished(batch) + change.get("add", b""))
    if "edit" in change:
        weights = bytearray((batch.folder / change["edit"]).read_bytes())
        weights[len(weights) // 2] ^= 1
        (batch.folder / change["edit"]).write_bytes(weights)
    if "remove" in change:
        (batch.folder / change["remove"]).unlink()
    status, said = batch.run(change.get("rows"), *change.get("options", ()))
    assert (status, batch.ledger, batch.out.read_bytes()) == (1, None, before)
    assert cause in said


def test_an_input_that_changes_under_it_ends_the_run(batch):
    (other := batch.folder / "other.jsonl").write_text(json_lines(ROWS[1:]))
    batch.prepare = lambda _: shutil.copy(other, batch.folder / "in.jsonl")
    status, said = batch.run(ROWS)
    assert (status, records_in(batch.out)) == (1, [])
    assert "was changed while" in said


@pytest.mark.parametrize(
    ("name", "cause"),
    [("in.jsonl", "not the input"), ("out.csv", "JSON Lines"), ("no/out.jsonl", "no folder")],
)
def test_outputs_that_cannot_be_right(batch, name, cause):
    batch.out = batch.folder / name
    status, said = batch.run(ROWS)
    assert (status, records_in(batch.folder / "in.jsonl")) == (1, ROWS)
    assert cause in said


@pytest.mark.parametrize("suffix", ["lock", "run", "tmp", "run.tmp"])
def test_no_file_beside_the_output_takes_the_inputs_place(batch, suffix):
    status, said = batch.run(ROWS, name=(name := f"out.jsonl.{suffix}"))
    assert (status, records_in(batch.folder / name)) == (1, ROWS)
    assert "not the input" in said


def test_a_disk_that_fills_is_named_and_loses_nothing(batch):
    resource = pytest.importorskip("resource")
    whole, limits = finished(batch), resource.getrlimit(resource.RLIMIT_FSIZE)
    batch.out.unlink()
    batch.prepare = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status, said = batch.run(None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, batch.out.stat().st_size) == (1, 2000)
    assert f"cannot write {batch.out}: File too large" in said
    batch.prepare = lambda ledger: None
    assert (batch.run(None)[0], batch.out.read_bytes()) == (0, whole)


def test_ctrl_c_says_how_far_it_came(batch, monkeypatch):
    whole, add = finished(batch), Output.add

    def add_and_interrupt(output, record):
        add(output, record)
        if output.missing == 20:
            signal.raise_signal(signal.SIGINT)

    batch.out.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Output, "add", add_and_interrupt)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
        status, said = batch.run(None, "--max-sequences", 1)
        signal.signal(signal.SIGINT, before)
    assert status == 130
    assert f"Stopped with {len(records_in(batch.out))} of the 30 rows" in said
    assert (batch.run(None)[0], batch.out.read_bytes()) == (0, whole)


def test_the_output_keeps_its_link_and_its_permissions(batch):
    (target := batch.folder / "private.jsonl").touch(0o600)
    batch.out.symlink_to(target)
    assert batch.run(ROWS)[0] == 0
    assert batch.out.is_symlink()
    assert (len(records_in(target)), target.stat().st_mode & 0o777) == (30, 0o600)
