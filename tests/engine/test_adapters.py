"""LoRA adapters, saved and loaded, with PEFT's unmerged forward as the judge."""

import copy
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rooftop import Engine
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.weights.lora import LowRank

from ..checkpoints import VOCABULARY, byte_tokenizer, model_of, random_ids
from ..emulator import KERNELS
from .executors import engine_on
from .test_checkpoint import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = [5, 9, *random_ids(18)]
WEIGHTS = "adapter_model.safetensors"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TABLES = ["embed_tokens", "lm_head"]
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

# "llama" and "gemma3" tie their tables, and "llama3" does not.
LORAS = {
    "all-linear": ("llama3", {"target_modules": "all-linear"}),
    "rslora-patterns": (
        "llama3",
        ATTENTION
        | {"use_rslora": True, "rank_pattern": {"v_proj": 2}}
        | {"alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 3}},
    ),
    "some-layers": ("llama", ATTENTION | {"layers_to_transform": [1]}),
    "dora": ("llama-biases", {"target_modules": ["o_proj", "embed_tokens"], "use_dora": True}),
    "biases": ("llama-biases", ATTENTION | {"lora_bias": True, "bias": "all"}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "tied-head": ("llama", {"target_modules": ["lm_head"]}),
    "scaled-tied-table": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "both-tables-tied": ("llama", {"target_modules": TABLES, "ensure_weight_tying": True}),
    "saved-head": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-table": ("llama", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "saved-and-tied": (
        "llama",
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tokens": ("llama3", ATTENTION | {"trainable_token_indices": [5, 9]}),
    "tied-tokens": ("llama", ATTENTION | {"trainable_token_indices": {"embed_tokens": [9, 5]}}),
    "stacked-experts": (
        "qwen3-moe",
        {"target_modules": [], "target_parameters": [*STACKED, "mlp.gate.weight"]}
        | {"rank_pattern": {"experts.down_proj": 2}},
    ),
    "experts-by-old-names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "q_proj"]}),
}


def trained(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def with_lora(base, **settings):
    base = copy.deepcopy(model_of(base)) if isinstance(base, str) else base
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings)
    return trained(peft.get_peft_model(base, config))


def judged(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0]


def assert_runs_as(source, judge, **options):
    with engine_on("float32", source, **options) as engine:
        torch.testing.assert_close(engine.logits(IDS), judged(judge), atol=2e-4, rtol=0)


def from_files(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def lora(folder, tmp_path):
    """The folder of a LoRA whose base is `folder`."""
    with_lora(from_files(folder), **ATTENTION).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


@pytest.mark.parametrize("where", KERNELS)
def test_the_kernels_get_the_merged_weights(where):
    model = with_lora("llama3", target_modules="all-linear")
    with engine_on(where, model) as engine:
        error = engine.logits(IDS).cpu() - judged(model)
    assert error.norm() < 0.1 * (judged(model) - judged(model_of("llama3"))).norm()


@pytest.mark.parametrize("case", LORAS)
def test_a_lora_runs_as_peft_runs_it_loaded_or_saved(case, tmp_path):
    base, settings = LORAS[case]
    model = with_lora(base, **settings)
    assert (judged(model) - judged(model_of(base))).abs().max() > 0.02
    before = copy.deepcopy(model.state_dict())
    assert_runs_as(model, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    model_of(base).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert_runs_as(tmp_path, model)


@pytest.mark.parametrize("format", ["bf16", "nf4"])
def test_memory_holds_one_merged_matrix_at_a_time(format, monkeypatch):
    model, merged, alive = with_lora("phi3", target_modules="all-linear").bfloat16(), [], []
    apply, to = LowRank.apply, torch.Tensor.to

    def watched(change, weight):
        alive.append(sum(each() is not None for each in merged))
        apply(change, weight)

        def rounded(*target):
            merged.append(weakref.ref(result := to(weight, *target)))
            return result

        weight.to = rounded

    with monkeypatch.context() as patch:
        patch.setattr(LowRank, "apply", watched)
        ours = engine_on("float32", model, weight_format=format)
    assert len(merged) >= 8
    assert max(alive) == 0
    with (
        ours,
        engine_on(
            "float32", model.float().merge_and_unload().bfloat16(), weight_format=format
        ) as theirs,
    ):
        torch.testing.assert_close(ours.logits(IDS), theirs.logits(IDS))


def test_a_lora_beside_the_weights_is_merged(folder, lora):
    shutil.copytree(lora, folder, dirs_exist_ok=True)
    weights = (folder / "model.safetensors").read_bytes()
    assert_runs_as(folder, from_files(folder))
    assert (folder / "model.safetensors").read_bytes() == weights
    with pytest.raises(ValueError, match="has an adapter already"):
        Engine.from_pretrained(folder, "cpu", adapter=lora)


def test_a_lora_alone_finds_its_base_or_is_given_one(folder, lora):
    judge = from_files(lora)  # transformers' own load_adapter
    assert_runs_as(lora, judge)
    assert_runs_as(judge, judge)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="/gone")
    with pytest.raises(OSError, match=r"adapter for '/gone'.* Give the base as the model"):
        Engine.from_pretrained(lora, "cpu")
    assert_runs_as(folder, judge, adapter=lora)
    assert_runs_as(model_of("llama3"), judge, adapter=lora)


def test_a_lora_on_the_hub_gets_its_base_at_its_revision(hub, folder, lora):
    judge = from_files(lora)
    hub.publish("lab/base", folder, "v1")
    model_of("llama").save_pretrained(folder)
    hub.publish("lab/base", folder)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="lab/base", revision="v1")
    hub.publish("lab/lora", lora)
    assert_runs_as("lab/lora", judge)
    hub.go_down()
    assert_runs_as("lab/lora", judge)


def test_added_tokens_and_the_tokenizer_beside_the_adapter(folder, tmp_path):
    tokenizer, base = byte_tokenizer(), from_files(folder)
    tokenizer.add_tokens([f"<{n}>" for n in range(20)])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = with_lora(base, **ATTENTION, modules_to_save=TABLES)
    model.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    assert_runs_as(tmp_path / "lora", model)
    with Engine.from_pretrained(folder, "cpu", adapter=tmp_path / "lora") as engine:
        end = engine.generate("<19>", logit_bias={tokenizer.eos_token_id: 100}).token_ids
    assert end == [tokenizer.eos_token_id]
    assert tokenizer.eos_token_id >= VOCABULARY


def test_a_lora_on_each_expert_as_transformers_4_saved_it(tmp_path):
    base, generator = copy.deepcopy(model_of("olmoe")), torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator) / 4 for shape in ((8, 96), (48, 8)))
    peft.LoraConfig(target_modules=["up_proj"], lora_alpha=4).save_pretrained(tmp_path)
    at = "base_model.model.model.layers.1.mlp.experts.3.up_proj"
    save_file({f"{at}.lora_A.weight": a, f"{at}.lora_B.weight": b}, tmp_path / WEIGHTS)
    base.model.layers[1].mlp.experts.gate_up_proj[3, 48:] += b @ a / 2
    assert not torch.allclose(judged(base), judged(model_of("olmoe")), atol=1e-2)
    assert_runs_as(model_of("olmoe"), base, adapter=tmp_path)


