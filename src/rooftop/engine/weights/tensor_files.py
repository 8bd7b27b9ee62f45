"""Chooses the safetensors files that transformers would read, and maps them."""

import logging
from dataclasses import dataclass
from pathlib import Path, PurePath

import torch
from safetensors import SafetensorError, safe_open

from .repository import Repository

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
OTHER_WEIGHTS = ("*model*.safetensors", "consolidated*", "*model*.bin", "*.gguf")

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class TensorFiles:
    repository: Repository
    entry: str  # the one file, or the index
    homes: dict[str, str] | None = None  # the shard of each tensor

    def tensors(self) -> dict[str, torch.Tensor]:
        if self.homes is None:
            return map_file(*self.repository.fetch_weights([self.entry]))
        files = sorted(set(self.homes.values()))
        shards = dict(zip(files, map(map_file, self.repository.fetch_weights(files)), strict=True))
        for name, file in self.homes.items():
            if name not in shards[file]:
                raise ValueError(f"{self.entry} puts {name} in {file}, which does not hold it")
        return {name: shards[file][name] for name, file in self.homes.items()}


def choose_files(repository: Repository, named: object) -> TensorFiles:
    """`named` is the config's transformers_weights. Only an index is read here."""
    present = repository.matching(WEIGHTS, INDEX)
    if named is None:
        entry = present[0] if present else WEIGHTS
        others = [f for f in repository.matching(*OTHER_WEIGHTS) if not f.startswith("adapter_")]
        if others and not present:
            raise FileNotFoundError(
                f"{repository.name} has {others[0]}, but neither {WEIGHTS} nor {INDEX} "
                "(only safetensors weights under these names are read, never pickles)"
            )
    elif _is_inside(named) and str(named).endswith((".safetensors", ".safetensors.index.json")):
        entry = str(named)
    else:
        raise ValueError(
            "the config's transformers_weights must name a safetensors file or index "
            f"in its folder, but it is {named!r:.80}"
        )
    if unused := [file for file in present if file != entry]:
        logger.warning(
            "%s has more than one set of weights. Using %s, as transformers does, and not %s.",
            repository.name,
            entry,
            " or ".join(unused),
        )
    if not entry.endswith(".json"):
        return TensorFiles(repository, entry)
    homes = repository.read_json(entry).get("weight_map")
    if not isinstance(homes, dict) or not all(map(_is_inside, homes.values())):
        raise ValueError(f"{repository.folder / entry} needs a weight_map of files in its folder")
    if pickles := [file for file in homes.values() if not file.endswith(".safetensors")]:
        raise ValueError(f"{entry} lists {pickles[0]}, and only safetensors weights are read")
    return TensorFiles(repository, entry, homes)


def map_file(path: Path) -> dict[str, torch.Tensor]:
    """The tensors are views of the mapped file: nothing is read until it is used."""
    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and not PurePath(file).anchor and ".." not in PurePath(file).parts
