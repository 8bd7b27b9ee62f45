import json
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from rooftop import Engine
from rooftop.bench.shapes import SHAPES
from rooftop.bench.units import quantity
from rooftop.cli.inspect import inspect
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program
from rooftop.engine.weights.binding import choose_formats
from rooftop.engine.weights.footprint import token_bytes, weight_bytes
from rooftop.engine.weights.formats import BF16, PACKED
from rooftop.probes import Roof

from ..checkpoints import CASES, MORE_CASES, WINDOW, model_of

H100 = Path(__file__).with_name("h100.json")

app = typer.Typer()
app.command()(inspect)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status
    return {line[:15].strip(): line[15:] for line in result.stdout.splitlines()}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def only_config(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings), "utf-8-sig")
    return folder


def test_a_recurrent_models_states_count(no_gpu):
    lines = run("Qwen3.5-27B")
    state = 48 * 4 * (48 * 128 * 128 + 3 * 10240)
    assert lines["states"].startswith(
        f"{quantity(state, 'B')} for each sequence or snapshot, 13 at"
    )
    assert lines["draft head"].startswith("644 MB and 6% of KV more")
    assert run("Qwen3-0.6B").keys().isdisjoint({"states", "draft head"})


def test_a_config_is_enough(tmp_path, no_gpu):
    lines = run(only_config(tmp_path, CASES["llama"]))
    assert lines["kernel"] == lines["PyTorch"] == "supported"
    assert f"{model_of('llama').num_parameters():,} parameters" in lines["model"]
    assert "no GPU" in lines["a token takes"]


def test_what_is_not_supported_is_named(tmp_path, no_gpu):
    lines = run(only_config(tmp_path, CASES["llama"] | {"head_dim": 2048}))
    assert lines["kernel"].startswith("no: head_dim is 2048")
    assert lines["PyTorch"] == "supported"
    awq = CASES["llama"] | {"quantization_config": {"quant_method": "awq", "version": "gemv"}}
    assert "version = 'gemv'" in run(only_config(tmp_path, awq), status=1)["supported"]


def test_only_the_chosen_experts_count_towards_the_time():
    lines = run("Qwen3-30B-A3B", "--roof", H100, "--weight-format", "bf16")
    layer = 2048 * 128 * (2 * 32 + 2 * 4 + 1) + 8 * 3 * 768 * 2048
    seconds = 2 * (48 * layer + 151936 * 2048) / Roof.load(H100).read_bandwidth
    assert lines["weights"] == "61.1 GB in bf16"
    assert lines["a token takes"].startswith(f"at least {quantity(seconds, 's')} at first")


@pytest.mark.parametrize(
    ("format", "bits"),
    [("fp8", 8 + 32 / 128), ("nf4", 4 + 32 / 64), ("int4", 4 + 32 / 128), ("nvfp4", 4 + 16 / 16)],
)
def test_a_format_shrinks_the_layers_only(format, bits, no_gpu):
    layers, tables = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 128256 * 4096
    program = compile_program(describe(SHAPES["Llama-3.1-8B"], {}))
    formats = {n: BF16 if f == PACKED else f for n, f in choose_formats(program, format).items()}
    lines = run("Llama-3.1-8B", "--weight-format", format)
    assert weight_bytes(program, formats) == layers * bits / 8 + 2 * tables
    assert f"GB in {format}" in lines["weights"]
    assert "dequantised to 16.1 GB" in lines["PyTorch"]


