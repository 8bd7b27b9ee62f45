"""Checkpoints that the quantisation packages wrote. Each package's own reader is the judge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.program import compile_program
from rooftop.engine.weights import formats
from rooftop.engine.weights.binding import bind, choose_formats
from rooftop.engine.weights.formats import as_tensor

from ..checkpoints import CASES, MORE_CASES, model_of, random_ids, random_model
from ..emulator import EMULATED
from ..quantised_checkpoints import Scheme, save_mixed
from ..quantised_samples import DIGESTS, FOLDER, digest
from .executors import engine_on
from .judge import Judge
from .test_checkpoint import edit_json, edit_tensors
from .test_quantised import formats_for

SAMPLES = sorted(path.parent.name for path in FOLDER.glob(f"*/{DIGESTS}"))
DOWN = "model.layers.0.mlp.down_proj"
IDS = random_ids(20, vocabulary=32)
SLOW = [*EMULATED.marks, pytest.mark.slow]


def loaded(folder):
    checkpoint = open_checkpoint(folder)
    return bind(checkpoint.model, checkpoint.parts())[1]


def names_of(held):
    """Lists the formats after the embedding's."""
    return " ".join(format.name for format in list(held.values())[1:])


def expected_by_config(folder):
    return choose_formats(compile_program(open_checkpoint(folder).model), "auto")


def values_of(folder):
    return {name: as_tensor(part) for name, part in loaded(folder).parts.items()}


def logits_of(folder, where="torch", ids=IDS, **options):
    with engine_on(where, folder, **options) as engine:
        return engine.logits(ids)


def twin_of(folder, target):
    """Saves our own dequantised values, which other tests judge, as a plain checkpoint."""
    target.mkdir()
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (target / "config.json").write_text(json.dumps(config))
    save_file(
        {n: t.contiguous() for n, t in values_of(folder).items()}, target / "model.safetensors"
    )
    return target


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(FOLDER / name, tmp_path / name)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def assert_is_as_its_writer_reads_it(folder):
    values, digests = values_of(folder), json.loads((folder / DIGESTS).read_text())
    assert len(digests) >= 6
    assert {name: digest(values[name]) for name in digests} == digests


