"""Merges a LoRA into its base, one tensor at a time, and changes neither."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ..models import Model
from ..program import compile_program
from .binding import Parts, Tensors, canonical, is_unused, read_parts
from .formats import Coded, Deferred, Part, as_tensor

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
STACKED_EXPERTS = re.compile(r"(model\.layers\.(\d+)\.mlp\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class LowRank:
    """A matrix gains scale * b @ a. With DoRA, each output then takes the length `magnitude`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    magnitude: torch.Tensor | None = None
    is_table: bool = False  # an embedding's outputs are its columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.b), self.a.shape[1])[:: -1 if self.is_table else 1]

    def apply(self, weight: torch.Tensor) -> None:
        weight = weight.T if self.is_table else weight
        weight.addmm_(self.b.to(weight), self.a.to(weight), alpha=self.scale)
        if self.magnitude is not None:
            weight *= (self.magnitude.to(weight) / weight.norm(dim=1))[:, None]


@dataclass(frozen=True)
class Shift:
    """A bias gains that of the LoRA's second matrix."""

    amount: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.amount.shape)

    def apply(self, bias: torch.Tensor) -> None:
        bias += self.amount.to(bias)


@dataclass(frozen=True)
class Rows:
    """Some tokens get new rows."""

    tokens: list[int]
    values: torch.Tensor

    def apply(self, table: torch.Tensor) -> None:
        table[self.tokens] = self.values.to(table)


Change = LowRank | Shift | Rows


@dataclass
class Adapter:
    """This is what an adapter does to its base's tensors, under their canonical names."""

    base: Model
    replaced: dict[str, torch.Tensor] = field(default_factory=dict)
    changes: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))

    def canonical(self, name: str) -> str:
        return canonical(self.base, name)

    def replace(self, name: str, tensor: torch.Tensor) -> None:
        if not is_unused(self.base, name := self.canonical(name)):
            self.replaced[name] = tensor

    def change(self, name: str, change: Change) -> None:
        if not is_unused(self.base, name := self.canonical(name)):
            self.changes[name].append(change)

    def touches(self, name: str) -> bool:
        return name in self.replaced or name in self.changes

    def merged_model(self) -> Model:
        """A quantised base is dequantised, since rounding it again would drown the adapter."""
        tied = self.base.tied and not self.touches(TABLE) and not self.touches(HEAD)
        return replace(self.base, tied=tied, quantisation=None)


def merge(stored: Tensors, adapter: Adapter) -> Parts:
    """Gives the parts of `Adapter.merged_model`, and refuses a change that does not fit."""
    base = adapter.base
    parts = read_parts(base, stored)
    if base.tied and not adapter.merged_model().tied:
        for name, twin in ((TABLE, HEAD), (HEAD, TABLE)):
            if name not in parts and twin in parts:
                parts[name] = parts[twin]
    parts, changes = _matched(parts, adapter)
    return {name: _changed(part, changes[name]) for name, part in parts.items()}


def check_shapes(adapter: Adapter) -> None:
    """Refuses an adapter of another model by the base's config, before any weights come."""
    tensors = compile_program(adapter.merged_model()).tensors()
    specs = (spec for tensor in tensors for spec in (tensor, tensor.within) if spec)
    _matched({spec.name: torch.empty(spec.shape, device="meta") for spec in specs}, adapter)


def _matched(parts: Parts, adapter: Adapter) -> tuple[Parts, dict[str, list[Change]]]:
    """Gives each matrix and vector by itself, and the changes to it."""
    base = adapter.base
    for name in (*adapter.changes, *adapter.replaced) if base.names.transposes_experts else ():
        if _experts_in(base, name):  # PEFT's versions differ in which way round they take these
            raise ValueError(f"the adapter changes {name}; merge it with PEFT's merge_and_unload()")
    parts = dict(_unstacked(base, parts)) | dict(_unstacked(base, adapter.replaced))
    shares: dict[str, list[Change]] = defaultdict(list)
    for name, changes in adapter.changes.items():
        for change in changes:
            for matrix, share in _for_each_expert(base, name, change):
                _check(parts, matrix, share)
                shares[matrix].append(share)
    return parts, shares


def _changed(part: Part, changes: list[Change]) -> Part:
    def applied(dtype: torch.dtype) -> torch.Tensor:
        with torch.no_grad():
            merged = as_tensor(part).to(torch.float32, copy=True)
            for change in changes:
                change.apply(merged)
        return merged.to(dtype)

    if not changes and not isinstance(part, Coded):
        return part
    if len(part.shape) == 1:  # executors hold vectors in float32
        return applied(torch.float32)
    dtype = torch.bfloat16 if isinstance(part, Coded) else part.dtype
    return Deferred(torch.empty(part.shape, dtype=dtype, device="meta"), partial(applied, dtype))


def _check(parts: Parts, name: str, change: Change) -> None:
    if name not in parts:
        raise ValueError(f"the adapter changes {name}, which its base does not have")
    shape = tuple(parts[name].shape)
    if isinstance(change, Rows):
        fits = change.values.shape[1:] == shape[1:] and max(change.tokens) < shape[0]
    else:
        fits = change.shape == shape
    if not fits:
        raise ValueError(f"the adapter was made for another {name} than one of shape {shape}")


def _experts_in(model: Model, name: str) -> list[list[str]]:
    """Names each expert's matrices in a stacked tensor. For any other tensor the list is empty."""
    found = STACKED_EXPERTS.fullmatch(name)
    if not found or int(found[2]) >= model.layers:
        return []
    experts = model.stack[int(found[2])].experts
    matrices = model.names.gate_up if found[3] == "gate_up_proj" else (model.names.down,)
    count = experts.routed if experts else 0
    return [[f"{found[1]}.{e}.{matrix}.weight" for matrix in matrices] for e in range(count)]


def _unstacked(model: Model, parts: Mapping[str, Part]) -> Iterator[tuple[str, Part]]:
    """A base and its adapter may each stack the experts or not, so both are taken apart."""
    for name, part in parts.items():
        if matrices := [matrix for expert in _experts_in(model, name) for matrix in expert]:
            talls: list[Part] = (
                [*part] if isinstance(part, torch.Tensor) and part.ndim == 3 else [part]
            )
            count = -(-len(matrices) // len(talls))
            rows = -(-talls[0].shape[0] // count)
            pieces = (tall[i * rows : (i + 1) * rows] for tall in talls for i in range(count))
            if len(talls) * count != len(matrices):
                raise ValueError(f"{name} has shape {tuple(part.shape)}, for other experts")
            yield from zip(matrices, pieces, strict=True)
        else:
            yield name, part


def _for_each_expert(model: Model, name: str, change: Change) -> Iterator[tuple[str, Change]]:
    experts = _experts_in(model, name)
    if not experts or not isinstance(change, LowRank):
        yield name, change
        return
    # PEFT orders the rows of a by expert and then by rank, and the columns of b the other way.
    a, b = change.a.unflatten(0, (len(experts), -1)), change.b.unflatten(1, (-1, len(experts)))
    for e, matrices in enumerate(experts):
        for matrix, rows in zip(matrices, b[:, :, e].chunk(len(matrices)), strict=True):
            yield matrix, replace(change, a=a[e], b=rows)