def test_a_lora_over_a_quantised_base_is_not_rounded_to_its_levels(folder, lora, tmp_path):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.bfloat16, device_map="cpu"
    )
    quantised.save_pretrained(tmp_path / "nf4")
    judge = peft.PeftModel.from_pretrained(quantised.dequantize(torch.float32).float(), lora)
    with engine_on("float32", tmp_path / "nf4", adapter=lora) as engine:
        error = (engine.logits(IDS) - judged(judge)).abs().mean()
    with judge.disable_adapter():
        without = judged(judge)
    assert error < (without - judged(judge)).abs().mean() / 10


def test_a_peft_model_runs_in_the_state_that_it_is_in():
    model = with_lora("llama3", **ATTENTION)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    model.set_adapter("second")
    assert_runs_as(trained(model), model)
    model.base_model.set_adapter(["default", "second"])
    assert_runs_as(model, model)
    with model.disable_adapter():
        assert_runs_as(model, model_of("llama3"))
    model.merge_adapter(["second"])
    assert_runs_as(torch.compile(model), model)


def test_pissa_runs_when_loaded_and_is_refused_when_saved(folder):
    model = with_lora("llama3", **ATTENTION, init_lora_weights="pissa")
    assert_runs_as(model, model)
    model.save_pretrained(folder)
    with pytest.raises(ValueError, match="init_lora_weights = 'pissa', which alters its base"):
        Engine.from_pretrained(folder, "cpu")


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["IA3", "PROMPT_TUNING"],
)
def test_other_kinds_of_adapter_are_refused_by_name(config, folder):
    model = peft.get_peft_model(copy.deepcopy(model_of("llama3")), config)
    model.save_pretrained(folder)
    for source in (model, folder):
        with pytest.raises(ValueError, match=f"peft_type = '{config.peft_type.value}'"):
            Engine.from_pretrained(source, "cpu")


def test_any_adapter_runs_once_peft_has_merged_it():
    config = peft.IA3Config(task_type="CAUSAL_LM")
    model = trained(peft.get_peft_model(copy.deepcopy(model_of("llama")), config))
    assert_runs_as(model.merge_and_unload(), model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"a_new_variant": True}, "a_new_variant = True"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ({"r": 5}, "lack its config's rank, 5"),
        ({"r": "4"}, "the adapter's r must be a whole number"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its config does not target"),
        ({"layers_to_transform": 0}, "layers.1.* does not target"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json is malformed"),
    ],
)
def test_a_setting_that_is_not_merged_is_named(lora, change, named):
    edit_json(lora / "adapter_config.json", **change)
    with pytest.raises(ValueError, match=named):
        Engine.from_pretrained(lora, "cpu")


def test_an_adapter_that_does_not_fit_is_named(lora):
    with pytest.raises(ValueError, match=r"made for another model.layers.0.self_attn.q_proj"):
        open_checkpoint(model_of("llama"), adapter=lora)  # which is all that inspect does
    tensors = {name: tensor.clone() for name, tensor in load_file(lora / WEIGHTS).items()}
    save_file({n.replace("layers.1", "layers.7"): t for n, t in tensors.items()}, lora / WEIGHTS)
    with pytest.raises(ValueError, match=r"layers\.7.* which its base does not have"):
        Engine.from_pretrained(lora, "cpu")
    (lora / WEIGHTS).rename(lora / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never pickles"):
        Engine.from_pretrained(lora, "cpu")


def test_a_lora_of_another_library_is_not_passed_over():
    model = copy.deepcopy(model_of("llama"))
    model.model.layers[0].self_attn.q_proj.lora_A = torch.nn.Linear(96, 2)
    with pytest.raises(ValueError, match=r"does not use: .*lora_A"):
        Engine.from_pretrained(model, "cpu")
