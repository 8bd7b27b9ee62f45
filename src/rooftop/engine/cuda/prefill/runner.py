"""Passes: steps of many rows, which may be prompts' tokens and decoding rows together.

A pass reads the persistent kernel's matrices and repeats the order of its sums, so it gives the
same bits. Its rows are rounded up to one of a few sizes, and each size is a CUDA graph.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ....runtime.card import Card
from ....runtime.integers import ceil_div
from ...capacity import Capacity
from ...executor import Progress, Sampled, Work
from ...program import Program, Stage
from ...reference.sampling import process_for_scoring, score
from ..config import round_up, shape_of
from ..mailbox import Mailbox
from ..memory import Memory, body_rows, logit_rows, pass_rows
from ..staging import Staging
from .attention import Decoders, PassRow, QueryTile, TilePlan
from .launches import Launches, Size
from .recurrence import Chunk
from .steps import PassPlan

KEPT_GRAPHS = 128
SPARE_TILES = 16  # for the prompts that end inside a tile


def _listed_chunks(count: int) -> int:
    """Rounds up to a power of four, so that few graphs serve all."""
    return count and 4 ** ceil_div((count - 1).bit_length(), 2)


class Passes:
    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        memory: Memory,
        mailbox: Mailbox,
        card: Card,
        blocks: int,
    ) -> None:
        shape, rows = shape_of(program), pass_rows(capacity)
        self._model, self._shape, self._card = program.model, shape, card
        self._plans = [TilePlan(shape, variant, card) for variant in range(len(shape.variants))]
        lists: dict[str, tuple[Any, int]] = {"plan": (PassPlan, 1)}
        lists["slot_numbers"] = ctypes.c_int32, capacity.sequences
        for variant, plan in enumerate(self._plans):
            most = plan.whole_tiles(rows) + capacity.sequences + SPARE_TILES
            lists[f"tiles {variant}"] = QueryTile, most
        lists["chunks"] = Chunk, _listed_chunks(capacity.sequences) * bool(program.model.recurrence)
        lists["rows"] = PassRow, rows
        sizes = [round_up(ctypes.sizeof(kind) * count, 16) for kind, count in lists.values()]
        staging = self._staging = Staging(card, sum(sizes))
        self._plan, self._slot_numbers, *self._tiles, self._chunks, self._rows = (
            np.frombuffer(part.numpy(), np.dtype(kind), count)
            for part, (kind, count) in zip(staging.host.split(sizes), lists.values(), strict=True)
        )
        self._first_row = sum(sizes[:-1])
        uploaded = dict(zip(lists, staging.device.split(sizes), strict=True))
        buffers = memory.pass_buffers | memory.paged_buffers | mailbox.buffers | uploaded
        self._residual = buffers["residual"].view(torch.float32).view(rows, -1)
        launches = self._launches = Launches(program, memory, buffers, card, blocks)
        kept = functools.lru_cache(KEPT_GRAPHS)
        self._body = kept(lambda size: card.graph(launches.body(size)))
        self._head = kept(lambda rows, stages: card.graph(launches.head(rows, stages)))
        self._context = kept(lambda rows: card.graph(launches.context(rows)))

    def prepare(self, sequences: range) -> None:
        """Builds the graphs that decode so many sequences, which takes longer than a small pass."""
        for rows in {body_rows(count) for count in sequences}:
            for decoders in Decoders.SHORT, Decoders.LONG:
                self._body(Size(rows, decoders, (0,) * len(self._plans)))

    def start(
        self, work: list[Work], pages: npt.NDArray[np.uintp], stages: frozenset[Stage]
    ) -> Iterator[Progress]:
        """Queues a run's first pass, and yields its scores. Single tokens must come first."""
        self._sequences, self._stages = len(work), stages
        self._longest = max(each.end for each in work)  # after the latest pass, at most
        self._body(size := self._upload(work, pages)).launch()
        row = 0
        for each in work:
            if each.setup.logits is not None:
                self._write_logits(row, each.setup.logits[each.position : each.end])
            if each.scored:
                yield Progress(each, each.scored.stop, scores=self._scores(each, row))
            row += len(each.tokens)
        if any(each.samples for each in work):
            self._head(logit_rows(len(work)), stages).launch()
        if self._model.learned:
            self._context(size.rows).launch()

    def repeat(self) -> None:
        """Queues a pass in which each sequence of the one before takes its next token."""
        self._longest += 1
        size = Size(body_rows(self._sequences), self._decoders, (0,) * len(self._plans))
        self._body(size).launch()
        self._head(logit_rows(self._sequences), self._stages).launch()
        if self._model.learned:
            self._context(size.rows).launch()

    @property
    def _decoders(self) -> Decoders:
        return Decoders.LONG if self._shape.spans(self._longest) > 1 else Decoders.SHORT

    def _upload(self, work: list[Work], pages: npt.NDArray[np.uintp]) -> Size:
        row = decoders = sum(len(each.tokens) == 1 for each in work)
        chunks = []
        for each, table in zip(work[decoders:], pages[decoders:], strict=True):
            own = self._rows[row : row + len(each.tokens)]
            own["pages"], own["token"] = table, each.tokens
            own["position"] = np.arange(each.position, each.end)
            chunks.append((each.position, each.end, row))
            row += len(each.tokens)
        self._plan["decoders"], self._plan["sequences"] = decoders, len(work)
        self._plan["first_unused_row"] = row
        self._slot_numbers[: len(work)] = [each.slot for each in work]
        counts = []
        for plan, tiles in zip(self._plans, self._tiles, strict=True):
            listed = plan.tiles(chunks)
            whole = plan.whole_tiles(body_rows(row))
            count = whole + round_up(max(1, len(listed) - whole), SPARE_TILES) if listed else 0
            tiles[:count] = listed + [(0, 0, 0)] * (count - len(listed))
            counts.append(count)
        recurrent = self._list_chunks(work[decoders:], decoders) if self._model.recurrence else 0
        self._staging.upload(self._first_row + row * self._rows.itemsize)
        kind = self._decoders if decoders else Decoders.NONE
        return Size(body_rows(row), kind, tuple(counts), recurrent)

    def _list_chunks(self, prompts: list[Work], row: int) -> int:
        listed = self._chunks[: _listed_chunks(len(prompts))]
        listed["count"] = 0
        for number, each in enumerate(prompts):
            at, snapshot = each.snapshot or (each.position, 0)
            chunk = row, len(each.tokens), each.position, each.setup.state
            listed[number], row = (*chunk, snapshot, at - each.position), row + len(each.tokens)
        return len(listed)

    def _write_logits(self, row: int, logits: torch.Tensor) -> None:
        for call in self._launches.logits(self._residual[row], logits):
            call.launch()

    def _scores(self, work: Work, row: int) -> list[Sampled]:
        scores, setup = [], work.setup
        for positions in work.scored_pieces():
            logits = self._residual.new_empty(len(positions), self._model.vocabulary)
            softmax = logits.new_empty(len(positions), 2)
            self._write_logits(row + positions.start - work.position, logits)
            scale = process_for_scoring(logits, setup, self._model.suppressed_tokens)
            self._launches.softmax(logits, softmax, scale).launch()
            tokens = setup.prompt[positions.start + 1 : positions.stop + 1]
            top, log_mass = softmax.unbind(1)
            scores += score(logits, top, log_mass, scale, tokens, setup.sampling.top_logprobs)
            del logits  # before the next are made
        return scores