HELD = {
    "auto-round": "int4 bf16 int4 int4 bf16",
    "auto-round-awq": "int4 int4 int4 int4 bf16",
    "auto-round-zeros": "int4 int4 int4 int8 bf16",
    "awq": "int4 int4 int4 int4 bf16",
    "gptq": "int4 bf16 int4 int8 bf16",
    "gptq-zeros": "int4 int4 int4 int4 bf16",
    "modelopt-fp8": "fp8 fp8 fp8 fp8 bf16",
    "modelopt-fp8-rows": "fp8 fp8 fp8 fp8 bf16",
    "modelopt-mixed": "fp8 fp8 nvfp4 nvfp4 nvfp4",
    "modelopt-nvfp4": "nvfp4 nvfp4 nvfp4 nvfp4 bf16",
    "modelopt-w4a16": "nvfp4 nvfp4 nvfp4 nvfp4 bf16",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_has_the_weights_that_its_writer_reads(name, monkeypatch, caplog):
    monkeypatch.setattr(formats, "PIECE_ELEMENTS", 700)  # pieces that end within a word
    assert_is_as_its_writer_reads_it(folder := FOLDER / name)
    assert names_of(loaded(folder).formats) == HELD[name] == names_of(expected_by_config(folder))
    assert not caplog.text


@pytest.mark.parametrize(
    ("where", "name"),
    [*(("torch", n) for n in SAMPLES), *(pytest.param("emulated", n, marks=SLOW) for n in SAMPLES)],
)
def test_a_sample_gives_its_twins_bits(where, name, tmp_path):
    twin = twin_of(FOLDER / name, tmp_path / "twin")
    assert torch.equal(logits_of(FOLDER / name, where), logits_of(twin, where))


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-mixed"])
def test_old_exports_of_modelopt_have_their_settings_in_another_file(name, sample):
    edit_json((folder := sample(name)) / "config.json", quantization_config=None)
    assert_is_as_its_writer_reads_it(folder)
    assert names_of(expected_by_config(folder)) == HELD[name]


def test_symmetric_gptq_survives_a_wrong_label_and_added_biases(sample):
    edit_settings(folder := sample("gptq"), checkpoint_format="gptq_v2")
    edit_tensors(folder, lambda tensors: tensors | {f"{DOWN}.bias": torch.zeros(64).half()})
    assert_is_as_its_writer_reads_it(folder)


def test_the_second_version_of_gptq_stores_its_zeros_as_they_are(sample):
    def second(tensors):
        return {n: t + 0x11111111 if n.endswith("qzeros") else t for n, t in tensors.items()}

    edit_tensors(folder := sample("gptq-zeros"), second)
    edit_settings(folder, checkpoint_format="gptq_v2")
    assert_is_as_its_writer_reads_it(folder)


def test_a_zero_that_the_first_version_cannot_store_is_reported(sample, caplog):
    """It is written as GPTQModel long did, by subtracting from the whole word."""
    folder, name = sample("gptq-zeros"), f"{DOWN}.qzeros"
    zeros = load_file(folder / "model.safetensors")[name] + 0x11111111 & ~15
    expected = values_of(folder)[f"{DOWN}.weight"]
    edit_tensors(folder, lambda tensors: tensors | {name: zeros - 0x11111111})
    found, is_changed = values_of(folder)[f"{DOWN}.weight"], torch.arange(64) % 8 == 0
    assert torch.equal(found[~is_changed], expected[~is_changed])
    assert found[is_changed].min() >= 0 > expected[is_changed].min()
    assert f"such as {DOWN}, have a zero" in caplog.text


def test_scattered_groups_are_dequantised_and_reported(sample, caplog):
    """Moving whole words of columns, with their groups' numbers, moves the weights."""
    folder, order = sample("auto-round-zeros"), torch.tensor([5, 0, 7, 2, 4, 1, 6, 3])
    module = "model.layers.0.self_attn.o_proj"
    columns = (8 * order[:, None] + torch.arange(8)).flatten()
    expected = values_of(folder)[f"{module}.weight"][:, columns]
    moved = {f"{module}.g_idx": (columns // 32).int()}
    moved[f"{module}.qweight"] = load_file(folder / "model.safetensors")[f"{module}.qweight"][order]
    edit_tensors(folder, lambda tensors: tensors | moved)
    assert torch.equal(values_of(folder)[f"{module}.weight"], expected)
    assert names_of(loaded(folder).formats) == "int4 bf16 int4 int8 bf16"
    assert "desc_act has scattered its groups" in caplog.text


@pytest.mark.parametrize("power", [12, -70])
def test_nvfp4_beyond_the_kernels_range_is_dequantised_and_reported(power, sample, caplog):
    folder, name = sample("modelopt-nvfp4"), f"{DOWN}.weight_scale_2"
    expected = values_of(folder)[f"{DOWN}.weight"] * 2.0**power
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] * 2.0**power})
    assert torch.equal(values_of(folder)[f"{DOWN}.weight"], expected)
    assert names_of(loaded(folder).formats) == "nvfp4 nvfp4 nvfp4 bf16 bf16"
    assert f"{DOWN}.weight: its scales are not all between" in caplog.text


def compressed(model, folder, groups, ignore=("lm_head",)):
    """Saves the model by compressed-tensors, and returns it as that package decompresses it.

    `groups` has a preset and changes to its weights' settings, for each target.
    """
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = {}
    for number, (target, (preset, changes)) in enumerate(groups.items()):
        scheme = schemes[f"group_{number}"] = quantization.preset_name_to_scheme(preset, [target])
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        arguments, weight = module.quantization_scheme.weights, module.weight
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        size = weight.shape if arguments.strategy == "tensor" else (rows, columns)
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], size, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        factor = None
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, arguments, factor)
        module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def preset(name, held, dtype=torch.bfloat16, **changes):
    label = "-".join(map(str, [name, *changes.values(), *{dtype} - {torch.bfloat16}]))
    return pytest.param(name, changes, dtype, held, id=label)


