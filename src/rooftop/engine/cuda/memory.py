"""The memory that the kernels need besides the weights, and whether it all fits the card."""

import torch

from ...runtime.card import Card
from ...runtime.integers import ceil_div
from ..options import PREFILL_ROWS, ROWS, Launch
from ..program import Kind, Phase, Program
from ..scheduler.pages import Capacity
from ..scores import SCORED_ROWS
from . import sequences
from .config import MAX_EXPERTS, STRIP, WARPS, Heads, Shape, round_up, shape_of
from .weights import layout
from .weights.matrix import Format

LOADING_BYTES = 256 << 20
SCORING_BYTES = 8  # for a logit, with its ranking
MOST_TOKENS = 128  # in a tile of prefill's products


def stores_products(phase: Phase) -> bool:
    return phase.to_branch or phase.kind in (Kind.QKV, Kind.ROUTE, Kind.LAYER_PROJECT)


def gated_columns(phase: Phase) -> int:
    """That it writes for each row and expert."""
    parts = {Kind.GATE_UP: 2, Kind.LAYER_GATE: 1}.get(phase.kind)
    return layout.expert_rows(phase) // parts if parts else 0


def cache_bytes(shape: Shape, capacity: Capacity) -> list[int]:
    """Of each layer."""
    positions = capacity.pages(shape.page) * shape.page
    attentions = (layer.attention for layer in shape.model.stack)
    return [
        4 * positions * a.kv_heads * Heads.of(a).width * (a.borrows is None) for a in attentions
    ]


def step_bytes(program: Program, shape: Shape, context: int) -> dict[str, int]:
    """Of each scratch buffer of arguments.cuh, and of what its phases point to."""

    def gated(phase: Phase) -> int:
        if not phase.experts:
            return gated_columns(phase)
        active = min(phase.experts.count, ROWS * phase.experts.chosen)
        return active * round_up(gated_columns(phase), WARPS * STRIP)

    spans = ceil_div(context, WARPS * shape.page)
    per_row = {
        **_common_bytes(shape),
        "energy": 4 * shape.energy_width,
        "products": 4 * max(map(layout.expert_rows, filter(stores_products, program.phases))),
        "gated": 2 * max(map(gated, program.phases)),
        "span_parts": 4 * spans * max(h.queries * (h.width + 4) for h in shape.variants),
        "span_tickets": 4 * shape.model.heads,
        "logits": 4 * shape.model.vocabulary,
        "tallies": sequences.TALLY_BYTES,
    }
    return {name: ROWS * size for name, size in per_row.items()} | {"step": sequences.STEP_BYTES}


def pass_rows(capacity: Capacity) -> int:
    return min(PREFILL_ROWS, round_up(capacity.kv_tokens, MOST_TOKENS))


def grouped_rows(phase: Phase, rows: int) -> int:
    """Each expert's rows start at a multiple of 8, and a tile may read past the last of them."""
    if not (experts := phase.stacked):
        return rows
    return rows * experts.chosen + 8 * experts.count + MOST_TOKENS


def pass_bytes(program: Program, shape: Shape, rows: int) -> dict[str, int]:
    """Of each of prefill's buffers."""
    sparse = [phase for phase in program.phases if phase.experts and phase.kind is Kind.DOWN]
    products = (*filter(stores_products, program.phases), *sparse)
    queries = max(heads.queries * heads.width for heads in shape.variants)
    per_row = _common_bytes(shape) | {"scales": 4, "queries": 2 * queries}
    sizes = {name: rows * size for name, size in per_row.items()} | {
        "products": 4 * max(grouped_rows(p, rows) * layout.expert_rows(p) for p in products),
        "gated": 2 * max(grouped_rows(p, rows) * gated_columns(p) for p in program.phases),
    }
    if sparse:
        grouped = grouped_rows(sparse[0], rows)
        per_place = {"grouped": 2 * shape.hidden_width, "grouped_scales": 4}
        per_place |= {"choices": 8, "weights": 4, "groups": 12}
        sizes |= {name: grouped * size for name, size in per_place.items()}
        sizes |= {"counts": 4 * MAX_EXPERTS, "group_count": 4}
    return sizes


def zeroed(sizes: dict[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    """Because padding must be zero."""
    return {name: torch.zeros(n, dtype=torch.uint8, device=device) for name, n in sizes.items()}


def check_fit(
    program: Program, plain: Format, capacity: Capacity, launch: Launch, card: Card
) -> None:
    """Needs only the config, so that it can refuse before any weights are downloaded."""
    shape = shape_of(program)
    if (launch.blocks or 1) > card.multiprocessors:
        raise ValueError(
            f"blocks={launch.blocks} cannot be resident together: "
            f"{card.name} has {card.multiprocessors} multiprocessors"
        )
    weights, cache = layout.weight_bytes(program, plain), sum(cache_bytes(shape, capacity))
    scoring = SCORING_BYTES * SCORED_ROWS * program.model.vocabulary  # once loading is over
    scratch = max(LOADING_BYTES, scoring) + sum(
        step_bytes(program, shape, capacity.context).values()
    )
    scratch += sum(pass_bytes(program, shape, pass_rows(capacity)).values())
    if weights + cache + scratch > (free := card.free_bytes()):
        raise torch.OutOfMemoryError(
            f"the weights ({weights / 1e9:.1f} GB), kv_tokens={capacity.kv_tokens} "
            f"({cache / 1e9:.1f} GB) and scratch memory ({scratch / 1e9:.1f} GB) do not fit "
            f"the {free / 1e9:.1f} GB that are free on {card.name}"
        )


def _common_bytes(shape: Shape) -> dict[str, int]:
    """For a row. Each variant of attention has its own output, since their padding differs."""
    return {
        "residual": 4 * shape.hidden_width,
        "normed": 2 * shape.hidden_width,
        "own": 4 * shape.model.layers * shape.own_width,
        **{f"attended {n}": 2 * heads.attended_width for n, heads in enumerate(shape.variants)},
    }
