"""Engines on each of the executors, by name."""

import torch

from rooftop import Engine
from rooftop.engine.loading import KernelBackend, TorchBackend, choose_backend, load

from ..emulator import KERNELS, EmulatedCard, SmallEmulatedCard

EVERYWHERE = ["torch", *KERNELS]

BACKENDS = {
    "float32": lambda: TorchBackend(torch.device("cpu"), torch.float32),
    "torch": lambda: choose_backend("cpu"),
    "torch-on-gpu": lambda: TorchBackend(torch.device("cuda", 0)),
    "emulated": lambda: KernelBackend(EmulatedCard()),
    "small": lambda: KernelBackend(SmallEmulatedCard()),
    "gpu": lambda: choose_backend("cuda"),
}


def engine_on(where, model, prefix_cache=False, **options):
    """Without the cache unless asked, since most tests compare two ways to compute one prompt."""
    return Engine(*load(model, BACKENDS[where](), **options), prefix_cache)


def executor_of(engine):
    """Once it is idle."""
    engine._scheduler.join()
    return engine._scheduler.executor


def free_pages(engine):
    """Those that nobody holds, cached or not."""
    engine._scheduler.join()
    return sorted([*engine._scheduler.pool.free, *engine._scheduler.pool.idle])


@torch.inference_mode()
def poison(engine):
    """Fills with NaN the KV pages, and the kernel's buffers that have no padding to keep zero."""
    executor = executor_of(engine)
    engine._scheduler.pool.forget()
    executor.cache.view(torch.uint8).fill_(255)
    for name, buffer in getattr(executor, "buffers", {}).items():
        if name in ("residual", "products", "gated", "span_parts", "logits", "tallies", "step"):
            buffer.fill_(255)
    if hasattr(executor, "prefill"):
        for name in ("residual", "scales", "products", "gated", "queries"):
            executor.prefill.buffers[name].fill_(255)
    if engine.device.type == "cuda":
        torch.cuda.synchronize()
