"""Reads what PEFT has saved, or has put into a loaded model. What cannot be merged is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ..models import Model
from ..models.config import Config
from .lora import HEAD, TABLE, Adapter, LowRank, Rows, Shift
from .repository import ADAPTER_CONFIG, Repository
from .tensor_files import map_file

WEIGHTS = "adapter_model.safetensors"
# Any other setting that is switched on may change the mathematics, as new ones often do.
UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    *("layers_pattern", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
    *("loftq_config", "corda_config", "lora_ga_config", "astra_config"),
    *("modules_to_tie", "target_modules_to_tie"),
}
# The others, such as PiSSA, rewrite the base when PEFT loads them.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

FIRST_FACTOR = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
OWN_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
NEW_ROWS = ".token_adapter.trainable_tokens_delta"
OF_PEFT = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")


class Settings(Config):
    """These are the contents of an adapter_config.json."""

    owner = "the adapter's"

    def check_kind(self) -> None:
        if (kind := self.get("peft_type")) != "LORA":
            raise ValueError(f"the adapter has peft_type = {kind!r:.40}; only a LoRA can be merged")
        if (task := self.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
            raise ValueError(f"the adapter has task_type = {task!r:.40}, which generates no text")
        for key, value in self.values.items():
            if value and key not in UNDERSTOOD | WITHOUT_EFFECT:
                raise ValueError(f"the adapter has {key} = {value!r:.80}, which is not supported")

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        own = {
            key: next(
                (v for k, v in self.section(patterns).values.items() if _ends(target, k)), None
            )
            for key, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        }
        rank = Settings(own).count("r", self.count("r", 8))
        alpha = Settings(own).get("lora_alpha", self.get("lora_alpha", 8))
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            self.reject("lora_alpha", "a number")
        return rank, alpha / (math.sqrt(rank) if self.flag("use_rslora") else rank)

    def lists(self, key: str, module: str) -> bool:
        """A setting names modules by one pattern, or by a list of the ends of their names."""
        if isinstance(names := self.get(key, []), str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def targets(self, module: str) -> bool:
        layers, layer = self.get("layers_to_transform", []), re.search(r"\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else layers
        is_tied = self.flag("ensure_weight_tying") and module == "lm_head"
        is_listed = (
            is_tied or not self.get("target_modules") or self.lists("target_modules", module)
        )
        is_in_layers = not layers or not layer or int(layer[1]) in layers
        return is_listed and is_in_layers and not self.lists("exclude_modules", module)


def read_settings(repository: Repository) -> Settings:
    settings = Settings(repository.read_json(ADAPTER_CONFIG))
    settings.check_kind()
    if (start := settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise ValueError(
            f"the adapter has init_lora_weights = {start!r:.40}, which alters its base; convert it "
            "to a plain LoRA with PEFT, or give Engine.from_pretrained the loaded PeftModel"
        )
    return settings


def read_adapter(repository: Repository, settings: Settings, base: Model) -> Adapter:
    if WEIGHTS not in repository.files:
        raise FileNotFoundError(
            f"{repository.name} has {ADAPTER_CONFIG}, but {WEIGHTS} is missing "
            "(only safetensors weights are read, never pickles)"
        )
    stored = map_file(*repository.fetch_weights([WEIGHTS]))
    rest = {
        name.removeprefix("base_model.model."): t for name, t in without_wrappers(stored).items()
    }
    if not rest:
        raise ValueError(f"{repository.folder / WEIGHTS} holds no tensors")
    adapter = Adapter(base)
    try:
        for found in filter(None, map(FIRST_FACTOR.fullmatch, list(rest))):
            _take_factors(adapter, rest, found[1], found[2] == "lora_embedding_A", settings)
        new_rows = {
            n.removesuffix(NEW_ROWS): rest.pop(n) for n in list(rest) if n.endswith(NEW_ROWS)
        }
        _take_whole_tensors(adapter, rest, settings)
        for module, values in new_rows.items():
            _take_rows(adapter, module, values, settings, base.tied and len(new_rows) == 1)
    except (re.error, TypeError) as error:
        raise ValueError(f"{repository.folder / ADAPTER_CONFIG} is malformed: {error}") from error
    return adapter


def without_wrappers(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Takes out of the names what torch.compile, DDP and their like have put into them."""
    plain: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if plain.setdefault(_unwrapped(name), tensor) is not tensor:
            raise ValueError(f"the checkpoint holds {_unwrapped(name)} twice, also as {name}")
    return plain


def split_loaded(model: Any) -> tuple[dict[str, torch.Tensor], list[tuple[str, Any]]]:
    """Parts a model into its base's tensors and the modules of PEFT that its next forward runs."""
    of_peft = {
        _unwrapped(f"{path}.").removesuffix("."): module
        for path, module in model.named_modules()
        if is_of_peft(module) and hasattr(module, "active_adapters")
    }
    base = {
        WRAPPED.sub("", name): tensor
        for name, tensor in without_wrappers(model.state_dict()).items()
        if not (found := OF_PEFT.search(name)) or name[: found.start()] not in of_peft
    }
    running = []
    for path, module in of_peft.items():
        is_merged = getattr(module, "merged", False)
        if is_merged and module.disable_adapters:
            raise ValueError(f"the adapter of {path} is merged and disabled; unmerge it first")
        if not is_merged and not module.disable_adapters:
            running.append((WRAPPED.sub("", path), module))
    return base, running


def read_loaded_adapter(modules: list[tuple[str, Any]], base: Model) -> Adapter:
    adapter = Adapter(base)
    for name, module in modules:
        _take_module(adapter, name, module)
    return adapter


