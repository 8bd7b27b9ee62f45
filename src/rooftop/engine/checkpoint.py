"""Reads a checkpoint's small files. Loading and `rooftop inspect` share this one verdict."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..runtime.checks import one_of
from .models import Drafter, Model, describe
from .models.drafters import describe_head
from .models.generation import read_generation, warn_of_unapplied, with_tokens
from .text.template import QUESTION
from .text.tokenizer import Tokenizer
from .weights.binding import Parts, read_parts
from .weights.dialects import dialect_of
from .weights.drafters import read_block_drafter
from .weights.lora import TABLE, check_shapes, merge
from .weights.repository import Token, open_repository
from .weights.sources import Place, Source, open_source
from .weights.tokenizer_files import has_tokenizer, read_tokenizer

OWN_DRAFTERS = "auto", "lookup", "mtp", "none"  # which need no other checkpoint


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    tokenizer: Tokenizer | None
    generation_config: Mapping[str, Any]
    revision: str | None  # the commit, if it came from the hub
    parts: Callable[[], Parts]  # fetches the weights
    with_head: "Checkpoint | None" = None  # the same with the draft head that it may hold


def open_checkpoint(
    model: object,
    *,
    revision: str | None = None,
    token: Token = None,
    tokenizer: object = None,
    adapter: Place | None = None,
    chat_template: str | None = None,
    drafter: Place = "none",
) -> Checkpoint:
    """Refuses whatever can be refused before the base's weights are fetched."""
    for name, value in (("revision", revision), ("chat_template", chat_template)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    check_drafter(drafter)
    if isinstance(model, str) and tokenizer == model:
        tokenizer = None  # the model's own, at its revision
    source = open_source(model, revision, token, adapter, needs_tokenizer=tokenizer is None)
    generation = read_generation(source.config, source.generation_config)
    base = describe(source.config, generation)
    own = describe_head(base) if drafter == "mtp" else None if drafter == "none" else Drafter()
    description, parts = _merged(replace(base, drafter=own), source)
    if drafter not in OWN_DRAFTERS:
        description, parts = _with_block_drafter(description, parts, drafter, token)
    chosen = _tokenizer(source, tokenizer, token, chat_template)
    end = chosen.eos_token_id if chosen else None
    description = with_tokens(description, source.config, generation, end)
    warn_of_unapplied(description, generation)
    checkpoint = Checkpoint(description, chosen, generation, source.commit, parts)
    if drafter != "auto" or not base.names.draft_head:
        return checkpoint
    headed, parts = _merged(replace(base, drafter=describe_head(base)), source)
    with_head = replace(checkpoint, model=replace(description, drafter=headed.drafter), parts=parts)
    return replace(checkpoint, with_head=with_head)


def check_drafter(asked: Place) -> None:
    if not isinstance(asked, str | os.PathLike):
        raise TypeError(f"drafter must be a name, a hub id or a folder, not {asked!r:.40}")
    if isinstance(asked, str) and "/" not in asked and not os.path.isdir(asked):
        one_of("drafter, unless it is a hub id or a folder,", asked, OWN_DRAFTERS)


def open_loaded(model: object) -> tuple[Model, Callable[[], Parts]]:
    """Gives a loaded model's description, and what reads its weights with any adapter merged."""
    source = open_source(model, needs_tokenizer=False)
    return _merged(describe(source.config, {}), source)


def _with_block_drafter(
    model: Model, parts: Callable[[], Parts], place: Place, token: Token
) -> tuple[Model, Callable[[], Parts]]:
    drafter, own = read_block_drafter(place, token, model)
    return replace(model, drafter=drafter), lambda: parts() | own


def _merged(base: Model, source: Source) -> tuple[Model, Callable[[], Parts]]:
    dialect_of(base)  # which refuses any that cannot be read
    if source.adapter is None:
        return base, lambda: read_parts(base, source.tensors())
    adapter = source.adapter(base)
    check_shapes(adapter)
    model = adapter.merged_model()
    if TABLE in adapter.replaced:  # training may have added tokens
        model = replace(model, vocabulary=len(adapter.replaced[TABLE]))
    return model, lambda: merge(source.tensors(), adapter)


def _tokenizer(
    source: Source, given: object, token: Token, template: str | None
) -> Tokenizer | None:
    if given is None:
        home = next(filter(has_tokenizer, source.homes), None)
        if home is None and template is not None:
            raise ValueError("a chat template needs a tokenizer, and this model came without one")
        if home is None:
            return None
        backend = read_tokenizer(home)
    elif isinstance(given, str | os.PathLike):
        if not has_tokenizer(home := open_repository(given, token=token)):
            raise ValueError(f"{home.name} has no tokenizer files")
        backend = read_tokenizer(home)
    elif hasattr(given, "apply_chat_template"):
        backend = copy.deepcopy(given)  # its owner may turn truncation on at any time
    else:
        raise TypeError(
            "tokenizer must be a hub id, a folder or a transformers tokenizer, "
            f"not {type(given).__name__}"
        )
    if template is None:
        return Tokenizer(backend)
    backend.chat_template = template
    tokenizer = Tokenizer(backend)
    try:
        tokenizer.encode_chat([QUESTION])
    except ValueError as error:
        raise ValueError(f"the given chat template cannot take a question: {error}") from None
    return tokenizer