@pytest.mark.parametrize(
    ("name", "changes", "dtype", "held"),
    [
        preset("W4A16", "int4"),
        preset("W4A16", "int4", torch.float32, group_size=16),
        preset("W4A16", "int4", group_size=64, actorder="weight"),
        preset("W4A16", "int4", group_size=None, strategy="channel", symmetric=False),
        preset("W4A16_ASYM", "int4", group_size=32),
        preset("W4A16_ASYM", "int4", torch.float16),
        preset("W4A16_ASYM", "bf16", torch.float32),
        preset("W8A16", "int8"),
        preset("W8A16", "int8", torch.float16, symmetric=False),
        preset("W8A8", "int8"),
        preset("W8A8", "int8", symmetric=False),
        preset("W4AFP8", "int8"),
        preset("FP8", "fp8"),
        preset("FP8_DYNAMIC", "fp8"),
        preset("FP8_DYNAMIC", "fp8", strategy="group", group_size=64),
        preset("FP8_BLOCK", "fp8"),
        preset("NVFP4", "nvfp4"),
        preset("NVFP4A16", "nvfp4"),
        preset("MXFP4", "mxfp4"),
        preset("MXFP8", "mxfp8"),
    ],
)
def test_compressed_tensors_are_what_that_package_reads(name, changes, dtype, held, tmp_path):
    """With fp16 scales it returns fp16, so there it judges the weights that we round to bf16."""
    model = random_model(CASES["llama3"] | {"num_hidden_layers": 1}).to(dtype)
    judged = compressed(model, tmp_path, {"Linear": (name, changes)})
    weights = loaded(tmp_path)
    for key, part in weights.parts.items():
        found, expected = as_tensor(part), judged.get_parameter(key).detach()
        if dtype == torch.float16 and "proj" in key:
            exact = (expected / (scales := spread(judged, key))).round() * scales
            assert torch.equal(exact.half(), expected)
            expected = exact
        assert torch.equal(found.bfloat16(), expected.bfloat16()), key
    names = names_of(weights.formats)
    assert names == f"{held} {held} {held} {held} bf16"
    assert held == "bf16" or names_of(expected_by_config(tmp_path)) == names


