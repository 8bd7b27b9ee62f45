"""A checkpoint's generation settings: where it stops, what it never says, and what we ignore."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .config import Config
from .model import Model

logger = logging.getLogger("rooftop")

# The server takes these as its defaults.
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
WHOLE_NUMBERS = ("top_k", "max_new_tokens", "max_length")
TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "bad_words_ids")
# These change tokens, and nothing here applies them. The value on the left changes none.
UNAPPLIED: tuple[tuple[object, tuple[str, ...]], ...] = (
    (1, ("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty")),
    (0, ("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff", "penalty_alpha")),
    (0, ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing")),
    (0, ("presence_penalty", "frequency_penalty")),
    ([], ("begin_suppress_tokens", "sequence_bias", "stop_strings", "force_words_ids")),
    (None, ("forced_bos_token_id", "forced_eos_token_id", "max_time", "top_h", "dola_layers")),
    (None, ("exponential_decay_length_penalty", "watermarking_config", "constraints")),
)
OLD_MAX_LENGTH = 20  # which transformers used to write into configs unasked


class GenerationConfig(Config):
    owner = "the generation config's"


def read_generation(
    config: Mapping[str, Any], generation: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Without a generation_config.json, transformers looks for its keys in config.json."""
    if generation is None:
        known = {
            *SAMPLING,
            *WHOLE_NUMBERS,
            *TOKENS,
            *(key for _, keys in UNAPPLIED for key in keys),
        }
        levels = Config(config).section("text_config").values, config
        generation = {k: v for c in levels for k, v in c.items() if k in known and v is not None}
    return {
        key: int(value)
        if key in WHOLE_NUMBERS and isinstance(value, float) and value.is_integer()
        else value
        for key, value in generation.items()
        if value is not None
    }


def with_tokens(
    model: Model,
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
    tokenizer_end: int | None = None,
) -> Model:
    """Sets the end tokens and the suppressed ones. A family's end token is only the last resort."""
    outer, settings = Config(config), GenerationConfig(generation)
    files = outer, outer.section("text_config"), settings
    ends = {token for file in files for token in file.token_ids("eos_token_id")}
    if tokenizer_end is not None:
        ends.add(tokenizer_end)
    # As in transformers, an end token is no bad word.
    bad = {word[0] for word in _bad_words(settings) if len(word) == 1}
    suppressed = settings.token_ids("suppress_tokens") | (bad - settings.token_ids("eos_token_id"))
    vocabulary = range(model.vocabulary)
    suppressed = frozenset(token for token in suppressed if token in vocabulary)
    if len(suppressed) == model.vocabulary:
        settings.reject("suppress_tokens", "less than the whole vocabulary")
    return replace(
        model,
        end_tokens=frozenset(token for token in ends or model.end_tokens if token in vocabulary),
        suppressed_tokens=suppressed,
    )


def warn_of_unapplied(model: Model, generation: Mapping[str, Any]) -> None:
    keys = [key for idle, keys in UNAPPLIED for key in keys if generation.get(key, idle) != idle]
    if any(len(word) > 1 for word in _bad_words(GenerationConfig(generation))):
        keys.append("bad_words_ids of several tokens")
    length = generation.get("max_length", OLD_MAX_LENGTH)
    if isinstance(length, int) and OLD_MAX_LENGTH != length < model.rope.longest:
        keys += ["max_length"] * ("max_new_tokens" not in generation)
    if keys:
        logger.warning(
            "The generation config sets %s, which is not applied. Answers may differ from those "
            "of transformers.",
            ", ".join(keys),
        )


def _bad_words(settings: GenerationConfig) -> list[list[int]]:
    key = "bad_words_ids"
    if not isinstance(words := settings.get(key, []), list | tuple):
        settings.reject(key, "a list of lists of token ids")
    return [GenerationConfig({key: word}).counts(key) for word in words]