def is_of_peft(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _take_module(adapter: Adapter, name: str, module: Any) -> None:
    own = vars(module) | dict(module.named_children())  # a wrapper answers for what it wraps too
    for active in module.active_adapters:
        if active in own.get("modules_to_save", ()):
            for key, tensor in module.modules_to_save[active].state_dict().items():
                adapter.replace(f"{name}.{key}", tensor)
        elif active in own.get("trainable_tokens_delta", ()):
            rows = Rows(list(module.token_indices[active]), module.trainable_tokens_delta[active])
            adapter.change(f"{name}.weight", rows)
        elif active in own.get("scaling", ()):
            _take_layer(adapter, name, module, active)


def _take_layer(adapter: Adapter, name: str, layer: Any, active: str) -> None:
    scale, magnitude = layer.scaling[active], None
    if layer.use_dora.get(active):
        if sum(each in layer.scaling for each in layer.active_adapters) > 1:
            raise ValueError(f"{name} has a DoRA among several active adapters; leave one active")
        magnitude = layer.lora_magnitude_vector[active].weight
    target = f"{name}.{getattr(layer, 'parameter_name', 'weight')}"
    if active in layer.lora_embedding_A:
        a, b = layer.lora_embedding_A[active], layer.lora_embedding_B[active]
        adapter.change(target, LowRank(a, b, scale, magnitude, is_table=True))
        return
    a, b = layer.lora_A[active], layer.lora_B[active]
    adapter.change(target, LowRank(a.weight, b.weight, scale, magnitude))
    if b.bias is not None:
        adapter.change(f"{name}.bias", Shift(scale * b.bias.detach().float()))


def _take_factors(
    adapter: Adapter,
    rest: dict[str, torch.Tensor],
    path: str,
    is_table: bool,
    settings: Settings,
) -> None:
    def take(*spellings: str) -> torch.Tensor:
        for spelling in spellings:
            if f"{path}.{spelling}" in rest:
                return rest.pop(f"{path}.{spelling}")
        raise ValueError(f"the adapter lacks {path}.{spellings[0]}, which its config needs")

    a, b = (take(f"lora_embedding_{x}" if is_table else f"lora_{x}.weight") for x in "AB")
    base, module, stacked = adapter.base, WRAPPED.sub("", path), 1
    target = f"{module}.weight"
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"the adapter's factors of {module} are not matrices")
    if found := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts", adapter.canonical(module)):
        # The two stacked tensors of a layer differ in their names only by the order of wrapping.
        layer = base.stack[min(int(found[1]), base.layers - 1)]
        is_down = (len(b), a.shape[1]) == (base.hidden, layer.intermediate)
        target = f"{module}.{'down_proj' if is_down else 'gate_up_proj'}"
        stacked = layer.experts.routed if layer.experts else 1
    is_parameter = bool(found) or settings.lists("target_parameters", target)
    if not is_parameter and not settings.targets(module):
        raise ValueError(f"the adapter holds a LoRA for {module}, which its config does not target")
    rank, scale = settings.rank_and_scale(target if is_parameter else module)
    if not len(a) == b.shape[1] == rank * stacked:
        raise ValueError(f"the adapter's factors of {module} lack its config's rank, {rank}")
    magnitude = None
    if settings.flag("use_dora"):
        magnitude = take("lora_magnitude_vector", "lora_magnitude_vector.weight")
    adapter.change(target, LowRank(a, b, scale, magnitude, is_table))
    if settings.flag("lora_bias"):
        adapter.change(f"{module}.bias", Shift(scale * take("lora_B.bias").float()))


def _take_whole_tensors(
    adapter: Adapter, rest: dict[str, torch.Tensor], settings: Settings
) -> None:
    """A module to save is a private copy. Any other tensor is the base's own, with its ties."""
    copies, saved = {}, settings.get("modules_to_save", [])
    for name, tensor in rest.items():
        plain = WRAPPED.sub("", OWN_COPY.sub("", name))
        if OF_PEFT.search(f"{plain}."):
            raise ValueError(f"the adapter holds {name}, which its config does not use")
        if not WRAPPED.search(name) and any(f"{module}." in plain for module in saved):
            copies[plain] = tensor
        else:
            is_shared = adapter.base.tied and adapter.canonical(plain) in (TABLE, HEAD)
            for each in (TABLE, HEAD) if is_shared else (plain,):
                adapter.replace(each, tensor)
    for name, tensor in copies.items():
        adapter.replace(name, tensor)


def _take_rows(
    adapter: Adapter, module: str, values: torch.Tensor, settings: Settings, is_tied: bool
) -> None:
    tokens = settings.get("trainable_token_indices", [])
    if isinstance(tokens, Mapping):
        tokens = next((each for name, each in tokens.items() if module.endswith(name)), [])
    tokens = Settings({"trainable_token_indices": tokens}).counts("trainable_token_indices")
    if not tokens or len(tokens) != len(values):
        settings.reject("trainable_token_indices", f"the {len(values)} new rows of {module}")
    if is_tied and adapter.canonical(f"{module}.weight") == TABLE:
        if HEAD in adapter.changes or settings.lists("modules_to_save", "lm_head"):
            raise ValueError(
                "the adapter has trainable tokens and its own change to a tied lm_head"
            )
        adapter.change(HEAD, Rows(tokens, values))
    adapter.change(f"{module}.weight", Rows(tokens, values))


def _unwrapped(name: str) -> str:
    name = re.sub(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.", "", name)
    return name.removeprefix("module.")


def _ends(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", name))
