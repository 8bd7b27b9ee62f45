"""For the commands that measure the kernel, and so have no use for the PyTorch executor."""

import torch

from ..engine.loading import KernelBackend, choose_backend


def kernel_backend(command: str, device: str | None) -> KernelBackend:
    if torch.cuda.is_available():
        backend = choose_backend(device)
        if isinstance(backend, KernelBackend):
            return backend
    raise RuntimeError(f"{command} needs a Hopper GPU (H100 or H200), and none is in use here")
