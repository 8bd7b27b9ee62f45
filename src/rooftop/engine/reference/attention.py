"""The PyTorch executor's attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..capacity import Room
from ..executor import Work
from ..kv import KvMemory
from ..models import Attention
from ..models.rope import Rope
from ..program import Attend, Program


@dataclass(frozen=True, eq=False)
class Run:
    """A sequence has these consecutive rows of a step."""

    work: Work
    rows: slice
    cells: list[torch.Tensor]  # for each cache group, where the positions so far are in its pool

    def sight(self, group: int, window: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the cells that some row sees and, if there are several, which each row sees."""
        start, end, cells = self.work.position, self.work.end, self.cells[group]
        window = window or end
        first = max(0, start - window + 1)
        if end - start == 1:
            return cells[first:], None
        keys = torch.arange(first, end, device=cells.device)
        queries = keys[start - first :, None]
        return cells[first:], (keys <= queries) & (keys > queries - window)


def rms_norm(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()


class PagedAttention:
    def __init__(self, program: Program, kv: KvMemory, room: Room, dtype: torch.dtype) -> None:
        self._mixers = program.model.attentions
        self._epsilon, self._kv, self._dtype = program.model.epsilon, kv, dtype
        self._groups = {n: program.group_of(mixer) for n, mixer in self._mixers.items()}
        self.room = Room(0, ())
        self.resize(room)

    def resize(self, room: Room) -> None:
        moves, self.room = room.context != self.room.context, room
        if moves:
            ropes = {mixer.rope for mixer in self._mixers.values() if mixer.rope}
            self._tables = {rope: rope.table(room.context).to(self._kv.device) for rope in ropes}
        self._kv.resize(room)

    def release(self) -> None:
        self.room, self._tables = Room(0, ()), {}
        self._kv.layers.clear()

    def for_step(
        self, runs: list[Run]
    ) -> Callable[[torch.Tensor, Attend, torch.Tensor], torch.Tensor]:
        """Returns attention as a function of a layer's projections, and its gains or sinks.

        The layers share their masks and angles.
        """
        fresh = [
            torch.cat([run.cells[group][run.work.position :] for run in runs])
            for group in range(len(runs[0].cells))
        ]
        sight_of = functools.cache(Run.sight)
        turns = {rope: _turn(table, runs) for rope, table in self._tables.items()}

        def attend(qkv: torch.Tensor, phase: Attend, gain: torch.Tensor) -> torch.Tensor:
            assert phase.layer is not None
            mixer, group = phase.mixer, self._groups[phase.layer]
            pool = self._kv.of(phase.layer).view(self._dtype)
            pool = pool.view(-1, 2 * mixer.kv_heads, mixer.head_size)
            qkv, gates = _without_gates(qkv, mixer) if mixer.is_gated else (qkv, None)
            heads = self._prepare(qkv, mixer, gain, turns)
            if mixer.borrows is None:
                pool.index_copy_(0, fresh[group], heads[:, mixer.heads :].to(pool.dtype))

            outputs = []
            for run in runs:
                cells, visible = sight_of(run, group, mixer.window)
                queries, entries = heads[run.rows, : mixer.heads], pool.index_select(0, cells)
                sinks = gain if mixer.has_sinks else None
                outputs.append(_attend(queries, entries.float(), visible, mixer.scale, sinks))
            return torch.cat(outputs) if gates is None else torch.cat(outputs) * gates.sigmoid()

        return attend

    def _prepare(
        self,
        qkv: torch.Tensor,
        attention: Attention,
        gain: torch.Tensor,
        turns: dict[Rope, tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        """Norms and turns the heads in place. A layer that borrows its KV has only queries."""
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


def _without_gates(qkv: torch.Tensor, mixer: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    end = 2 * mixer.heads * mixer.head_size
    queries, gates = qkv[:, :end].unflatten(1, (mixer.heads, 2, -1)).unbind(2)
    return torch.cat([queries.flatten(1), qkv[:, end:]], 1), gates.flatten(1)


def _attend(
    queries: torch.Tensor,
    entries: torch.Tensor,
    visible: torch.Tensor | None,
    scale: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """A NaN would pass through a mask, so it is set aside and given to the rows that see it."""
    if visible is not None:
        is_nan = ~entries.sum((1, 2)).isfinite()
        entries = entries.masked_fill(is_nan[:, None, None], 0)
    mask = visible
    if sinks is not None:  # one more position, whose key and value are zero
        entries = functional.pad(entries, (0, 0, 0, 0, 0, 1))
        mask = entries.new_zeros(len(sinks), len(queries), len(entries))
        mask[:, :, -1] = sinks[:, None]
        if visible is not None:
            mask[:, :, :-1].masked_fill_(~visible, -torch.inf)
    keys, values = entries[None].transpose(1, 2).chunk(2, 1)
    attended = functional.scaled_dot_product_attention(
        queries[None].transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    rows = attended[0].transpose(0, 1).flatten(1)
    if visible is None:
        return rows
    return rows.masked_fill((visible & is_nan).any(1, keepdim=True), torch.nan)


def _turn(table: torch.Tensor, runs: list[Run]) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = torch.cat([table[run.work.position : run.work.end] for run in runs]).unbind(-1)
    return torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]