def spread(model, key):
    scales = model.get_parameter(f"{key}_scale").detach().float()
    return scales.repeat_interleave(model.get_parameter(key).shape[1] // scales.shape[1], 1)


@pytest.mark.parametrize(
    ("where", "case"),
    [("torch", "llama3"), ("torch", "phi3"), pytest.param("emulated", "llama3", marks=SLOW)],
)
def test_a_mix_of_compressed_tensors_is_its_dequantised_twin(where, case, tmp_path, caplog):
    settings = (CASES | MORE_CASES)[case] | {"hidden_size": 128, "intermediate_size": 256}
    settings |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    groups = {"re:.*self_attn.*": ("FP8_DYNAMIC", {}), "lm_head": ("W4A16_ASYM", {})}
    groups["Linear"] = "NVFP4", {}
    read = compressed(random_model(settings).bfloat16(), tmp_path, groups, [DOWN])
    twin, ids = random_model(settings), random_ids(200)
    twin.load_state_dict({name: read.get_parameter(name) for name in twin.state_dict()})
    logits = logits_of(tmp_path, where, ids)
    Judge(twin, ids).check(where, logits)
    assert torch.equal(logits, logits_of(twin, where, ids))
    held = "fp8 fp8 nvfp4 bf16 fp8 fp8 nvfp4 nvfp4 int4"
    assert names_of(loaded(tmp_path).formats) == held == names_of(expected_by_config(tmp_path))
    assert "dequantised" not in caplog.text


def test_experts_are_found_under_their_own_names(tmp_path):
    schemes = {r".*experts\.\d+\.w[13]": Scheme("int4", 32), r".*w2": Scheme("int8", 128)}
    twin = save_mixed(model_of("mixtral"), tmp_path, schemes)
    held = "bf16 bf16 bf16 int4 int8 " * 2 + "bf16"
    assert names_of(loaded(tmp_path).formats) == held == names_of(expected_by_config(tmp_path))
    assert torch.equal(logits_of(tmp_path), logits_of(twin))


def test_tables_routers_and_mixed_products_are_dequantised(tmp_path, caplog):
    schemes = {
        r".*(embed_tokens|\.gate$|q_proj)": Scheme("int4", 32),
        ".*k_proj": Scheme("nvfp4", 16),
    }
    twin = save_mixed(model_of("qwen3-moe"), tmp_path, schemes)
    assert {format.name for format in loaded(tmp_path).formats.values()} == {"bf16"}
    assert "4 of the checkpoint's quantised matrices are dequantised" in caplog.text
    assert torch.equal(logits_of(tmp_path), logits_of(twin))


def test_a_lora_is_merged_into_the_dequantised_base(tmp_path):
    peft = pytest.importorskip("peft")
    base, adapter = FOLDER / "modelopt-mixed", tmp_path / "adapter"
    peft.LoraConfig(r=2, target_modules=["down_proj"]).save_pretrained(adapter)
    a, b = torch.full((2, 128), 0.1), torch.linspace(-0.1, 0.1, 128).view(64, 2)
    low_rank = {f"base_model.model.{DOWN}.lora_{n}.weight": t for n, t in (("A", a), ("B", b))}
    save_file(low_rank, adapter / "adapter_model.safetensors")
    logits = logits_of(base, adapter=adapter)
    assert torch.equal(logits, logits_of(twin_of(base, tmp_path / "twin"), adapter=adapter))
    assert not torch.equal(logits, logits_of(base))


@pytest.mark.parametrize("where", ["torch", pytest.param("emulated", marks=SLOW)])
@pytest.mark.parametrize("name", ["awq", "modelopt-mixed"])
def test_an_update_takes_the_checkpoints_own_tensors_or_floats(name, where, sample):
    folder, module = sample(name), "model.layers.0.mlp.up_proj."
    own = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items() if module in n}
    floats = {f"{module}weight": -values_of(folder)[f"{module}weight"]}
    held = loaded(folder).parts[f"{module}weight"].format
    twin, rounded = twin_of(folder, folder / "twin"), as_tensor(floats[f"{module}weight"], held)
    edit_tensors(twin, lambda tensors: tensors | {f"{module}weight": rounded})
    with engine_on(where, folder) as engine:
        before = engine.logits(IDS)
        engine.update_weights(floats)
        assert torch.equal(engine.logits(IDS), logits_of(twin, where))
        assert not torch.equal(engine.logits(IDS), before)
        with pytest.raises(ValueError, match=r"lacks .*scale"):
            engine.update_weights({n: t for n, t in own.items() if "scale" not in n})
        engine.update_weights(own)
        assert torch.equal(engine.logits(IDS), before)


