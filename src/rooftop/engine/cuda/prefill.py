"""Prompts, a pass of many rows at a time: the program's phases as separate launches.

A pass reads decoding's own matrices and repeats the order of its sums, so it gives the same bits.
Its scratch memory is that of one pass, however long the prompt.
"""

import ctypes
import itertools
from ctypes import c_float, c_int, c_void_p
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...runtime.card import Card
from ...runtime.compiler import Source
from ..options import PREFILL_ROWS, ROWS
from ..pages import Capacity
from ..program import Kind, Program
from . import gemm
from .chunks import Chunk
from .matrix import Format, MatrixArgument, layout_constants
from .operands import Operands
from .shape import Shape, round_up, shape_of
from .structures import address, fields

QUERIES = 128  # of a block of attention
ROW_THREADS = 256
ROUTES = {  # a product's input and output
    Kind.QKV: ("normed", "qkv"),
    Kind.ATTENTION_OUT: ("attended", "residual"),
    Kind.GATE_UP: ("normed", "gated"),
    Kind.DOWN: ("gated", "residual"),
}


class Arguments(ctypes.Structure):
    _fields_ = (
        ("table", MatrixArgument),
        *fields(c_void_p, "rows tiles page_tables rotary gain residual normed scale qkv queries"),
        *fields(c_void_p, "cache attended logits softmax"),
        *fields(c_float, "epsilon score_scale"),
        *fields(c_int, "row_count capacity"),
    )


def pass_rows(capacity: Capacity) -> int:
    return min(PREFILL_ROWS, round_up(capacity.kv_tokens, 128))


def row_bytes(shape: Shape) -> dict[str, int]:
    return {
        "residual": 4 * shape.hidden_width,
        "normed": 2 * shape.hidden_width,
        "scale": 4,
        "qkv": 4 * shape.qkv_width,
        "queries": 2 * shape.kv_heads * shape.group * shape.head_width,
        "attended": 2 * shape.attended_width,
        "gated": 2 * shape.gated_width,
    }


def attention_bytes(shape: Shape) -> int:
    return 6 * shape.page_bytes + QUERIES * shape.head_width * 4 + 128


def prefill_source(shape: Shape, format: Format) -> Source:
    return Source(Path(__file__).with_name("prefill.cu")).where(
        **shape.constants(),
        **layout_constants(format),
        QUERIES=QUERIES,
        ROW_THREADS=ROW_THREADS,
        ATTENTION_BYTES=attention_bytes(shape),
    )


