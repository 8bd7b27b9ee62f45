"""What a checkpoint's small files say. Loading and `rooftop inspect` share this verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .models import Model, describe
from .text.tokenizer import Tokenizer, load_tokenizer
from .weights.sources import open_source


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    tokenizer: Tokenizer | None
    generation_config: Mapping[str, Any]
    revision: str | None  # the commit, if it came from the hub
    tensors: Callable[[], Mapping[str, torch.Tensor]]  # fetches the weights


def open_checkpoint(model: object) -> Checkpoint:
    """Reads all but the weights, and refuses whatever can be refused without them."""
    source = open_source(model)
    description = describe(source.config, source.generation_config)
    tokenizer = load_tokenizer(source.folder)
    return Checkpoint(description, tokenizer, source.generation_config, None, source.tensors)
