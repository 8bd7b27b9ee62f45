"""Checkpoints as they are really published."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rooftop import Engine

from ..checkpoints import CASES, model_of, random_ids, random_model
from .executors import EVERYWHERE, engine_on

IDS = random_ids(20)
CHAT = [{"role": "user", "content": "naïve ☕"}]
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def logits_of(model, where="float32"):
    with engine_on(where, model) as engine:
        return engine.logits(IDS)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: t for name, t in tensors.items() if t is not None}, path, {"format": "pt"})


def newer_weights():
    return random_model(CASES["llama3"], seed=1).state_dict()


def assert_is_what_transformers_runs(folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits
    assert not torch.allclose(expected[0], logits_of(model_of("llama3")), atol=0.1)
    torch.testing.assert_close(logits_of(folder), expected[0], atol=1e-4, rtol=0)


@pytest.fixture
def sharded(tmp_path):
    model_of("llama3").save_pretrained(tmp_path, max_shard_size="600KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    return tmp_path, shards


@pytest.mark.parametrize("where", EVERYWHERE)
def test_every_way_of_storing_gives_the_same_bits(where, folder, tmp_path, caplog):
    expected = logits_of(model_of("llama3"), where)
    assert torch.equal(logits_of(folder, where), expected)
    assert "Converting float32 weights to bfloat16" in caplog.text
    caplog.clear()
    copy.deepcopy(model_of("llama3")).bfloat16().save_pretrained(tmp_path, max_shard_size="300KB")
    edit_json(tmp_path / "config.json", dtype="float16")  # each tensor's header decides
    assert torch.equal(logits_of(str(tmp_path), where), expected)
    assert not caplog.text


@pytest.mark.parametrize("where", EVERYWHERE)
def test_fp16_files_are_rounded_and_say_so(where, folder, caplog):
    edit_tensors(
        folder, lambda ts: {n: (t * 1.003).half() if t.ndim > 1 else t for n, t in ts.items()}
    )
    got = logits_of(folder, where)
    assert "Converting float16 weights to bfloat16" in caplog.text
    edit_tensors(folder, lambda ts: {n: t.bfloat16() for n, t in ts.items()})
    assert torch.equal(got, logits_of(folder, where))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    def results():
        with engine_on("float32", folder) as engine:
            return engine.generate(CHAT, max_tokens=5, seed=0, logprobs=True)

    expected = results()
    edit_json(folder / "config.json", vocab_size=331.0, attention_bias=None)
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        own = {"config.json": encoding, "generation_config.json": encoding}
        saved_as = own.get(path.name, "utf-8-sig" if path.suffix == ".jinja" else "utf-8")
        path.write_text(path.read_text("utf-8"), saved_as, newline="\r\n")
    assert results() == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_tokenizer_file_that_transformers_cannot_read_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text("utf-8"), "utf-16")
    with pytest.raises(ValueError, match=f"{name} is not .*UTF-8.* can't decode byte"):
        logits_of(folder)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"language_model.{name}",
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: f"_orig_mod.{name}",
        lambda name: "module." + name.replace(".mlp.", "._orig_mod.mlp."),
    ],
    ids=["bare", "wrapped", "wrapped-inside", "compiled", "ddp-and-compiled-layers"],
)
def test_other_prefixes_and_knowingly_skipped_tensors(folder, rename):
    skipped = ("model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.patch.weight")
    extra = {name: torch.ones(3) for name in skipped}
    edit_tensors(folder, lambda ts: {rename(name): t for name, t in ts.items()} | extra)
    assert torch.equal(logits_of(folder), logits_of(model_of("llama3")))


@pytest.mark.parametrize(
    "change",
    [
        lambda ts: ts | {HEAD: None},
        lambda ts: ts | {HEAD: ts[TABLE].clone()},
        lambda ts: ts | {HEAD: ts[TABLE], TABLE: None},
        lambda ts: ts,
    ],
    ids=["head-absent", "head-equal", "table-absent", "head-differs"],
)
def test_a_tied_output_layer_is_read_as_transformers_reads_it(folder, change):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, change)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits
    torch.testing.assert_close(logits_of(folder), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({HEAD: None}, "lacks .*: lm_head.weight"),
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks .*layers.1.mlp.up_proj"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(512)}, "does not use: .*q_proj.bias"),
        ({"model.norm.weight": torch.ones(5)}, r"norm.weight has shape \(5,\); .* \(128,\)"),
        ({"model.norm.weight": torch.ones(128, dtype=torch.int8)}, "norm.weight is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, named):
    edit_tensors(folder, lambda tensors: tensors | change)
    with pytest.raises(ValueError, match=named):
        logits_of(folder)


def test_the_index_decides(sharded):
    folder, shards = sharded
    stale = {name: torch.zeros_like(t) for name, t in model_of("llama3").state_dict().items()}
    save_file(stale, folder / "consolidated.safetensors")
    save_file(stale | {n: t.clone() for n, t in load_file(shards[-1]).items()}, shards[-1])
    assert torch.equal(logits_of(folder), logits_of(model_of("llama3")))


def test_a_single_file_wins_over_old_shards_as_in_transformers(sharded, caplog):
    folder, _ = sharded
    save_file(newer_weights(), folder / "model.safetensors", {"format": "pt"})
    assert_is_what_transformers_runs(folder)
    assert "Using model.safetensors, " in caplog.text
    assert "and not model.safetensors.index.json" in caplog.text


def test_the_config_may_name_the_weights(folder):
    save_file(newer_weights(), folder / "ema.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", transformers_weights="ema.safetensors")
    assert_is_what_transformers_runs(folder)
    for name in ("../ema.safetensors", "adapter_model.bin", 3):
        edit_json(folder / "config.json", transformers_weights=name)
        with pytest.raises(ValueError, match="transformers_weights must name a safetensors file"):
            logits_of(folder)


def test_a_variant_alone_is_named(folder):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    with pytest.raises(FileNotFoundError, match=r"has model.fp16.safetensors, but neither"):
        logits_of(folder)


@pytest.mark.parametrize(
    "name",
    [
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "adapter_config.json",
        "model.safetensors",
    ],
)
def test_a_dangling_link_is_named(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/1234")
    with pytest.raises(FileNotFoundError, match=f"{name} is missing: it is a link to"):
        logits_of(folder)


def test_a_compiled_or_distributed_model_loads():
    model = copy.deepcopy(model_of("llama"))
    model.model.layers[1] = torch.compile(model.model.layers[1])
    expected = logits_of(model_of("llama"))
    for wrapped in (torch.compile(model), torch.compile(torch.nn.DataParallel(model))):
        assert torch.equal(logits_of(wrapped), expected)


def test_a_loaded_model_is_judged_by_its_class(folder):
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"architectures = \['LlamaForSequenceClassification"):
        logits_of(scorer)
    bare = model_of("llama").model  # whose output layer is its embedding
    assert torch.equal(logits_of(bare), logits_of(model_of("llama")))


def test_a_bad_shard_is_named(sharded):
    folder, shards = sharded
    shutil.copy(shards[0], shards[1])
    with pytest.raises(ValueError, match=f"in {shards[1].name}, which does not hold it"):
        logits_of(folder)
    for size in (-100, 3, 0):
        shards[1].write_bytes(shards[0].read_bytes()[:size])
        with pytest.raises(ValueError, match=f"{shards[1].name} is truncated"):
            logits_of(folder)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"{shards[1].name} is missing"):
        logits_of(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={HEAD: "../other.safetensors"})
    with pytest.raises(ValueError, match="files in its folder"):
        logits_of(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_broken_json_is_named(folder, name):
    (folder / name).write_text('{"cut": ')
    with pytest.raises(ValueError, match=f"{name} is not valid JSON"):
        logits_of(folder)


def test_pickles_and_remote_code_are_never_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Fast"]})
    assert torch.equal(logits_of(folder), logits_of(model_of("llama3")))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        logits_of(folder)


def test_what_is_no_checkpoint_is_refused(folder, tmp_path):
    hollow = copy.deepcopy(model_of("llama")).to("meta")
    for model, error, named in (
        ("./nowhere", FileNotFoundError, "no folder './nowhere'"),
        ("", FileNotFoundError, "no folder ''"),
        (tmp_path, FileNotFoundError, "config.json is missing"),
        (folder / "model.safetensors", ValueError, "give the checkpoint's folder"),
        (torch.nn.Linear(1, 1), TypeError, "Linear is not a transformers model"),
        (hollow, ValueError, "has no data"),
    ):
        with pytest.raises(error, match=named):
            Engine.from_pretrained(model, "cpu")


@pytest.mark.parametrize("where", ["float32", *EVERYWHERE])
def test_a_loaded_model_is_copied_and_left_unchanged(where):
    model = copy.deepcopy(model_of("qwen3")).train()
    with engine_on(where, model) as engine:
        before = engine.logits(IDS)
        assert model.training
        for name, tensor in model_of("qwen3").state_dict().items():
            torch.testing.assert_close(model.state_dict()[name], tensor, rtol=0, atol=0)
        for parameter in model.parameters():
            parameter.zero_()
        assert torch.equal(engine.logits(IDS), before)
