"""For the commands that have no use for a CPU."""

from typing import Annotated

import torch
from typer import Option

from ..runtime.card import Card, resolve_device, shared_card

Device = Annotated[str | None, Option(help="cuda or cuda:N. Default: the first GPU.")]


def chosen_card(command: str, device: str | None) -> Card:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{command} needs an NVIDIA GPU, and PyTorch sees none")
    chosen = resolve_device(f"cuda:{device}" if device and device.isdecimal() else device)
    if chosen.type != "cuda":
        raise ValueError(f"{command} needs an NVIDIA GPU, not --device {device}")
    return shared_card(chosen.index)
