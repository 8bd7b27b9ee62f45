"""Prompts, a pass of many rows at a time.

A pass reads decoding's own matrices and repeats the order of its sums, so it gives the same bits.
Its scratch memory is that of one pass, however long the prompt.
"""

import numpy as np
import torch
from torch import Tensor

from ....runtime.card import Card
from ....runtime.integers import ceil_div
from ...options import ROWS
from ...program import Program
from ...scheduler.pages import Capacity
from .. import memory
from ..chunks import Chunk
from ..config import Shape
from ..weights.operands import Operands
from .attention import Attention
from .launches import Pass


class Prefill:
    def __init__(self, program: Program, shape: Shape, capacity: Capacity, card: Card) -> None:
        self._program, self._shape, self._card = program, shape, card
        self._attentions = [Attention(shape, n, card) for n in range(len(shape.variants))]
        rows = memory.pass_rows(capacity)
        self.buffers = memory.zeroed(memory.pass_bytes(program, shape, rows), card.device)
        self._residual = self.buffers["residual"].view(torch.float32).view(rows, -1)

        words = {"rows": 3 * rows}
        for number, attention in enumerate(self._attentions):
            words[f"tiles {number}"] = 4 * (
                rows * attention.heads.group // attention.queries + ROWS
            )
        words["page_tables"] = ROWS * ceil_div(capacity.context, shape.page)
        self._staged = card.host_memory(4 * sum(words.values())).view(torch.int32)
        self._uploaded = torch.zeros_like(self._staged, device=card.device)
        self._lists = [part.numpy() for part in self._staged.split([*words.values()])]
        self.buffers |= zip(words, self._uploaded.split([*words.values()]), strict=True)

    def bind(self, operands: list[Operands], caches: list[Tensor], blocks: int) -> None:
        """To be called again whenever a matrix has moved."""
        own = self.buffers, self._attentions, self._card
        self._pass = Pass(self._program, self._shape, operands, caches, *own, blocks)

    def run(self, chunks: list[Chunk]) -> None:
        """Queues a pass. The one before must have ended."""
        self._upload(chunks)
        self._pass.run(sum(chunk.end - chunk.start for chunk in chunks))
        for chunk in chunks:
            self._read_out(chunk)

    def last_residual(self, chunk: Chunk) -> Tensor:
        return self._residual[chunk.row + chunk.end - chunk.start - 1]

    def _upload(self, chunks: list[Chunk]) -> None:
        (rows, *tiles, tables), page, starts = self._lists, self._shape.page, [0]
        for request, start, end, row in chunks:
            starts.append(starts[-1] + ceil_div(end, page))
            table = tables[starts[-2] : starts[-1]]
            table[:] = request.pages[: len(table)]
            own, positions = rows.reshape(-1, 3)[row : row + end - start], np.arange(start, end)
            own[:, 0], own[:, 1] = request.tokens[start:end], positions
            own[:, 2] = table[positions // page]
        for attention, words in zip(self._attentions, tiles, strict=True):
            listed = attention.tiles(chunks, starts)
            words.reshape(-1, 4)[: len(listed)], attention.tile_count = listed, len(listed)
        size = len(self._staged) - len(tables) + starts[-1]
        self._uploaded[:size].copy_(self._staged[:size], non_blocking=True)

    def _read_out(self, chunk: Chunk) -> None:
        request, start, end, row = chunk
        if request.logits is not None:
            self._pass.write_logits(self._residual[row], request.logits[start:end])
        if request.scores is not None:
            for positions in request.scores.wanted(start, end):
                logits = self._residual.new_empty(len(positions), self._shape.model.vocabulary)
                self._pass.write_logits(self._residual[row + positions.start - start], logits)
                request.scores.take(logits, *self._pass.sum_softmax(logits).unbind(1))
                del logits  # before the next are made
