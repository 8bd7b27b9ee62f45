"""Attention Residuals in bfloat16, beside plain PyTorch. The roof is a copy from the same run."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from .. import probes
from ..attnres import attn_res, mix, plan
from ..runtime.card import shared_card
from ..runtime.compiler import cubin
from .cases import Case

GROUPS = ("attnres", "attnres-sweep")
TOKENS, HIDDEN, BLOCKS, EPS = 8192, 7168, 8, 1e-5
SWEEP = [(hidden, blocks) for hidden in (2048, 4096, 7168) for blocks in range(BLOCKS + 1)]
CALLS_IN_A_GRAPH = 50  # as in a model, where one launch does not bear the graph's own start
CHECKED_AT_ONCE = 512  # tokens, in float64


class Step(NamedTuple):
    """The tensors of `attn_res`."""

    prefix: Tensor
    delta: Tensor
    blocks: Tensor
    norm_weight: Tensor
    query: Tensor
    gain: Tensor


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    copy = probes.bandwidth("copy").value or math.nan
    if group == "attnres-sweep":
        _compile_sweep(device)
        for hidden, blocks in SWEEP:
            step = random_step(TOKENS, hidden, blocks, device)
            yield _forward(group, f"H = {hidden}, {blocks} blocks", step, copy, False)
        return
    for tokens, name in (TOKENS, "8192 tokens"), (64, "64, in a graph"), (1, "1, in a graph"):
        yield _forward(group, name, random_step(tokens, HIDDEN, BLOCKS, device), copy, baselines)
    step = random_step(TOKENS, HIDDEN, BLOCKS, device)
    yield _backward(group, "backward of mix", step, False, copy, baselines)
    yield _backward(group, "with the output norm", step, True, copy, baselines)


def random_step(tokens: int, hidden: int, blocks: int, device: torch.device | str) -> Step:
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    rows = normal(tokens, hidden), normal(tokens, hidden), normal(tokens, blocks, hidden)
    gains = 1 + 0.1 * normal(hidden), 1 + 0.1 * normal(hidden)
    return Step(*rows, gains[0], normal(hidden) / hidden**0.5, gains[1])


def plain_mix(stack: Tensor, query: Tensor, norm_weight: Tensor, gain: Tensor | None) -> Tensor:
    """The definition, in the dtype of its arguments."""
    shares = (rms_norm(stack, query.shape, norm_weight, EPS) @ query).softmax(0)
    mixed = (shares[..., None] * stack).sum(0)
    return mixed if gain is None else rms_norm(mixed, query.shape, gain, EPS)


def _stack(prefix: Tensor, blocks: Tensor) -> Tensor:
    return torch.cat([blocks.transpose(0, 1), prefix[None]])


def _forward(group: str, name: str, step: Step, copy: float, baselines: bool) -> Case:
    tokens, blocks, _ = step.blocks.shape
    out, their_prefix = torch.empty_like(step.prefix), step.prefix.clone()
    ours = partial(attn_res, *step, blocks, -1, EPS, EPS, out=out)

    def theirs() -> None:
        stack = _stack(their_prefix.add_(step.delta), step.blocks)
        plain_mix(stack, step.query, step.norm_weight, step.gain)

    measure = _time if tokens == TOKENS else _time_in_a_graph
    seconds, spread = measure(ours)
    check_forward(step, out)
    step.prefix.copy_(their_prefix)  # so many adds have left it large enough to hide the rest
    ours()
    check_forward(step, out)
    if not torch.equal(step.prefix, their_prefix + step.delta):
        raise RuntimeError("the timed attn_res is wrong: it did not add the delta")
    return Case(
        group=group,
        name=name,
        seconds=seconds,
        spread=spread,
        baselines={"PyTorch": measure(theirs)[0]} if baselines else {},
        # A few tokens stay in L2, so memory is not their roof.
        share_of_roof=(blocks + 4) * out.nbytes / copy / seconds if tokens == TOKENS else None,
    )


def _backward(
    group: str, name: str, step: Step, normed: bool, copy: float, baselines: bool
) -> Case:
    tensors = _stack(step.prefix, step.blocks), step.query, step.norm_weight, step.gain
    leaves = [x.detach().requires_grad_() for x in tensors[: 3 + normed]]
    gradients: list[Tensor] = []

    def time(forward: Callable[..., Tensor]) -> tuple[float, float]:
        out = forward(*leaves) if normed else forward(*leaves, None)

        def backward() -> None:
            gradients.clear()
            gradients.extend(torch.autograd.grad(out, leaves, step.delta, retain_graph=True))

        return _time(backward)

    seconds, spread = time(mix)
    check_backward(leaves, step.delta, gradients)
    return Case(
        group=group,
        name=name,
        seconds=seconds,
        spread=spread,
        baselines={"PyTorch": time(plain_mix)[0]} if baselines else {},
        share_of_roof=(2 * leaves[0].nbytes + step.delta.nbytes) / copy / seconds,
    )


def _time(work: Callable[[], object]) -> tuple[float, float]:
    timing = probes.time(work, samples=15)
    return timing.median, timing.spread


def _time_in_a_graph(work: Callable[[], object]) -> tuple[float, float]:
    timing = probes.time(lambda: [work() for _ in range(CALLS_IN_A_GRAPH)], graph=True, cold=False)
    return timing.median / CALLS_IN_A_GRAPH, timing.spread


def _compile_sweep(device: torch.device) -> None:
    """Side by side, into the disk cache."""
    dtype, architecture = torch.bfloat16, shared_card(device.index).architecture
    problems = (plan.Problem(hidden, blocks + 1, dtype, dtype, True) for hidden, blocks in SWEEP)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda problem: cubin(plan.forward(problem).source, architecture), problems))


def check_forward(step: Step, out: Tensor) -> None:
    """Against the prefix as the call left it."""
    weights = [x.double() for x in (step.query, step.norm_weight, step.gain)]
    parts = (x.split(CHECKED_AT_ONCE) for x in (step.prefix, step.blocks, out))
    for prefix, blocks, found in zip(*parts, strict=True):
        _check("attn_res", found, plain_mix(_stack(prefix, blocks).double(), *weights))


def check_backward(leaves: list[Tensor], d_out: Tensor, gradients: list[Tensor]) -> None:
    weights = [x.detach().double().requires_grad_() for x in leaves[1:]]
    query, norm_weight, gain = weights[0], weights[1], weights[2] if len(weights) > 2 else None
    for start in range(0, len(d_out), CHECKED_AT_ONCE):
        part = slice(start, start + CHECKED_AT_ONCE)
        stack = leaves[0][:, part].detach().double().requires_grad_()
        plain_mix(stack, query, norm_weight, gain).backward(d_out[part].double())
        _check("gradient of the sources", gradients[0][:, part], stack.grad)
    for found, weight in zip(gradients[1:], weights, strict=True):
        _check("gradient of a weight", found, weight.grad)


def _check(what: str, found: Tensor, exact: Tensor | None) -> None:
    """Every element, to one step of bfloat16 and a small floor."""
    assert exact is not None
    floor = 1e-4 * exact.square().mean(-1, keepdim=True).sqrt()
    if wrong := int((~((found - exact).abs() <= exact.abs() / 128 + floor)).sum()):
        raise RuntimeError(f"the timed {what} is wrong in {wrong} elements")
