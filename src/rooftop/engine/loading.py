"""From a checkpoint to a ready executor, refusing as early as possible."""

import logging
from typing import get_args

import torch

from ..runtime.card import OLDEST, Card, DeviceLike, resolve_device
from ..runtime.checks import one_of
from .checkpoint import Checkpoint
from .cuda.executor import KernelExecutor
from .cuda.memory import check_fit
from .cuda.weights.layout import choose_format
from .options import Launch, WeightFormat
from .program import compile_program
from .reference.executor import TorchExecutor
from .scheduler.pages import choose_capacity
from .scheduler.worker import Executor
from .weights.binding import bind, report_conversion

logger = logging.getLogger("rooftop")

Target = Card | torch.device  # a card runs the kernel, and a bare device runs PyTorch


def has_kernel(gpu: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(gpu) >= OLDEST


def choose_target(device: DeviceLike) -> Target:
    chosen = resolve_device(device)
    if chosen.type == "cuda":
        if has_kernel(chosen):
            return Card(chosen)
        name = torch.cuda.get_device_name(chosen)
        logger.warning(
            "The kernel needs an NVIDIA GPU of 8.0 or later, not %s: using the PyTorch executor.",
            name,
        )
    elif device is None:
        logger.warning("No CUDA GPU was found: using the PyTorch executor on the CPU.")
    return chosen


def load(
    checkpoint: Checkpoint,
    target: Target,
    max_context: int | None = None,
    kv_tokens: int | None = None,
    launch: Launch | None = None,
    weight_format: WeightFormat = "auto",
    dtype: torch.dtype = torch.bfloat16,
) -> Executor:
    """Fetches the weights and builds their executor. Only PyTorch's can take another `dtype`."""
    one_of("weight_format", weight_format, get_args(WeightFormat))
    if not isinstance(launch, Launch | None):
        raise TypeError(f"launch must be a rooftop.Launch, not {launch!r:.40}")
    launch, model = launch or Launch(), checkpoint.model
    if weight_format != "auto" and weight_format != "packed":
        model = model.held_as(weight_format)
    capacity = choose_capacity(model, max_context, kv_tokens)
    program = compile_program(model)
    if not isinstance(target, torch.device):
        check_fit(program, choose_format(program, weight_format), capacity, launch, target)
    elif weight_format not in ("auto", "bf16"):
        logger.warning("The PyTorch executor holds %s weights in bf16.", weight_format)

    program, weights = bind(model, checkpoint.tensors())
    report_conversion(weights, dtype)
    executor: Executor
    with torch.inference_mode():
        if isinstance(target, torch.device):
            executor = TorchExecutor(program, weights, capacity, launch, target, dtype)
        else:
            format = choose_format(program, weight_format)
            executor = KernelExecutor(program, weights, format, capacity, launch, target)
    if executor.device.type != "cpu":
        torch.accelerator.synchronize(executor.device)  # steps run on another stream
    return executor
