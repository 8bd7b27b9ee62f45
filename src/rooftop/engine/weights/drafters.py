"""Reads a block drafter's folder or hub repository."""

import re

import torch

from ..models import BlockDrafter, Model
from ..models.drafters import (
    ID_OFFSETS,
    PREFIX,
    UNUSED,
    check_block_drafter,
    describe_block_drafter,
)
from .binding import Parts
from .repository import CONFIG, Token, open_repository
from .sources import Place
from .tensor_files import choose_files


def read_block_drafter(place: Place, token: Token, target: Model) -> tuple[BlockDrafter, Parts]:
    repository = open_repository(place, token=token)
    config = repository.read_json(CONFIG)
    check_block_drafter(config, target)
    stored = choose_files(repository, config.get("transformers_weights")).tensors()
    tensors = {PREFIX + name: t for name, t in stored.items() if not re.fullmatch(UNUSED, name)}
    if (offsets := tensors.get(ID_OFFSETS)) is not None:
        tensors[ID_OFFSETS] = _token_ids(offsets, target.vocabulary)
    return describe_block_drafter(config, target, tensors), dict(tensors)


def _token_ids(offsets: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """The kernel has its vectors in float32, in which every id is exact."""
    ids = offsets.flatten().long() + torch.arange(offsets.numel(), device=offsets.device)
    if offsets.is_floating_point() or ((ids < 0) | (ids >= vocabulary)).any():
        raise ValueError("the drafter's d2t must hold whole numbers that lead into the vocabulary")
    return ids.float()