def test_a_mixed_checkpoint_is_sized_by_its_config(tmp_path, no_gpu):
    """An estimate, like NVIDIA's mix: FP8 in attention, and NVFP4 in the MLPs and output layer."""
    kinds = {"self_attn": "FP8", "mlp": "NVFP4"}
    layers = {f"model.layers.{n}.{part}": kinds[part] for n in range(32) for part in kinds}
    layers = {name: {"quant_algo": kind} for name, kind in (layers | {"lm_head": "NVFP4"}).items()}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    table, attention, mlps = 128256 * 4096, 32 * 4096 * 10240, 32 * 4096 * 3 * 14336
    size = quantity((12.125 * table + 8.25 * attention + 5 * (mlps + table)) / 8, "B")
    lines = run(only_config(tmp_path, SHAPES["Llama-3.1-8B"]))
    assert lines["weights"].startswith(f"{size} in fp8 and nvfp4")


def test_bad_options_are_named(tmp_path, no_gpu):
    Roof(card={}, groups={}).save(tmp_path / "empty.json")
    for options, named in (
        (("--weight-format", "int3"), "--weight-format"),
        (("--max-context", 10**6), "max_context=1000000 is beyond"),
        (("--roof", tmp_path / "empty.json"), "lacks the read bandwidth"),
        (("--roof", H100, "--device", "cuda"), "takes no --device"),
    ):
        with pytest.raises(ValueError, match=named):
            run("Qwen3-0.6B", *options)


@pytest.mark.gpu
def test_the_card_gives_the_roof():
    lines = run("Llama-3.1-8B")
    assert torch.cuda.get_device_name() in lines["roof"]
    assert " ms at first" in lines["a token takes"]


def test_packing_counts_where_the_kernel_would_pack(no_gpu):
    def weights(*arguments):
        return run(*arguments)["weights"]

    assert weights("Llama-3.1-8B", "--weight-format", "bf16") == "16.1 GB in bf16"
    assert weights("Qwen3-0.6B") == "1.19 GB in bf16"
    size, rest = weights("Llama-3.1-8B").split(" ", 1)
    assert 12 < float(size) < 12.6
    assert rest.startswith("GB in bf16, packed")


def test_a_window_bounds_the_kv_that_a_token_reads():
    program = compile_program(describe(MORE_CASES["mistral-window"], {}))
    formats = choose_formats(program, "bf16")
    inside, edge, beyond = (token_bytes(program, formats, WINDOW + step) for step in (-1, 0, 1))
    assert inside < edge == beyond


BIDIRECTIONAL = {"auto_map": {"AutoModel": "custom.LlamaBidirectionalModel"}}


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("config", {"architectures": ["LlamaModel"]}, "only a causal language model"),
        ("config", BIDIRECTIONAL | {"architectures": ["LlamaBidirectionalModel"]}, "auto_map"),
        ("config", BIDIRECTIONAL | {"architectures": None}, "auto_map.AutoModel"),
        ("config", {"transformers_weights": "weights.bin"}, "transformers_weights"),
        ("config", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("generation_config", {"suppress_tokens": "all"}, "suppress_tokens"),
        ("adapter_config", {"peft_type": "IA3"}, "IA3"),
        ("tokenizer", {"model": None}, "tokenizer.json does not load"),
    ],
)
def test_inspect_and_loading_share_one_verdict(folder, file, change, named, no_gpu):
    path = folder / f"{file}.json"
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | change))
    with pytest.raises(ValueError, match=named) as refusal:
        Engine.from_pretrained(folder, "cpu")
    assert run(folder, status=1) == {"supported": f"by neither executor: {refusal.value}"}


@pytest.mark.parametrize("changed", ["README.md", "model.safetensors"])
def test_inspect_leaves_a_cached_model_usable_offline(hub, folder, changed, no_gpu):
    first = hub.publish("lab/model", folder)
    Engine.from_pretrained("lab/model", "cpu").close()
    (folder / changed).write_text("New.")
    second = hub.publish("lab/model", folder)
    hub.downloads.clear()
    assert run("lab/model")["commit"] == second
    assert run("lab/model", "--revision", first)["commit"] == first
    assert "model.safetensors" not in hub.downloads
    hub.go_offline()
    with Engine.from_pretrained("lab/model", "cpu") as engine:
        assert engine.revision == first
