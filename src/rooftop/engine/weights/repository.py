"""A folder of files, or one commit of a hub repository, whose small files are at hand."""

import contextlib
import glob
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ...runtime.json_file import read_json

Token = str | bool | None

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, TOKENIZER_CONFIG = "adapter_config.json", "tokenizer_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TEMPLATES = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "tiktoken.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer.*.json",
    "merges.txt",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    f"{TEMPLATES}/*.jinja",
)
SMALL_FILES = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG, *TOKENIZER_FILES)
# A model runs without these, but differently, so a cache must know whether they exist.
DECISIVE_FILES = (
    GENERATION_CONFIG,
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "chat_template.jinja",
)


@dataclass(frozen=True)
class Repository:
    name: str  # as the caller gave it
    folder: Path
    files: frozenset[str]  # on the hub, these include the ones that are not downloaded yet
    commit: str | None = None
    revision: str | None = None  # that was asked for
    token: Token = field(default=None, repr=False)

    def matching(self, *patterns: str) -> list[str]:
        return sorted(file for file in self.files if any(fnmatch(file, p) for p in patterns))

    def read_json(self, file: str) -> dict[str, Any]:
        self._download([file])
        return read_json(_existing(self.folder / file))

    def fetch_weights(self, files: Collection[str]) -> list[Path]:
        self._download(files)
        paths = [_existing(self.folder / file) for file in files]
        if self.commit and _cached_commit(self.name, self.revision) != self.commit:
            with _hub_errors(self.name):  # the commit is whole, so the cached branch may move to it
                _download_small_files(self.name, self.revision, self.token)
        return paths

    def _download(self, files: Collection[str]) -> None:
        if self.commit and not all((self.folder / file).is_file() for file in files):
            from huggingface_hub import snapshot_download

            patterns = list(map(glob.escape, files))
            with _hub_errors(self.name):
                snapshot_download(
                    self.name, revision=self.commit, token=self.token, allow_patterns=patterns
                )


def open_repository(
    where: str | os.PathLike[str], revision: str | None = None, token: Token = None
) -> Repository:
    name = os.fspath(where)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} needs a hub id, and {name} is a folder")
        repository = Repository(name, path, _files_in(path))
    elif path.is_file():
        raise ValueError(f"{name} is a file; give the checkpoint's folder, which has {CONFIG}")
    elif not isinstance(where, str) or not name[:1].isalnum() or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name!r}")
    else:
        with _hub_errors(name):
            folder = _download_small_files(name, _pinned(name, revision, token), token)
            repository = Repository(
                name, folder, _files_on_hub(name, folder), folder.name, revision, token
            )
    for file in repository.matching(*SMALL_FILES):  # transformers would pass over a dangling link
        _existing(repository.folder / file)
    return repository


def commits_with_weights(name: str) -> list[str]:
    """Lists the commits of a hub id from which a model may have been loaded on this machine."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    weights = [*snapshots.glob("*/*.safetensors"), *snapshots.glob("*/*.bin")]
    return sorted({path.parent.name for path in weights})


def _pinned(name: str, revision: str | None, token: Token) -> str | None:
    """Downloading by commit leaves a cached branch where it is: with the weights that it has."""
    from huggingface_hub import HfApi

    if _cached_commit(name, revision) not in (None, revision):
        with contextlib.suppress(Exception):  # the download reports it, or answers from the cache
            return HfApi().model_info(name, revision=revision, token=token).sha
    return revision


def _cached_commit(name: str, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, f, revision=revision) for f in (CONFIG, ADAPTER_CONFIG))
    return next((Path(path).parent.name for path in found if isinstance(path, str)), None)


def _download_small_files(name: str, revision: str | None, token: Token) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():  # they would show on every start, with nothing to download
        patterns = list(SMALL_FILES)
        return Path(
            snapshot_download(name, revision=revision, token=token, allow_patterns=patterns)
        )


def _files_on_hub(name: str, snapshot: Path) -> frozenset[str]:
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with contextlib.suppress(CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=snapshot.name))
    # The hub is down, and this cache was filled file by file, as transformers does it.
    for file in DECISIVE_FILES:
        if try_to_load_from_cache(name, file, revision=snapshot.name) is None:
            raise FileNotFoundError(f"it cannot be reached, and the cache may be missing {file}")
    return _files_in(snapshot)


def _files_in(folder: Path) -> frozenset[str]:
    files = os.listdir(folder)
    if TEMPLATES in files:
        files += [f"{TEMPLATES}/{file}" for file in os.listdir(folder / TEMPLATES)]
    return frozenset(files)


def _existing(path: Path) -> Path:
    if not path.is_file():
        link = f": it is a link to {path.readlink()}, which is gone" if path.is_symlink() else ""
        raise FileNotFoundError(f"{path} is missing{link}")
    return path


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client's errors share no narrower base
        raise OSError(
            f"{name!r} is not a folder, and the hub did not provide it: {error}"
        ) from error
