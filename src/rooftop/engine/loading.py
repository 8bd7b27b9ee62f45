"""From a checkpoint to a ready executor, refusing as early as possible."""

import logging
from collections.abc import Callable
from typing import get_args

import torch

from ..runtime.card import Card, DeviceLike, beside_captures, kernel_obstacle, resolve_device
from ..runtime.checks import one_of
from .capacity import DEFAULT_SEQUENCES, Budget, Capacity, KvTokens, choose_capacity
from .checkpoint import Checkpoint, check_drafter
from .cuda import memory as kernel_memory
from .cuda.executor import KernelExecutor
from .executor import Executor
from .models import Model
from .options import Launch, WeightFormat
from .program import Program, compile_program
from .reference import memory as torch_memory
from .reference.executor import DEFAULT_CHUNK, TorchExecutor
from .weights.binding import Weights, bind, choose_formats, report_conversion
from .weights.formats import Formats
from .weights.sources import Place

logger = logging.getLogger("rooftop")

Target = Card | torch.device  # a card runs the kernel, and a bare device runs PyTorch


def choose_target(device: DeviceLike) -> Target:
    chosen = resolve_device(device)
    if chosen.type == "cuda":
        if not (obstacle := kernel_obstacle(chosen)):
            return Card(chosen)
        logger.warning("%s: using the PyTorch executor.", obstacle)
    elif device is None:
        logger.warning("No CUDA GPU was found: using the PyTorch executor on the CPU.")
    return chosen


def drafter_for(target: Target, asked: Place) -> Place:
    """The PyTorch executor's bits depend on the batch, so drafts would change its results."""
    if not isinstance(target, torch.device) or asked == "none":
        return asked
    check_drafter(asked)
    if asked != "auto":
        logger.warning(
            "The PyTorch executor does not draft, so it ignores the drafter %.80r.", asked
        )
    return "none"


def budget_of(
    program: Program, formats: Formats, target: Target, launch: Launch, dtype: torch.dtype
) -> Budget:
    with beside_captures(_device_of(target)):
        if isinstance(target, torch.device):
            return torch_memory.budget_of(program, launch.chunk or DEFAULT_CHUNK, target, dtype)
        return kernel_memory.budget_of(program, formats, target)


def load(
    checkpoint: Checkpoint,
    target: Target,
    max_context: int | None = None,
    kv_tokens: KvTokens = None,
    launch: Launch | None = None,
    weight_format: WeightFormat = "auto",
    max_sequences: int = DEFAULT_SEQUENCES,
    dtype: torch.dtype = torch.bfloat16,
) -> Executor:
    """Fetches the weights and builds their executor. Only PyTorch's can take another `dtype`."""
    one_of("weight_format", weight_format, get_args(WeightFormat))
    if not isinstance(launch, Launch | None):
        raise TypeError(f"launch must be a rooftop.Launch, not {launch!r:.40}")
    launch = launch or Launch()

    def capacity_of(model: Model) -> Capacity:
        program = compile_program(model)
        formats = choose_formats(program, weight_format)
        budget = budget_of(program, formats, target, launch, dtype)
        capacity = choose_capacity(program, budget, max_context, kv_tokens, max_sequences)
        if not isinstance(target, torch.device):
            kernel_memory.check_fit(program, formats, capacity, launch, target)
        return capacity

    capacity = capacity_of(checkpoint.model)
    if isinstance(target, torch.device) and weight_format not in ("auto", "bf16"):
        logger.warning("The PyTorch executor holds %s weights in bf16.", weight_format)
    if headed := _bind_head(checkpoint.with_head, weight_format, capacity_of):
        capacity, program, weights = headed
    else:
        program, weights = bind(checkpoint.model, checkpoint.parts(), weight_format)
    report_conversion(weights, dtype)
    with torch.inference_mode(), beside_captures(_device_of(target)):
        if isinstance(target, torch.device):
            return TorchExecutor(program, weights, capacity, launch, target, dtype)
        return KernelExecutor(program, weights, capacity, launch, target)


def _bind_head(
    checkpoint: Checkpoint | None,
    weight_format: WeightFormat,
    capacity_of: Callable[[Model], Capacity],
) -> tuple[Capacity, Program, Weights] | None:
    """Fine-tuning drops the head, and a model must not fail to load for what nobody asked for."""
    if checkpoint is None:
        return None
    model = checkpoint.model
    try:
        parts = checkpoint.parts()
        if any(name.startswith(model.names.draft_head or "") for name in parts):
            return capacity_of(model), *bind(model, parts, weight_format)
    except (ValueError, torch.OutOfMemoryError) as error:
        logger.warning("Loading without the draft head, and drafting by lookup alone: %s", error)
    return None


def _device_of(target: Target) -> torch.device:
    return target if isinstance(target, torch.device) else target.device
