"""The host's side of steps.cu."""

from collections.abc import Iterator

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, read_struct
from ...executor import PROMISED, Setup
from ...models import Model
from ...program import Program, Sample, Stage
from ..config import ROOT, Op, Shape, constants_of, shape_of, source
from ..sampler.adjust import table_bytes
from ..sampler.structs import CONSTANTS, DIGITS

THREADS = DIGITS
SHARED_BYTES = 4 * (2 * DIGITS + 2)
BLOCKS_A_MULTIPROCESSOR = 8
NARROWEST_SLICE = 2048  # of a row's logits, below which the atomics would outweigh the work

SOURCE = source("prefill/steps.cu")
PassPlan = read_struct(SOURCE.path, "PassPlan")
Paging = read_struct(ROOT / "prefill/tiles.cuh", "Paging")
Arguments = read_struct(SOURCE.path, "Arguments", Paging)


def paging_of(shape: Shape) -> Struct:
    return Paging(tokens=shape.page, group=shape.tokens_variant, groups=len(shape.variants))


def steps_source(vocabulary: int) -> Source:
    own = {"VOCABULARY": vocabulary, "PROMISED": PROMISED, "MOST_DRAFTS": 0}
    return SOURCE.where(**CONSTANTS, **constants_of(Op), **own)


def stages_of(setup: Setup, model: Model) -> Iterator[Stage]:
    """Yields the stages that a sequence needs. The kernels skip it in any other."""
    sampling = setup.sampling
    if is_adjusted := table_bytes(setup, model):
        yield Stage.ADJUST
    if sampling.temperature and sampling.top_k:
        yield Stage.TOP_K
    if sampling.temperature and sampling.top_p < 1:
        yield Stage.TOP_P
    if sampling.temperature or sampling.logprobs or is_adjusted:
        yield Stage.DRAW


class Steps:
    def __init__(
        self, program: Program, buffers: dict[str, Tensor], card: Card, blocks: int
    ) -> None:
        self._card, self._source = card, steps_source(program.model.vocabulary)
        self._phases = [phase for phase in program.phases if isinstance(phase, Sample)]
        self._slices = ceil_div(program.model.vocabulary, NARROWEST_SLICE)
        self._most_blocks = BLOCKS_A_MULTIPROCESSOR * blocks
        self._common = Arguments(paging=paging_of(shape_of(program)))
        self._common.point_to(buffers | {"logits": buffers["products"]})

    def begin(self, rows: int) -> Call:
        return self._call("begin_step", ceil_div(rows, THREADS), row_count=rows)

    def sample(self, rows: int, stages: frozenset[Stage]) -> Iterator[Call]:
        blocks = min(rows * self._slices, self._most_blocks)
        yield self._call("find_best", blocks)
        for phase in self._phases:
            if phase.stage in stages:
                yield self._call(
                    "sample_stage", blocks, stage=Op[phase.stage.name], round=phase.round
                )
        yield self._call("end_step", ceil_div(rows, THREADS))

    def _call(self, name: str, blocks: int, **given: int) -> Call:
        kernel = self._card.kernel(self._source, name)
        return Call(kernel, blocks, THREADS, self._common.bytes_with(**given), SHARED_BYTES)
