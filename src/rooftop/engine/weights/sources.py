"""Finds what a model is made of, whether it is a folder, a hub id or a loaded transformers model.

Only JSON, tokenizer files and safetensors are read. Nothing is unpickled and no remote code runs.
"""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..models import Model
from .adapters import (
    Settings,
    is_of_peft,
    read_adapter,
    read_loaded_adapter,
    read_settings,
    split_loaded,
    without_wrappers,
)
from .lora import Adapter
from .repository import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    TOKENIZER_FILES,
    Repository,
    Token,
    commits_with_weights,
    open_repository,
)
from .tensor_files import INDEX, WEIGHTS, choose_files

logger = logging.getLogger("rooftop")

WRAPPED_MODELS = ("_orig_mod", "module", "_fsdp_wrapped_module")

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any] | None
    tensors: Callable[[], Mapping[str, torch.Tensor]]  # fetches the base's; they are only borrowed
    commit: str | None
    homes: tuple[Repository, ...]  # that may hold the tokenizer, the likeliest first
    adapter: Callable[[Model], Adapter] | None = None  # reads it, given its base


def open_source(
    model: object,
    revision: str | None = None,
    token: Token = None,
    adapter: Place | None = None,
    needs_tokenizer: bool = True,
) -> Source:
    if isinstance(model, str | os.PathLike):
        source = _from_files(open_repository(model, revision, token), token)
    else:
        source = _from_loaded(model, revision, token, needs_tokenizer)
    if adapter is None:
        return source
    if not isinstance(adapter, str | os.PathLike):
        raise TypeError(f"adapter must be a hub id or a folder, not {type(adapter).__name__}")
    repository = open_repository(adapter, token=token)
    return _adapted(source, repository, read_settings(repository))


def _from_files(repository: Repository, token: Token) -> Source:
    if ADAPTER_CONFIG not in repository.files:
        return _base(repository)
    settings = read_settings(repository)
    named = settings.get("base_model_name_or_path")
    is_whole = CONFIG in repository.files and bool(
        repository.matching(WEIGHTS, INDEX)
        or repository.read_json(CONFIG).get("transformers_weights")
    )
    # transformers takes the weights beside an adapter in a folder, but on the hub its named base.
    if is_whole and (not repository.commit or named in (None, "", repository.name)):
        return _adapted(_base(repository), repository, settings)
    if not named or not isinstance(named, str):
        raise ValueError(f"{repository.name} is an adapter that names no base; give both")
    try:
        revision = None if Path(named).is_dir() else settings.get("revision")
        base = open_repository(named, revision, token)
    except OSError as error:
        raise OSError(
            f"{repository.name} is an adapter for {named!r}, and {error}. "
            "Give the base as the model, and this as its adapter."
        ) from error
    if ADAPTER_CONFIG in base.files:
        raise ValueError(f"{repository.name} is an adapter for {named}, which is an adapter itself")
    source = _adapted(_base(base), repository, settings)
    return replace(source, commit=repository.commit or base.commit)


def _base(repository: Repository) -> Source:
    config = repository.read_json(CONFIG)
    if MODELOPT_CONFIG in repository.files and not config.get("quantization_config"):
        config["quantization_config"] = repository.read_json(MODELOPT_CONFIG)  # as it once was
    generation = None
    if GENERATION_CONFIG in repository.files:
        generation = repository.read_json(GENERATION_CONFIG)
    files = choose_files(repository, config.get("transformers_weights"))
    return Source(
        config,
        generation,
        lambda: without_wrappers(files.tensors()),
        repository.commit,
        (repository,),
    )


def _adapted(source: Source, repository: Repository, settings: Settings) -> Source:
    if source.adapter:
        raise ValueError(f"the model has an adapter already, so {repository.name} cannot be added")
    adapter = partial(read_adapter, repository, settings)
    return replace(source, adapter=adapter, homes=(repository, *source.homes))


def _from_loaded(
    given: object, revision: str | None, token: Token, needs_tokenizer: bool
) -> Source:
    model = _unwrapped(given)
    tensors, adapted = split_loaded(model)
    generation = getattr(model, "generation_config", None)
    config = model.config.to_dict()
    # The config names the class that was saved, which need not be the one that was loaded.
    stock = (c for c in type(model).__mro__ if c.__module__.startswith("transformers"))
    config["architectures"] = [next(stock, type(model)).__name__]
    text_config = model.config.get_text_config()
    is_default = getattr(text_config, "eos_token_id", None) == getattr(
        type(text_config), "eos_token_id", None
    )
    if is_default and generation and generation.eos_token_id is not None:
        (config.get("text_config") or config)["eos_token_id"] = None
    home = _home(model, revision, token) if needs_tokenizer else None
    return Source(
        config,
        generation.to_dict() if generation else None,
        lambda: tensors,
        home.commit if home else None,
        (home,) if home else (),
        partial(read_loaded_adapter, adapted) if adapted else None,
    )


def _unwrapped(given: object) -> Any:
    """Takes off torch.compile, DDP and PEFT, in any order, and refuses an adapter's wrong kind."""
    model: Any = given
    while isinstance(model, torch.nn.Module):
        for config in getattr(model, "peft_config", {}).values():
            kinds = {key: getattr(value, "value", value) for key, value in config.to_dict().items()}
            Settings(kinds).check_kind()
        children = dict(model.named_children())
        wrapped = ("base_model", "model") if is_of_peft(model) else WRAPPED_MODELS
        if (inner := next((name for name in wrapped if name in children), None)) is not None:
            model = children[inner]
        elif hasattr(model, "config"):
            return model
        else:
            raise TypeError(
                f"{type(model).__name__} is not a transformers model; if it wraps one, give that"
            )
    raise TypeError(
        f"model must be a hub id, a folder or a transformers model, not {type(given).__name__}"
    )


def _home(model: Any, revision: str | None, token: Token) -> Repository | None:
    """Finds the files from which a model was loaded, for their tokenizer."""
    name = getattr(model, "name_or_path", "")
    if revision is not None or (name and Path(name).is_dir()):
        return open_repository(name, revision, token)
    if not name:
        return None
    # Later versions of transformers do not note the commit, but it must be one that was cached.
    noted = getattr(model.config, "_commit_hash", None)
    try:
        commits = [noted] if noted else commits_with_weights(name)
        homes = [open_repository(name, commit, token) for commit in commits or ["main"]]
    except OSError as error:
        logger.warning("The model has no tokenizer, and takes only token ids: %s", error)
        return None
    if any(_tokenizer_files(home) != _tokenizer_files(homes[0]) for home in homes[1:]):
        raise ValueError(
            f"the model may come from any of the commits {', '.join(commits)} of {name}, "
            "whose tokenizers differ; pass revision= or tokenizer="
        )
    if not commits:
        logger.warning(
            "The hub's cache has no weights of %s, so the model's commit is unknown. It gets the "
            "tokenizer of main; for another, pass revision= or tokenizer=.",
            name,
        )
    return homes[0] if len(commits) == 1 else replace(homes[0], commit=None)


def _tokenizer_files(home: Repository) -> dict[str, bytes]:
    return {file: (home.folder / file).read_bytes() for file in home.matching(*TOKENIZER_FILES)}
