"""Names a model by what it is made of, so that a run can tell whether it is still the same."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from ..engine.weights.repository import SMALL_FILES, Repository, Token, open_repository
from ..engine.weights.sources import open_source


def pinned(model: str, revision: str | None, token: Token = None) -> str | None:
    """Gives the commit to load, since a branch may move before a later engine starts."""
    return open_repository(model, revision, token).commit


def identify(model: str, revision: str | None, adapter: str | None) -> str:
    """Fetches no weights. A folder's are read whole, since a trainer may overwrite them."""
    source = open_source(model, revision, adapter=adapter)
    return "+".join(home.commit or _of_folder(home) for home in source.homes)


def _of_folder(home: Repository) -> str:
    def of_file(name: str) -> str:
        with (home.folder / name).open("rb") as file:
            return f"{name} {hashlib.file_digest(file, 'sha256').hexdigest()}\n"

    with ThreadPoolExecutor() as pool:
        lines = pool.map(of_file, home.matching(*SMALL_FILES, "*.safetensors*"))
        return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]
