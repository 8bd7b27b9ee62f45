import copy

import pytest
import torch
import transformers
from transformers.integrations.moe import use_experts_implementation

import rooftop
from rooftop.moe import layer

from .judge import assert_as_close, assert_right, assert_strays_are_loud, random_case

SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": 0,
}
MODELS = {
    "olmoe": {"num_experts": 5},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 80},
    "mixtral": {"num_local_experts": 5},
    "gpt_oss": {"num_local_experts": 5, "head_dim": 16},
}


@pytest.fixture(autouse=True, scope="module")
def registered():
    rooftop.moe.register()


def model_of(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | MODELS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="rooftop")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=4)  # far enough to reach gpt-oss's clamps
    return model


def assert_follows_eager(model, device):
    stock = copy.deepcopy(model.to(device))
    stock.set_experts_implementation("eager")
    tokens, found = torch.randint(50, (2, 11), device=device), []
    for each in (model, stock):
        output = each(tokens, labels=tokens)
        found.append([output.logits, *torch.autograd.grad(output.loss, each.parameters())])
    assert [each.config._experts_implementation for each in (model, stock)] == ["rooftop", "eager"]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_a_family_is_fused_and_follows_eager(native_target, family, monkeypatch):
    monkeypatch.delattr(layer, "unfused_experts")
    assert_follows_eager(model_of(family), native_target.device)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", MODELS)
def test_a_family_trains_under_autocast_and_checkpointing(family):
    model, tokens = model_of(family).train(), torch.randint(50, (2, 11))

    def step(autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        return [loss, *torch.autograd.grad(loss, model.parameters())]

    plain = step()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(step(), plain, rtol=0, atol=0)
    model.set_experts_implementation("eager")
    for ours, stock, exact in zip(plain, step(), step(autocast=False), strict=True):
        assert_as_close(ours, stock.bfloat16(), exact.double())


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu2", "quick_gelu"])
def test_other_activations(name):
    assert_follows_eager(model_of("olmoe", hidden_act=name), "cpu")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_block_compiles_as_one_graph(family, monkeypatch):
    monkeypatch.delattr(layer, "unfused_experts")
    module, case = model_of(family).model.layers[0].mlp.experts, random_case("cpu", torch.float32)
    arguments = case["x"], case["ids"], case["weights"]
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*arguments), module(*arguments))


def as_a_layer(act_fn=torch.nn.functional.silu, methods=None, attributes=None, **flags):
    """An experts module that runs our backend, called with the arguments of `experts`."""

    def initialise(self, config):
        torch.nn.Module.__init__(self)

    cls = type("Experts", (torch.nn.Module,), {"__init__": initialise, **(methods or {})})
    config = transformers.OlmoeConfig(experts_implementation="rooftop")
    module = use_experts_implementation(cls, **flags)(config)
    vars(module).update(attributes or {}, act_fn=act_fn)

    def run(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, **options):
        first = "gate_up_proj" if module.has_gate else "up_proj"
        gate_up, down = (gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)
        vars(module).update({first: gate_up, f"{first}_bias": gate_up_bias})
        vars(module).update(down_proj=down, down_proj_bias=down_bias)
        return module(x, ids, weights)

    return run


def test_a_gate_of_the_models_own_is_called():
    def gate(pre):
        return pre[:, 80:].clamp(max=0.5) * pre[:, :80].sin()

    run = as_a_layer(methods={"_apply_gate": lambda self, pre: gate(pre)}, is_transposed=True)
    assert_right(random_case("cpu", torch.float32), run, activation=gate, gated=False)


def test_the_method_defines_the_gate_and_the_flag_does_not():
    assert_right(random_case("cpu", torch.float32), as_a_layer(is_concatenated=False))


def test_no_gate_with_biases_and_ids_of_another_rank():
    case = random_case("cpu", torch.float32, gated=False, biased=True)
    case["ids"][::3, 1] = 5
    run = as_a_layer(transformers.activations.ACT2FN["relu2"], has_gate=False, has_bias=True)
    assert_right(case, run, activation="relu2", gated=False)


def test_a_norm_after_the_experts_sees_each_rows_expert():
    case, gains = random_case("cpu", torch.float32), torch.rand(5, 48, 1)
    case["ids"][::3, 1] = 5
    methods = {"_apply_post_expert_norm": lambda self, rows, ids: rows * gains[ids, :, 0]}
    normed = as_a_layer(methods=methods, attributes={"has_post_expert_norm": True})
    assert_right(case, lambda down, **rest: normed(down=down / gains, **rest))


@pytest.mark.parametrize("normed", [False, True])
def test_a_stray_id_raises_or_gives_nan(native_target, normed):
    case = random_case(native_target.device, torch.float32)
    methods = {"_apply_post_expert_norm": lambda self, rows, ids: rows.tanh()}
    run = as_a_layer(methods=methods, attributes={"has_post_expert_norm": normed})
    raises = native_target.name == "reference"
    assert_strays_are_loud(lambda ids: run(**case | {"ids": ids}), case["ids"], 5, raises)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_states_and_weights_beside_bfloat16_parameters(autocast):
    case = random_case("cpu", torch.bfloat16)
    expected = rooftop.moe.experts(**case).float()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = as_a_layer()(**case | {name: case[name].float() for name in ("x", "weights")})
    torch.testing.assert_close(y, expected, rtol=0, atol=0)
