"""Where a checkpoint comes from: a folder, the hub, or a loaded transformers model.

Only JSON, tokenizer files and safetensors are read. Nothing is unpickled and no remote code runs.
"""

import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from ...runtime.json_file import read_json
from ..text.tokenizer import TOKENIZER_FILES

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", INDEX, *TOKENIZER_FILES]


class Source(Protocol):
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    folder: Path | None  # that may hold a tokenizer

    def tensors(self) -> dict[str, torch.Tensor]:
        """Fetches the weights. The tensors are borrowed, and must not be changed."""


def open_source(model: object) -> Source:
    if isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        return Loaded(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a hub id, a folder or a transformers model, not {type(model).__name__}"
        )
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return Folder(path)
    if path.is_file():
        raise ValueError(f"{name} is a file; give the checkpoint's folder, which has config.json")
    if not isinstance(model, str) or not name[:1].isalnum() or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name!r}")
    return Hub(name)


class Folder:
    def __init__(self, path: Path) -> None:
        self.folder: Path | None = path
        self._path = path
        generation = path / "generation_config.json"
        self.config: Mapping[str, Any] = read_json(self._fetch("config.json"))
        self.generation_config: Mapping[str, Any] = (
            read_json(generation) if generation.is_file() else {}
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        if not (self._path / INDEX).is_file():
            return _map_file(self._fetch(WEIGHTS))
        homes = read_json(self._path / INDEX).get("weight_map")
        if not isinstance(homes, dict) or not all(map(_is_inside, homes.values())):
            raise ValueError(f"{self._path / INDEX} needs a weight_map of files in its folder")
        shards = {file: _map_file(self._fetch(file)) for file in sorted(set(homes.values()))}
        for name, file in homes.items():
            if name not in shards[file]:
                raise ValueError(f"{INDEX} puts {name} in {file}, which does not hold it")
        return {name: shards[file][name] for name, file in homes.items()}

    def _fetch(self, file: str) -> Path:
        path = self._path / file
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing{_advice(file)}")
        return path


class Hub(Folder):
    """Downloads the small files at once, and the weights only when they are asked for."""

    def __init__(self, repository: str) -> None:
        self._repository = repository
        try:
            path = _download_small_files(repository)
        except Exception as error:  # the HTTP client's errors share no narrower base
            raise OSError(
                f"{repository!r} is not a folder, and the hub did not provide it: {error}"
            ) from error
        super().__init__(path)

    def _fetch(self, file: str) -> Path:
        import huggingface_hub

        commit = self._path.name
        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, file, revision=commit))
        except Exception as error:
            raise OSError(
                f"could not download {file} of {self._repository}{_advice(file)}: {error}"
            ) from error


class Loaded:
    def __init__(self, model: Any) -> None:
        self._model = model
        generation = getattr(model, "generation_config", None)
        self.config: Mapping[str, Any] = model.config.to_dict()
        self.generation_config: Mapping[str, Any] = generation.to_dict() if generation else {}
        self.folder = _origin(getattr(model, "name_or_path", ""))

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self._model.state_dict())


def _origin(name: str) -> Path | None:
    """The folder that a loaded model came from, if its tokenizer can be had."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        return _download_small_files(name)
    except Exception:  # token ids still work, and text gets an error that says why
        return None


def _download_small_files(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Silent(tqdm):  # type: ignore[type-arg]
        """Else a bar would show on every start, even when all the files are cached."""

        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)

    return Path(snapshot_download(repository, allow_patterns=SMALL_FILES, tqdm_class=Silent))


def _advice(file: str) -> str:
    return " (only safetensors weights are read, never pickles)" if file == WEIGHTS else ""


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and not PurePath(file).anchor and ".." not in PurePath(file).parts


def _map_file(path: Path) -> dict[str, torch.Tensor]:
    """The tensors are views of the mapped file: nothing is read until it is used."""
    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