def group(layout="pack-quantized", **weights):
    settings = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    groups = {"g": {"targets": ["Linear"], "weights": settings}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ, AWQ, ROUND, MODELOPT = (
    {"quant_method": m} for m in ("gptq", "awq", "auto-round", "modelopt")
)
MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (group(num_bits=3), "config_groups.g.weights.num_bits = 3"),
        (group(actorder="group"), "actorder = 'group'"),
        (group(actorder=True), "actorder = True"),
        (group(group_size=24), "group_size = 24"),
        (group(group_size="128"), "group_size must be a whole number"),
        (group(dynamic=True), "dynamic = True"),
        (group(type="codebook"), "type = 'codebook'"),
        (group(type="float", group_size=64), "group_size = 64"),
        (group(type="float", num_bits=8, symmetric=False), "symmetric = False"),
        (group(strategy="token"), "strategy = 'token'"),
        (group(strategy="tensor", symmetric=False), "scales that rows share"),
        (group(strategy="block", block_structure=[128, 8]), "a multiple of 16"),
        (group(strategy="block", block_structure=[128]), "a list of 2"),
        (group("marlin-24"), "format = 'marlin-24'"),
        (group("dense"), "format = 'dense'"),
        (group() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (group() | {"ignore": ["re:("]}, "no regular expression"),
        (group() | {"config_groups": {"g": ["Linear"]}}, "g must be an object"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, "quant_algo = 'W4A16_AWQ'"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
        (MODELOPT | {"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quantization": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo = 'NVFP4_AWQ'"),
        (MIXED | {"quantized_layers": {"x": {"quant_algo": "INT8"}}}, r"x\.quant_algo = 'INT8'"),
        (MIXED | {"quantized_layers": {"x": {}}}, r"x\.quant_algo = ''"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, r"dynamic.*bits = 2"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (AWQ | {"version": "GEMV"}, "version = 'gemv'"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (AWQ | {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        (ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        (ROUND | {"data_type": "mx_fp"}, "data_type = 'mx_fp'"),
        (ROUND | {"act_bits": 8}, "act_bits = 8"),
        (ROUND | {"extra_config": {"x": {"bits": 2}}}, r"extra_config\.x\.bits = 2"),
        (ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name_without_the_weights(settings, named, tmp_path):
    config = CASES["llama"] | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=named):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        (
            group() | {"ignore": ["lm_head", "re:model.language_model.*mlp"]},
            "int4 int4 bf16 bf16 bf16",
        ),
        (group("int-quantized"), "int8 int8 int8 int8 int8"),
        (group() | {"config_groups": None, "kv_cache_scheme": {}}, "bf16 bf16 bf16 bf16 bf16"),
        ({"quant_algo": "FP8", "ignore": ["*.0.self_attn*"]}, "bf16 bf16 fp8 fp8 fp8"),
        (GPTQ | {"desc_act": True}, "bf16 bf16 bf16 bf16 bf16"),
        (GPTQ | {"desc_act": True, "group_size": -1, "lm_head": True}, "int4 int4 int4 int4 int4"),
        (AWQ | {"modules_to_not_convert": ["own_pro"]}, "int4 int4 int4 bf16 bf16"),
        (ROUND | {"extra_config": {".*mlp.*": {"bits": 8}}}, "int4 int4 int8 int8 bf16"),
    ],
)
def test_a_configs_lists_say_what_to_expect(settings, held):
    config = CASES["llama3"] | {"num_hidden_layers": 1, "quantization_config": settings}
    assert names_of(formats_for(config)) == held
    assert set(names_of(formats_for(config, "bf16")).split()) == {"bf16"}


@pytest.mark.parametrize(
    ("name", "key", "tensor", "named"),
    [
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks .*weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale_2", torch.ones(2), "must be one float"),
        ("modelopt-nvfp4", "weight_scale", torch.ones(64, 8), "must be a matrix of .*e4m3"),
        ("modelopt-nvfp4", "weight", torch.ones(1, 64, 64).byte(), "must be a matrix"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(128), "does not use: .*pre_quant_scale"),
        ("modelopt-fp8", "weight_scale", torch.ones(64, 2), r"wrong shape.*it has \(64, 2\)"),
        ("modelopt-fp8", "weight_scale", torch.ones(1).int(), "must be float32"),
        ("gptq", "qzeros", torch.ones(2, 16).int(), "says sym, but"),
        ("gptq", "qzeros", torch.ones(2, 4).int(), "fits none of the config's bits"),
        ("gptq", "qzeros", None, "lacks .*qzeros"),
        ("gptq", "g_idx", torch.full((128,), 2).int(), "a group for which there is no scale"),
        ("gptq", "bias", torch.ones(64), "does not use: .*bias"),
        ("gptq", "weight", torch.ones(64, 128), "both quantised and in full"),
        ("awq", "scales", torch.ones(2, 64).half(), "wrong shape"),
        ("awq", "qzeros", torch.ones(4, 4).int(), r"of shape \(4, 8\)"),
        ("mix", "weight_zero_point", None, "lacks .*weight_zero_point"),
        ("mix", "weight_shape", torch.tensor([64, 64]), "no num_bits"),
        ("mix", "weight_g_idx", torch.zeros(200).int(), "does not use: .*weight_g_idx"),
    ],
)
def test_a_wrong_tensor_is_named(name, key, tensor, named, sample, tmp_path):
    if name == "mix":
        scheme = Scheme("int4", 32, is_symmetric=False)
        save_mixed(model_of("llama"), tmp_path, {DOWN: scheme})
    folder = tmp_path if name == "mix" else sample(name)
    edit_tensors(folder, lambda tensors: tensors | {f"{DOWN}.{key}": tensor})
    with pytest.raises(ValueError, match=named):
        loaded(folder)
