"""The integer checkpoints of Intel's auto-round, in the tensors of GPTQ or of AWQ."""

import re
from functools import partial

from ...models.config import Config
from ..formats import Format
from .dialect import OUTPUT, Dialect, Spellings, forbid, pattern_in, require
from .qweights import Scheme, gather_awq, gather_gptq, scheme_of

AWQ = "auto_round:auto_awq"
GPTQ_VERSIONS = {"auto_round:auto_gptq": 1, "auto_round": 2, "auto_round:gptqmodel": 2}


def read(config: Config) -> Dialect:
    require(config, "packing_format", *GPTQ_VERSIONS, AWQ)
    forbid(config, "rotation_config", "hadamard_config", "transform_config")
    packing = config.get("packing_format", next(iter(GPTQ_VERSIONS)))
    widths = (4,) if packing == AWQ else (4, 8)

    def scheme_in(own: Config, within: str = "") -> Scheme:
        require(own, "data_type", "int", "int_sym", "int_asym", within=within)
        require(own, "act_bits", 16, 32, within=within)
        return scheme_of(own, widths, within)

    default, extra = scheme_in(config), config.section("extra_config")
    others: dict[str, Scheme | None] = {}
    for name in extra.values:
        own = config.overridden(**extra.section(name).values)
        others[name] = (
            scheme_in(own, f"extra_config.{name}.") if own.count("bits", 4) < 16 else None
        )
    patterns = {n: pattern_in("extra_config", n) for n in others if re.search(r"[^\w.]", n)}

    def expects(module: Spellings) -> Format | None:
        entries = [name for name in module if name in others]
        entries += [n for n, pattern in patterns.items() if any(map(pattern.search, module))]
        scheme = others[entries[0]] if entries else None if module[0] == OUTPUT else default
        return scheme.format if scheme else None

    schemes = {default, *filter(None, others.values())}
    version = GPTQ_VERSIONS.get(packing)
    gather = partial(gather_gptq, schemes, version) if version else partial(gather_awq, schemes)
    return Dialect([scheme.format for scheme in schemes], expects, gather, adds_biases=True)
