"""gpt-oss as it is published, and the same bits for it and for Gemma 4's experts."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rooftop import Launch
from rooftop.engine.models import describe
from rooftop.engine.weights.formats import MXFP4

from ..checkpoints import WINDOW, model_of, random_ids
from ..emulator import KERNELS, on_kernels
from .executors import engine_on, executor_of, poison
from .test_adapters import ATTENTION, assert_runs_as, with_lora
from .test_checkpoint import edit_json, edit_tensors
from .test_families import judge_of, logits_of
from .test_overlap import widened
from .test_same_bits import alone, requests_of


@pytest.fixture
def published(tmp_path):
    """Gives a folder whose experts are random bytes, and the model that transformers reads."""
    model, generator = copy.deepcopy(model_of("gpt-oss")), torch.Generator().manual_seed(0)
    model.save_pretrained(tmp_path)
    coded = {}
    for name, weights in model.named_parameters():
        if name.endswith("_proj"):
            experts, columns, rows = weights.shape
            shape = experts, rows, columns // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
            weights.copy_(convert_moe_packed_tensors(blocks, scales))
            coded |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(tmp_path, lambda tensors: tensors | coded)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    edit_json(tmp_path / "config.json", quantization_config=method)
    return tmp_path, model


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_mxfp4_experts_give_the_bits_of_their_dequantised_twin(where, published):
    results = []
    for source in published:
        with engine_on(where, source) as engine:
            results.append([engine.logits(random_ids(count)) for count in (3, 35)])
            if where != "float32" and source is published[0]:
                matrices = executor_of(engine).memory.operands.matrices
                assert sum(matrix.format == MXFP4 for matrix in matrices.values()) == 4
    assert all(map(torch.equal, *results))


def test_mxfp4_tensors_that_do_not_fit_are_named(published):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(published[0], lambda tensors: tensors | {name: tensors[name][:, 1:].clone()})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj_blocks is"):
        engine_on("float32", published[0])


@pytest.mark.parametrize(("where", "case"), on_kernels(["gpt-oss", "gemma4-26b"]))
def test_no_path_changes_a_bit(where, case):
    """On a GPU the longest has several spans, and a window that has left the first."""
    lengths = [WINDOW - 1, 2, 600, 1, 511, 513] if where == "gpu" else [WINDOW - 1, 2, 1]
    prompts, samplings = requests_of(lengths, 2)
    with engine_on(where, model_of(case)) as engine:
        expected = alone(engine, prompts, samplings)
        executor_of(engine).configure(Launch(chunk=16, per_phase=True))
        poison(engine)
        assert engine.generate_batch(prompts, samplings) == expected
        executor_of(widened(engine)).configure(Launch())
        poison(engine)
        assert engine.generate_batch(prompts, samplings) == expected


@pytest.mark.parametrize("tensor", ["sinks", "gate_up_proj_bias", "down_proj_bias", "router.bias"])
def test_the_rule_catches_a_dropped_tensor(tensor):
    model = copy.deepcopy(model_of("gpt-oss"))
    for name, weights in model.named_parameters():
        if name.endswith(tensor):
            weights.fill_(-100 * (tensor == "sinks"))
    assert not judge_of("gpt-oss").accepts("torch", logits_of(model, "torch"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_is_merged_unless_it_is_on_the_experts():
    model = with_lora("gpt-oss", **ATTENTION)
    assert_runs_as(model, model)
    model = with_lora("gpt-oss", target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match="merge_and_unload"):
        engine_on("float32", model)


def test_absent_keys_have_the_defaults_of_transformers():
    stated = transformers.AutoConfig.for_model("gpt_oss").to_dict()
    assert describe({"model_type": "gpt_oss"}, {}) == describe(stated, {})
