"""The checkpoints of AutoAWQ."""

from functools import partial

from ...models.config import Config
from ..formats import Format
from .dialect import OUTPUT, Dialect, Spellings, names_in, require
from .qweights import gather_awq, scheme_of


def read(config: Config) -> Dialect:
    for key in ("version", "format"):
        require(Config({key: str(config.get(key, "gemm")).lower()}), key, "gemm")
    if str(config.get("backend")) == "llm-awq":  # which packs in another order
        require(config, "backend", "autoawq")
    scheme, spared = scheme_of(config, widths=(4,)), names_in(config, "modules_to_not_convert")

    def expects(module: Spellings) -> Format | None:
        is_spared = any(part in name for part in (OUTPUT, *spared) for name in module)
        return None if is_spared else scheme.format

    return Dialect([scheme.format], expects, partial(gather_awq, [scheme]))
