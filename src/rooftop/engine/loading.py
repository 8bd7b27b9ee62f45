"""From what the caller names to a ready executor and tokenizer, refusing as early as possible."""

import logging
from typing import get_args

import torch

from ..runtime.card import OLDEST, Card, DeviceLike, resolve_device
from ..runtime.checks import one_of
from .cuda.executor import KernelExecutor
from .cuda.memory import check_fit
from .cuda.weights.layout import choose_format
from .models import describe
from .options import Launch, WeightFormat
from .program import Program, compile_program
from .reference.executor import TorchExecutor
from .scheduler.pages import Capacity, choose_capacity
from .scheduler.worker import Executor
from .text.tokenizer import Tokenizer, load_tokenizer
from .weights.binding import Bound, bind, report_conversion
from .weights.sources import open_source

logger = logging.getLogger("rooftop")


class KernelBackend:
    dtype = torch.bfloat16

    def __init__(self, card: Card) -> None:
        self.card = card

    def check(
        self, program: Program, capacity: Capacity, launch: Launch, format: WeightFormat
    ) -> None:
        check_fit(program, choose_format(program, format), capacity, launch, self.card)

    def build(
        self,
        program: Program,
        weights: Bound,
        capacity: Capacity,
        launch: Launch,
        format: WeightFormat,
    ) -> Executor:
        return KernelExecutor(
            program, weights, choose_format(program, format), capacity, launch, self.card
        )


class TorchBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        self.device, self.dtype = device, dtype

    def check(
        self, program: Program, capacity: Capacity, launch: Launch, format: WeightFormat
    ) -> None:
        if format not in ("auto", "bf16"):
            logger.warning("The PyTorch executor holds %s weights in bf16.", format)

    def build(
        self,
        program: Program,
        weights: Bound,
        capacity: Capacity,
        launch: Launch,
        format: WeightFormat,
    ) -> Executor:
        return TorchExecutor(program, weights, capacity, launch, self.device, self.dtype)


Backend = KernelBackend | TorchBackend


def has_kernel(gpu: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(gpu) >= OLDEST


def choose_backend(device: DeviceLike) -> Backend:
    chosen = resolve_device(device)
    if chosen.type == "cuda":
        if has_kernel(chosen):
            return KernelBackend(Card(chosen))
        name = torch.cuda.get_device_name(chosen)
        logger.warning(
            "The kernel needs an NVIDIA GPU of 8.0 or later, not %s: using the PyTorch executor.",
            name,
        )
    elif device is None:
        logger.warning("No CUDA GPU was found: using the PyTorch executor on the CPU.")
    return TorchBackend(chosen)


def load(
    model: object,
    backend: Backend,
    max_context: int | None = None,
    kv_tokens: int | None = None,
    launch: Launch | None = None,
    weight_format: WeightFormat = "auto",
) -> tuple[Executor, Tokenizer | None]:
    one_of("weight_format", weight_format, get_args(WeightFormat))
    if not isinstance(launch, Launch | None):
        raise TypeError(f"launch must be a rooftop.Launch, not {launch!r:.40}")
    launch = launch or Launch()
    source = open_source(model)
    description = describe(source.config, source.generation_config)
    if weight_format != "auto" and weight_format != "packed":
        description = description.held_as(weight_format)
    capacity = choose_capacity(description, max_context, kv_tokens)
    backend.check(compile_program(description), capacity, launch, weight_format)
    tokenizer = load_tokenizer(source.folder)

    program, weights = bind(description, source.tensors())
    report_conversion(weights, backend.dtype)
    with torch.inference_mode():
        executor = backend.build(program, weights, capacity, launch, weight_format)
    if executor.device.type != "cpu":
        torch.accelerator.synchronize(executor.device)  # steps run on another stream
    return executor, tokenizer
