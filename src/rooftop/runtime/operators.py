"""Registration under `torch.ops.rooftop`.

Not by `custom_op`, which adds Python layers to every call, and imports the compiler in the first.
"""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

LIBRARY = torch.library.Library("rooftop", "FRAGMENT")


def define(schema: str, function: Function, fake: Function, on_gpu: Function | None = None) -> Any:
    """`fake` allocates the results. `function` serves every device that `on_gpu` does not."""
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    if on_gpu:
        LIBRARY.impl(name, on_gpu, "CUDA")
    registered = getattr(torch.ops.rooftop, name).default
    torch.library.register_fake(registered, fake, lib=LIBRARY)
    return registered
