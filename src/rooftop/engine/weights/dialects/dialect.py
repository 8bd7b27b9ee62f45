"""What the dialects share."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from ...models.config import Config, refuse
from ..formats import Format, Part

Tensors = dict[str, torch.Tensor]
Spellings = tuple[str, ...]  # what a config may call one module, with our own name for it first

OUTPUT = "lm_head"
# Activations and the KV stay in bf16, so their scales are not needed.
OF_ACTIVATIONS = re.compile(
    r"\.((input|output)(_global)?|[qkv]|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.[kv]_bias$"
)


@dataclass(frozen=True)
class Dialect:
    """A dialect turns the several tensors that a file has for a quantised matrix into one.

    What a matrix is held in follows from those tensors. Before they come, `expects` estimates it.
    """

    formats: Collection[Format]  # that the config names
    expects: Callable[[Spellings], Format | None]
    gather: Callable[[Tensors], dict[str, Part]]  # which removes the tensors that it uses
    adds_biases: bool = False  # of zeros, to modules that have none


def require(config: Config, key: str, *supported: object, within: str = "") -> None:
    """Refuses any other value. The first of `supported` is the default."""
    if (value := config.get(key, supported[0])) not in supported:
        known = " and ".join(", ".join(map(repr, supported)).rsplit(", ", 1))
        verb = "are" if len(supported) > 1 else "is"
        refuse(f"quantization_config.{within}{key}", value, f"; only {known} {verb}")


def forbid(config: Config, *keys: str) -> None:
    for key in keys:
        if value := config.get(key):
            refuse(f"quantization_config.{key}", value)


def names_in(config: Config, key: str) -> tuple[str, ...]:
    names = config.get(key, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        config.reject(key, "a list of names")
    return tuple(names)


def pattern_in(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"the config's {key} has {pattern!r:.60}, which is no regular expression: {error}"
        ) from None


def is_within(module: Spellings, parts: Collection[str]) -> bool:
    """Tells whether any of `parts` is a whole piece of the module's name, between its dots."""
    text = " ".join(f".{name}." for name in module)
    return any(f".{part}." in text for part in parts)


def take(tensors: Tensors, name: str, length: int | None = None) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}, which its quantised weights need")
    tensor = tensors.pop(name)
    if length is not None and tensor.shape != (length,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; its matrix needs ({length},)")
    return tensor


def take_matrix(
    tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int, ...] | None = None
) -> torch.Tensor:
    tensor = take(tensors, name)
    is_matrix = tensor.ndim == 2 and tensor.numel() > 0
    if tensor.dtype != dtype or not is_matrix or tensor.shape != (shape or tensor.shape):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
            f"and must be a matrix of {dtype}" + (f" of shape {shape}" if shape else "")
        )
    return tensor.contiguous()


def modules_with(tensors: Tensors, suffix: str, *dtypes: torch.dtype) -> list[str]:
    found = (name for name, tensor in tensors.items() if not dtypes or tensor.dtype in dtypes)
    return [name.removesuffix(suffix) for name in found if name.endswith(suffix)]


def drop_activations(tensors: Tensors) -> None:
    for name in list(filter(OF_ACTIVATIONS.search, tensors)):
        del tensors[name]
