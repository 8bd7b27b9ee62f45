"""What the dialects share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...models.config import Config, refuse
from ..formats import Format, Part

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Dialect:
    """A dialect turns the several tensors that a file has for a quantised matrix into one."""

    format: Format
    spared: tuple[str, ...]  # modules that the config says were left as they were
    gather: Callable[[Tensors], dict[str, Part]]  # which removes the tensors that it uses

    def spares(self, name: str) -> bool:
        return any(f".{module}." in f".{name}" for module in self.spared)


def require(config: Config, key: str, supported: object) -> None:
    if (value := config.get(key, supported)) != supported:
        refuse(f"quantization_config.{key}", value, f"; only {supported!r} is")


def modules(config: Config, key: str) -> tuple[str, ...]:
    names = config.get(key, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        config.reject(key, "a list of names")
    return tuple(name.replace("language_model.", "", 1) for name in names)


def take(tensors: Tensors, name: str, length: int | None = None) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}, which its quantised weights need")
    tensor = tensors.pop(name)
    if length is not None and tensor.shape != (length,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; its matrix needs ({length},)")
    return tensor
