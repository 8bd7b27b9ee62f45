"""Model families: each turns its config.json into a `Model`."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .config import Config, refuse
from .families import gemma, gpt_oss, llama, mistral, olmoe, phi, qwen, qwen3_5
from .generation import with_tokens
from .model import (
    Activation,
    Attention,
    BlockDrafter,
    ClampedGate,
    DeltaNet,
    Drafter,
    DraftHead,
    Experts,
    Layer,
    Model,
)

__all__ = [
    "Activation",
    "Attention",
    "BlockDrafter",
    "ClampedGate",
    "DeltaNet",
    "DraftHead",
    "Drafter",
    "Experts",
    "Layer",
    "Model",
    "describe",
]

logger = logging.getLogger("rooftop")

GENERATES = "For(CausalLM|ConditionalGeneration)"  # how the names of such classes end
FAMILIES: dict[str, Callable[[Config], Model]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "mixtral": mistral.describe_mixtral,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_next": qwen3_5.describe_next,
    "gpt_oss": gpt_oss.describe,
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
        if (of_text := f"{config.get('model_type')}_text") in FAMILIES:
            config = config.overridden(model_type=of_text)

    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        refuse("model_type", family, f"; the supported ones are {', '.join(FAMILIES)}")
    model = FAMILIES[family](config)
    _check_architecture(outer, family, model.tied)
    for level in (config, outer):
        if level.get("quantization_config"):
            model = replace(model, quantisation=level.section("quantization_config"))
    return with_tokens(model, config_json, generation_json)


def _check_architecture(config: Config, family: str, is_tied: bool) -> None:
    """A reward model or an encoder has its family's model_type, but predicts no next token."""
    names, code = config.get("architectures", []), config.section("auto_map")
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        config.reject("architectures", "a list of names")
    stems = "|".join(str(each).replace("_", "_?") for each in (family, config.get("model_type")))

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names)

    if custom := code.get("AutoModelForCausalLM"):
        logger.warning(
            "The config names custom code (auto_map: %.60r), which is never run. "
            "The model runs as a stock %s, and its results are wrong if that code differs.",
            custom,
            family,
        )
    elif code.get("AutoModel") and not has(f"({stems}){GENERATES}"):
        remark = f": it is custom code for {' and '.join(names) or 'a model'}, with no causal LM"
        refuse("auto_map.AutoModel", code.get("AutoModel"), remark)
    # A bare decoder has an output layer if that is its embedding.
    if names and not has(f".*{GENERATES}") and not (is_tied and has(f"({stems})Model")):
        refuse("architectures", names, ": only a causal language model generates text")
