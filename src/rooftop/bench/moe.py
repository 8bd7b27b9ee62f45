"""The mixture-of-experts layer and its parts in bfloat16, beside stock PyTorch on the same data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import probes
from ..moe import experts, native, steps
from ..moe.routing import Routing
from .cases import Case


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int


class Layer(NamedTuple):
    """The arguments of `experts`."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor


SHAPES = {
    "moe-OLMoE": Shape(16384, 2048, 1024, 64, 8),
    "moe-Qwen3-30B-A3B": Shape(16384, 2048, 768, 128, 8),
    "moe-Mixtral": Shape(8192, 4096, 14336, 8, 2),
}
GROUPS = (*SHAPES, "moe-routing", "moe-few-tokens")
FEW_TOKENS = (1, 2, 4, 8, 16, 32, 64)
# For the worst row. Two bfloat16 runs differ by about 1%; unrelated rows by 140%.
TOLERANCE = 0.05

Work = Callable[[], Sequence[Tensor]]


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    if group == "moe-routing":
        contests = _routing(device)
    elif group == "moe-few-tokens":
        contests = _few_tokens(device)
    else:
        contests = _layer_and_products(SHAPES[group], device)
    with torch.random.fork_rng([device]):
        torch.manual_seed(0)
        for contest in contests:
            yield _measure(group, contest, baselines)


class Contest(NamedTuple):
    """Two ways to the same tensors, and the options for timing them."""

    name: str
    ours: Work
    baseline: str
    theirs: Work
    options: dict[str, Any]
    saved_bytes: dict[str, int] | None = None


def _measure(group: str, contest: Contest, baselines: bool) -> Case:
    check(contest.name, contest.ours(), contest.theirs())
    works = [contest.ours, contest.theirs] if baselines else [contest.ours]
    ours, *others = probes.time(works, **contest.options)
    return Case(
        group=group,
        name=contest.name,
        seconds=ours.median,
        spread=ours.spread,
        baselines={contest.baseline: others[0].median} if others else {},
        share_of_roof=ours.share_of_roof,
        saved_bytes=contest.saved_bytes or {},
    )


