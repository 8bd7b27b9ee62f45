"""The PyTorch executor's attention, and the KV pool that it works on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..models import Attention, Model
from ..models.rope import Rope
from ..program import Phase
from ..scheduler.request import Request


@dataclass(frozen=True, eq=False)
class Run:
    """The consecutive rows that one request has in a step."""

    request: Request
    rows: slice
    start: int
    end: int
    cells: torch.Tensor  # where positions 0 to end - 1 are in the pool

    def sight(self, window: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The cells that some row sees and, if there are several rows, which each of them sees."""
        window = window or self.end
        first = max(0, self.start - window + 1)
        if self.end - self.start == 1:
            return self.cells[first:], None
        keys = torch.arange(first, self.end, device=self.cells.device)
        queries = keys[self.start - first :, None]
        return self.cells[first:], (keys <= queries) & (keys > queries - window)


def rms_norm(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()


class PagedAttention:
    def __init__(
        self, model: Model, context: int, cells: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        attentions = [layer.attention for layer in model.stack]
        ropes = {attention.rope for attention in attentions if attention.rope}
        self._epsilon = model.epsilon
        self._tables = {rope: rope.table(context).to(device) for rope in ropes}
        sizes = [cells * a.kv_elements() if a.borrows is None else 0 for a in attentions]
        self.cache = torch.empty(sum(sizes), dtype=dtype, device=device)
        pools = self.cache.split(sizes)
        self._pools = [
            pools[n if a.borrows is None else a.borrows].view(cells, 2 * a.kv_heads, a.head_size)
            for n, a in enumerate(attentions)
        ]

    def for_step(
        self, runs: list[Run]
    ) -> Callable[[torch.Tensor, Phase, torch.Tensor], torch.Tensor]:
        """Attention from a layer's projections and gains. Layers share their masks and angles."""
        fresh = torch.cat([run.cells[run.start :] for run in runs])
        sight_of = functools.cache(Run.sight)
        turns = {rope: _turn(table, runs) for rope, table in self._tables.items()}

        def attend(qkv: torch.Tensor, phase: Phase, gain: torch.Tensor) -> torch.Tensor:
            attention, pool = phase.attention, self._pools[phase.index]
            assert attention
            heads = self._prepare(qkv, attention, gain, turns)
            if attention.borrows is None:
                pool.index_copy_(0, fresh, heads[:, attention.heads :].to(pool.dtype))

            outputs = []
            for run in runs:
                cells, visible = sight_of(run, attention.window)
                queries = heads[None, run.rows, : attention.heads].transpose(1, 2)
                keys, values = pool.index_select(0, cells).float()[None].transpose(1, 2).chunk(2, 1)
                attended = functional.scaled_dot_product_attention(
                    queries, keys, values, visible, scale=attention.scale, enable_gqa=True
                )
                outputs.append(attended[0].transpose(0, 1).flatten(1))
            return torch.cat(outputs)

        return attend

    def _prepare(
        self,
        qkv: torch.Tensor,
        attention: Attention,
        gain: torch.Tensor,
        turns: dict[Rope, tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        """[rows, heads, head size], in place. A layer that borrows its KV has only queries."""
        heads = qkv.view(len(qkv), -1, attention.head_size)
        counts = [attention.heads] + [attention.kv_heads] * (attention.borrows is None)
        turned, values = heads[:, : sum(counts)], heads[:, sum(counts) :]
        if attention.norm:
            parts = list(turned.split(counts, 1))
            if attention.norm == "projection":
                parts = [part.flatten(1) for part in parts]
            for part, own in zip(parts, gain.split([p.shape[-1] for p in parts]), strict=True):
                part.copy_(rms_norm(part, self._epsilon) * own)
        if attention.value_norm:
            values.copy_(rms_norm(values, self._epsilon))
        if attention.clip:
            heads.clamp_(-attention.clip, attention.clip)
        if rope := attention.rope:
            x, (cos, sin) = turned[..., : rope.size], turns[rope]
            x.copy_(x * cos + x.roll(rope.size // 2, -1) * sin)
        return heads


def _turn(table: torch.Tensor, runs: list[Run]) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = torch.cat([table[run.start : run.end] for run in runs]).unbind(-1)
    return torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]
