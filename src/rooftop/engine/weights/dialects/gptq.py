"""The checkpoints of AutoGPTQ and GPTQModel."""

import re
from functools import partial

from ...models.config import Config
from ..formats import Format
from .dialect import OUTPUT, Dialect, Spellings, forbid, pattern_in, require
from .matrices import WHOLE
from .qweights import Scheme, gather_gptq, scheme_of

VERSIONS = {"gptq": 1, "gptq_v2": 2}


def read(config: Config) -> Dialect:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    require(config, key, *VERSIONS)
    require(config, "pack_dtype", "int32", "torch.int32")
    forbid(config, "is_marlin_format", "adapter", "rotation")
    rules, dynamic = list[tuple[re.Pattern[str], Config | None]](), config.section("dynamic")
    schemes = {scheme_of(config)}
    for entry in dynamic.values:
        own = None if entry.startswith("-:") else config.overridden(**dynamic.section(entry).values)
        rules.append((pattern_in("dynamic", re.sub(r"^[+-]:", "", entry)), own))
        schemes |= {scheme_of(own, within=f"dynamic.{entry}.")} if own else set[Scheme]()
    has_output = config.flag("lm_head")

    def expects(module: Spellings) -> Format | None:
        own = next((own for pattern, own in rules if any(map(pattern.match, module))), config)
        if own is None or (module[0] == OUTPUT and not has_output):
            return None
        scheme, reorders = scheme_of(own), own.get("desc_act") and not own.get("static_groups")
        return None if reorders and scheme.group != WHOLE else scheme.format

    gather = partial(gather_gptq, schemes, VERSIONS[config.get(key, "gptq")])
    return Dialect([scheme.format for scheme in schemes], expects, gather, adds_biases=True)