class Prefill:
    def __init__(
        self, program: Program, format: Format, capacity: Capacity, rotary: Tensor, card: Card
    ) -> None:
        shape = self._shape = shape_of(program.model)
        self._program, self._card, self._rows = program, card, pass_rows(capacity)
        source = prefill_source(shape, format)
        self._normalise, self._place_heads, self._attend, self._sum_softmax = (
            card.kernel(source, name)
            for name in ("normalise", "place_heads", "attend", "sum_softmax")
        )
        # Zeroed, because the padding must be.
        self.buffers = {
            name: torch.zeros(self._rows * size, dtype=torch.uint8, device=card.device)
            for name, size in row_bytes(shape).items()
        }
        self._residual = self.buffers["residual"].view(torch.float32).view(self._rows, -1)
        tiles = self._rows * shape.group // QUERIES + ROWS
        sizes = 3 * self._rows, 4 * tiles, ROWS * -(-capacity.context // shape.page)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._staged = card.host_memory(4 * sum(sizes)).view(torch.int32)
        self._uploaded = torch.zeros_like(self._staged, device=card.device)
        self._common = Arguments(
            rotary=rotary.data_ptr(),
            epsilon=program.model.epsilon,
            score_scale=shape.score_scale,
            capacity=self._rows,
            **{name: buffer.data_ptr() for name, buffer in self.buffers.items() if name != "gated"},
        )
        for name, start in zip(("rows", "tiles", "page_tables"), self._starts, strict=False):
            setattr(self._common, name, self._uploaded[start:].data_ptr())

    def bind(self, operands: list[Operands], cache: Tensor, blocks: int) -> None:
        """Encodes each phase's arguments. To be called again whenever a matrix has moved."""
        self._blocks = blocks
        self._gemm = gemm.Gemm(self._card, {o.matrix.format for o in operands if o.matrix})
        self._layers: list[tuple[Kind, Arguments | None, gemm.Arguments | None]] = []
        for phase, own, before in zip(
            self._program.phases[1:], operands[1:], operands, strict=False
        ):
            kind, small = phase.kind, Arguments.from_buffer_copy(self._common)
            if kind is Kind.ATTENTION:
                small.gain, small.cache = address(own.gain), cache[phase.index].data_ptr()
                self._layers.append((kind, small, None))
            elif own.matrix is not None and kind is not Kind.EMBED:
                small.gain = address(before.gain)
                if before.matrix is not None and not self._layers:
                    small.table = before.matrix.argument()
                source, target = ROUTES.get(kind, ("normed", "qkv"))
                product = gemm.Arguments(
                    matrix=own.matrix.argument(),
                    input=self.buffers[source].data_ptr(),
                    output=self.buffers[target].data_ptr(),
                    scale=self.buffers["scale"].data_ptr(),
                    bias=address(own.bias),
                    kind=kind,
                    capacity=self._rows,
                    width=self._shape.qkv_width if kind is Kind.QKV else self._shape.hidden_width,
                )
                if kind is Kind.HEAD:
                    self._head = small, product
                else:
                    self._layers.append((kind, small if phase.norms else None, product))

    def run(self, chunks: list[Chunk]) -> None:
        """Queues a pass. The one before must have ended."""
        shape, rows = self._shape, sum(chunk.end - chunk.start for chunk in chunks)
        tiles = self._upload(chunks)
        head_blocks = -(-rows * (shape.qkv_width // shape.head_width) // (ROW_THREADS // 32))
        energy_bytes, page_bytes = 4 * shape.energy_width, attention_bytes(shape)
        for kind, small, product in self._layers:
            if small is not None and kind is Kind.ATTENTION:
                small.row_count = rows
                self._place_heads.launch(head_blocks, ROW_THREADS, small)
                self._attend.launch(tiles * shape.kv_heads, 2 * QUERIES, small, shared=page_bytes)
            elif small is not None:
                self._normalise.launch(rows, ROW_THREADS, small, shared=energy_bytes)
            if product is not None:
                self._gemm.launch(product, rows, self._blocks)
        for chunk in chunks:
            self._read_out(chunk)

    def last_residual(self, chunk: Chunk) -> Tensor:
        return self._residual[chunk.row + chunk.end - chunk.start - 1]

    def _upload(self, chunks: list[Chunk]) -> int:
        """The pass's rows, query tiles and page tables. Returns the number of tiles."""
        page, group, words = self._shape.page, self._shape.group, self._staged.numpy()
        rows, tiles, tables = np.split(words, self._starts[1:-1])
        listed, used = [], 0
        for request, start, end, row in chunks:
            table = tables[used : used + -(-end // page)]
            table[:] = request.pages[: len(table)]
            own, positions = rows.reshape(-1, 3)[row : row + end - start], np.arange(start, end)
            own[:, 0], own[:, 1] = request.tokens[start:end], positions
            own[:, 2] = table[positions // page]
            for first in range(start * group, end * group, QUERIES):
                listed.append((first, min(first + QUERIES, end * group), row - start, used))
            used += len(table)
        tiles.reshape(-1, 4)[: len(listed)] = sorted(listed, reverse=True)  # the longest first
        size = self._starts[2] + used
        self._uploaded[:size].copy_(self._staged[:size], non_blocking=True)
        return len(listed)

    def _read_out(self, chunk: Chunk) -> None:
        request, start, end, row = chunk
        if request.logits is not None:
            self._write_logits(row, request.logits[start:end])
        if request.scores is not None:
            for positions in request.scores.wanted(start, end):
                logits = self._residual.new_empty(len(positions), self._shape.vocabulary)
                softmax = self._residual.new_empty(len(positions), 2)
                self._write_logits(row + positions.start - start, logits)
                arguments = Arguments(logits=logits.data_ptr(), softmax=softmax.data_ptr())
                self._sum_softmax.launch(len(logits), ROW_THREADS, arguments, shared=512)
                request.scores.take(logits, *softmax.unbind(1))
                del logits  # before the next are made

    def _write_logits(self, row: int, logits: Tensor) -> None:
        norm, product = self._head
        norm.residual = self._residual[row].data_ptr()
        self._normalise.launch(len(logits), ROW_THREADS, norm, shared=4 * self._shape.energy_width)
        product.output, product.width = logits.data_ptr(), self._shape.vocabulary
        self._gemm.launch(product, len(logits), self._blocks)
