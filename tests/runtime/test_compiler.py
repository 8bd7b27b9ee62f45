from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rooftop.runtime import compiler
from rooftop.runtime.cache import cache_folder
from rooftop.runtime.compiler import Source, cubin

from ..machine_code import needs_compiler

pytestmark = needs_compiler

KERNEL = """
#include <ptx.cuh>
#include <constants.cuh>
#include "near.cuh"
extern "C" __global__ void answer(int* out) { *out = NEAR + MADE; }
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOFTOP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "answer.cu").write_text(KERNEL)
    (tmp_path / "near.cuh").write_text("constexpr int NEAR = 1;")
    return Source(tmp_path / "answer.cu").where(MADE=2)


def entries():
    return list(cache_folder().iterdir())


def test_a_second_call_reads_the_cache(source, monkeypatch):
    code = cubin(source, "sm_90a")
    assert code.startswith(b"\x7fELF")
    monkeypatch.setattr(compiler, "_compile", None)
    assert cubin(source, "sm_90a") == code


def test_the_key_covers_all_that_changes_the_code(source, monkeypatch):
    cubin(source, "sm_90a")
    cubin(source, "sm_80")
    cubin(source.where(MADE=3), "sm_90a")
    cubin(replace(source, flags=("--std=c++20",)), "sm_90a")
    source.path.with_name("near.cuh").write_text("constexpr int NEAR = 5;")
    cubin(source, "sm_90a")
    source.path.write_text(KERNEL.replace("+", "*"))
    cubin(source, "sm_90a")
    monkeypatch.setattr(compiler, "_compiler_version", lambda: [99, 0])
    cubin(source, "sm_90a")
    assert len(entries()) == 7


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\x55"])
def test_a_damaged_entry_is_replaced(source, damage):
    code = cubin(source, "sm_90a")
    (entry,) = entries()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert cubin(source, "sm_90a") == code
    assert entry.read_bytes() == intact


def test_a_cache_that_cannot_be_written_only_warns(source, monkeypatch, caplog):
    monkeypatch.setenv("ROOFTOP_CACHE", str(source.path / "below-a-file"))
    assert cubin(source, "sm_90a").startswith(b"\x7fELF")
    assert "Set ROOFTOP_CACHE" in caplog.text


def test_concurrent_writers_leave_one_whole_entry(source, caplog):
    """They share nothing but the folder, as processes would."""
    with ThreadPoolExecutor(8) as threads:
        codes = set(threads.map(lambda _: cubin(source, "sm_90a"), range(32)))
    assert [entry.read_bytes()[32:] for entry in entries()] == list(codes)
    assert not caplog.text


def test_a_compile_error_carries_the_log(source):
    with pytest.raises(RuntimeError, match=r'(?s)answer.cu does not compile.*"MADE" is undefined'):
        cubin(source.where(), "sm_90a")


def test_an_include_is_a_path_from_the_root(source):
    root = source.path.parent
    for name, text in (
        ("a/answer.cu", KERNEL.replace("near.cuh", "b/outer.cuh")),
        ("b/outer.cuh", '#include "near.cuh"'),
        ("b/unused.cuh", "no C++"),
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    nested = replace(source, path=root / "a/answer.cu", root=root)
    assert nested.headers().keys() == {"constants.cuh", "ptx.cuh", "b/outer.cuh", "near.cuh"}
    assert cubin(nested, "sm_80").startswith(b"\x7fELF")


def test_a_card_newer_than_the_compiler_gets_earlier_code_of_its_major_version(source, monkeypatch):
    of_nvrtc_12_8 = [80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(compiler, "_known_architectures", lambda: of_nvrtc_12_8)
    monkeypatch.setattr(compiler, "_compile", lambda *given: given[-1][-1].encode())
    targets = [cubin(source, card).decode() for card in ("sm_103", "sm_121", "sm_90a", "sm_86")]
    assert [flag.split("=")[1] for flag in targets] == ["sm_101", "sm_120", "sm_90a", "sm_86"]
    with pytest.raises(RuntimeError, match="cannot compile for sm_110"):
        cubin(source, "sm_110")