@torch.no_grad()
def check(name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """Integers agree exactly, and floats row by row, so that a few wrong rows cannot hide."""
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a.is_floating_point():
            errors, sizes = (t.norm(dim=-1, dtype=torch.float32) for t in (a - b, b))
            agrees = bool((errors <= TOLERANCE * sizes.clamp(min=sizes.mean())).all())
        else:
            agrees = torch.equal(a.long(), b.long())
        if not agrees:
            raise RuntimeError(f"{name}: result {number} differs from PyTorch's")


def random_layer(shape: Shape, device: torch.device) -> Layer:
    tokens, hidden, width, count, top_k = shape
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(tokens, count, device=device).topk(top_k)
    gate_up, down = normal(count, 2 * width, hidden), normal(count, hidden, width)
    return Layer(
        normal(tokens, hidden), gate_up.mul_(0.02), down.mul_(0.02), ids, weights.bfloat16()
    )


def torch_layer(layer: Layer, ids: Tensor, ends: Tensor) -> Tensor:
    """It is spared the counting: `ids` are flat and int32, and `ends` their running totals."""
    (tokens, hidden), top_k = layer.x.shape, layer.ids.shape[1]
    order = ids.argsort(stable=True)
    gate, up = torch._grouped_mm(layer.x[order // top_k], layer.gate_up.mT, offs=ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, layer.down.mT, offs=ends)
    rows = rows * layer.weights.view(-1)[order, None]
    return torch.empty_like(rows).index_copy(0, order, rows).view(tokens, top_k, hidden).sum(1)


def _both_layers(layer: Layer) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    ids = layer.ids.flatten().int()
    ends = ids.bincount(minlength=len(layer.down)).cumsum(0).int()
    return partial(experts, *layer), partial(torch_layer, layer, ids, ends)


def saved_bytes(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> int:
    """What a forward keeps for its backward, beyond its inputs."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(size for address, size in storages.items() if address not in given)


def _forward(layer: Callable[[], Tensor]) -> Work:
    return torch.no_grad()(lambda: [layer()])


def _layer_and_products(shape: Shape, device: torch.device) -> Iterator[Contest]:
    layer = random_layer(shape, device)
    leaves = [tensor.requires_grad_() for tensor in layer if tensor.is_floating_point()]
    dy = torch.randn_like(layer.x)
    ours, theirs = _both_layers(layer)

    def step(forward: Callable[[], Tensor]) -> Work:
        return lambda: torch.autograd.grad(forward(), leaves, dy)

    flops = 6 * layer.ids.numel() * shape.hidden * shape.width
    yield Contest("forward", _forward(ours), "torch layer", _forward(theirs), {"flops": flops})
    saved = {"ours": saved_bytes(ours, layer), "torch layer": saved_bytes(theirs, layer)}
    options = {"flops": 3 * flops}
    yield Contest("with backward", step(ours), "torch layer", step(theirs), options, saved)

    # Under Zipf's law the first expert has as many times the last's rows as there are experts.
    zipf = 1 / torch.arange(1, shape.experts + 1, device=device)
    skewed = zipf.multinomial(layer.ids.numel(), replacement=True)
    for name, ids in (("even", layer.ids.flatten()), ("skewed", skewed)):
        yield from _products(name, layer.gate_up.detach(), ids.bincount(minlength=shape.experts))


def _products(routing: str, weight: Tensor, sizes: Tensor) -> Iterator[Contest]:
    """The first projection and its two gradients, which are the three modes of `gmm`."""
    rows, (_, columns, hidden), ends = int(sizes.sum()), weight.shape, sizes.cumsum(0).int()
    x, dy = (weight.new_empty(rows, width).normal_() for width in (hidden, columns))
    options = {"flops": 2 * rows * columns * hidden}

    def contest(mode: str, a: Tensor, b: Tensor, like: Tensor) -> Contest:
        c, trans_a, trans_b = torch.empty_like(like), mode == "trans_a", mode == "trans_b"

        def ours() -> list[Tensor]:
            native.gmm(a, b, c, sizes, trans_a, trans_b)
            return [c]

        def theirs() -> list[Tensor]:
            return [torch._grouped_mm(a.T if trans_a else a, b.mT if trans_b else b, offs=ends)]

        return Contest(f"gmm {mode}, {routing}", ours, "grouped_mm", theirs, options)

    yield contest("trans_b", x, weight, dy)
    yield contest("plain", dy, weight, x)
    yield contest("trans_a", dy, x, weight)


def _routing(device: torch.device) -> Iterator[Contest]:
    def ours(ids: Tensor, count: int) -> list[Tensor]:
        routing = Routing(*steps.route(ids, count))
        return [routing.order, routing.counts, routing.offsets[1:]]

    def theirs(ids: Tensor, count: int) -> list[Tensor]:
        counts = ids.histc(count, 0, count - 1)
        return [ids.view(-1).sort(stable=True).indices, counts, counts.cumsum(0)]

    for count in (64, 128):
        ids = torch.rand(16384, count, device=device).topk(8).indices.int()
        options = {"graph": True, "cold": False}  # the router has just written the ids
        name = f"{ids.numel()} ids, {count} experts"
        yield Contest(
            name, partial(ours, ids, count), "torch", partial(theirs, ids, count), options
        )


def _few_tokens(device: torch.device) -> Iterator[Contest]:
    """The roof is the time to read the weights of the experts that are chosen."""
    x, gate_up, down, ids, weights = random_layer(SHAPES["moe-OLMoE"], device)
    for tokens in FEW_TOKENS:
        ours, theirs = _both_layers(
            Layer(x[:tokens], gate_up, down, ids[:tokens], weights[:tokens])
        )
        size = len(ids[:tokens].unique()) * (gate_up[0].nbytes + down[0].nbytes)
        options = {"graph": True, "bytes": size}
        yield Contest(f"T = {tokens}", _forward(ours), "torch layer", _forward(theirs), options)
