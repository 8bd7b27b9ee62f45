"""Model families: each turns its config.json into a `Model`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .config import Config, refuse
from .families import gemma, llama, mistral, olmoe, phi, qwen
from .model import Activation, Attention, Experts, Layer, Model
from .quantisation import Format, read_quantisation

__all__ = ["Activation", "Attention", "Experts", "Format", "Layer", "Model", "describe"]

logger = logging.getLogger("rooftop")

FAMILIES: dict[str, Callable[[Config], Model]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "mixtral": mistral.describe_mixtral,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_moe,
    "olmoe": olmoe.describe,
    "phi3": phi.describe,
    "smollm3": llama.describe_smollm3,
    "gemma3_text": gemma.describe_gemma3,
    "gemma4_text": gemma.describe_gemma4,
    "gemma4_unified_text": gemma.describe_gemma4_unified,
}


def describe(config_json: Mapping[str, Any], generation_json: Mapping[str, Any]) -> Model:
    outer = config = Config(config_json)
    if outer.get("text_config"):
        shared = ("model_type", "tie_word_embeddings", "eos_token_id")
        inherited = {key: outer.get(key) for key in shared if outer.get(key) is not None}
        config = outer.section("text_config").with_defaults(**inherited)
        if config.get("model_type") in ("gemma3", "gemma4", "gemma4_unified"):
            config = config.overridden(model_type=f"{config.get('model_type')}_text")

    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        refuse("model_type", family, f"; the supported ones are {', '.join(FAMILIES)}")
    if custom := outer.section("auto_map").get("AutoModelForCausalLM"):
        logger.warning(
            "The config names custom code (auto_map: %.60r), which is never run. "
            "The model runs as a stock %s, and its results are wrong if that code differs.",
            custom,
            family,
        )
    model = FAMILIES[family](config)
    for level in (config, outer):
        if level.get("quantization_config"):
            quantisation = read_quantisation(level.section("quantization_config"))
            model = replace(model, quantisation=quantisation, format=quantisation.format)
    ends = model.end_tokens.union(
        outer.token_ids("eos_token_id"), Config(generation_json).token_ids("eos_token_id")
    )
    return replace(model, end_tokens=frozenset(t for t in ends if 0 <= t < model.vocabulary))
