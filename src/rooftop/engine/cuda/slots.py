"""What a sequence keeps on the card while it holds a slot. A run uploads only what has changed."""

import functools
import weakref
from collections.abc import Callable, Iterator
from collections.abc import Sequence as List
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from ...runtime.card import Card
from ...runtime.integers import ceil_div
from ...runtime.structs import address, read_struct
from ..executor import Progress, Setup, Work
from ..models import Model
from ..program import Stage
from ..reference.sampling import inverse_temperature, log_min_p
from .config import source
from .memory import Memory
from .prefill.steps import stages_of
from .sampler import adjust
from .sampler.masks import Masks
from .sampler.structs import LOGPROBS, Sequence

THREADS = 256
KEPT_LISTS = 64  # of end tokens, which most sequences share
SOURCE = source("pages.cu").where(THREADS=THREADS)
Arguments = read_struct(SOURCE.path, "Arguments")
CHANGE, RECORD = np.dtype(read_struct(SOURCE.path, "Change")), np.dtype(Sequence)

# For tests and benchmarks: it gives a sequence's drafts, by position and up to its last.
Script = Callable[[Setup], List[int]]


@dataclass
class Slot:
    setup: weakref.ref[Setup]  # whose logits must go when their caller drops them
    pages: List[list[int]]  # as they are on the card
    stages: frozenset[Stage]
    end_tokens: torch.Tensor
    script: torch.Tensor | None


class Slots:
    def __init__(
        self, model: Model, memory: Memory, masks: Masks, card: Card, script: Script | None
    ) -> None:
        self._script = script
        self._model, self._memory, self._masks, self._card = model, memory, masks, card
        self._kernel = card.kernel(SOURCE, "change_pages")
        self._changes = self._earlier_changes = np.empty(0, CHANGE)  # which the card may yet read
        self._slots: dict[int, Slot] = {}
        self._records = np.zeros(len(memory.page_tables), RECORD)
        self._listed = functools.lru_cache(KEPT_LISTS)(functools.partial(_upload, card.device))

    def open(self, work: list[Work]) -> Iterator[Progress]:
        """Gives the newcomers their slots, and fails any whose table finds no room."""
        for number in [number for number, slot in self._slots.items() if slot.setup() is None]:
            del self._slots[number]
            self._memory.adjustment_table(number, 0)
        for each in work:
            if (slot := self._slots.get(each.slot)) is None or slot.setup() is not each.setup:
                try:
                    self._slots[each.slot] = self._open(each)
                except torch.OutOfMemoryError as error:
                    yield Progress(each, each.position, error=error.with_traceback(None))

    def update_pages(self, work: list[Work]) -> None:
        """Queues the changes to the page tables of open slots, once for each run."""
        tables, places, pages = self._memory.page_tables, list[int](), list[int]()
        groups = tables.shape[2]
        for each in work:
            if (slot := self._slots[each.slot]).pages == each.pages:
                continue
            for group, (old, new) in enumerate(zip(slot.pages, each.pages, strict=True)):
                kept, origin = _common_length(old, new), self.table_start(each.slot) + group
                places += range(origin + kept * groups, origin + len(new) * groups, groups)
                pages += new[kept:]
            slot.pages = list(map(list, each.pages))
        if places:
            self._change_pages(places, pages)

    def copy_states(self, work: list[Work]) -> None:
        for states in (copy for each in work for copy in each.copies):
            for old, new in zip(*map(self._memory.kv.state, states), strict=True):
                self._card.copy(new.data_ptr(), old.data_ptr(), len(old))

    def records(self, work: list[Work]) -> npt.NDArray[np.void]:
        """Returns a `Sequence` for each, with those fields set that no run changes."""
        return self._records[[each.slot for each in work]]

    def stages(self, work: list[Work]) -> frozenset[Stage]:
        """Returns the stages of sampling that any of them needs."""
        return frozenset().union(*{self._slots[each.slot].stages for each in work})

    def table_start(self, slot: int) -> int:
        return slot * self._memory.page_tables.stride(0)

    def _change_pages(self, places: list[int], pages: list[int]) -> None:
        self._changes, self._earlier_changes = self._earlier_changes, self._changes
        if (count := len(places)) > len(self._changes):
            self._changes = self._card.host_memory(2 * count * CHANGE.itemsize).numpy().view(CHANGE)
        self._changes["place"][:count], self._changes["page"][:count] = places, pages
        tables, changes = self._memory.page_tables.data_ptr(), self._changes.ctypes.data
        arguments = Arguments(page_tables=tables, changes=changes, count=count)
        self._kernel.launch(ceil_div(count, THREADS), THREADS, arguments)

    def _open(self, work: Work) -> Slot:
        setup, sampling, tables = work.setup, work.setup.sampling, self._memory.page_tables
        table = self._memory.adjustment_table(work.slot, adjust.table_bytes(setup, self._model))
        if table is not None:
            adjust.fill_table(table, work.slot, setup, self._model, self._masks)
        ends = self._listed(setup.end_tokens)
        script = _upload_list(self._card.device, self._script(setup)) if self._script else None
        record = Sequence(
            script=address(script),
            seed=setup.seed,
            logits=address(setup.logits),
            pages=tables.data_ptr() + tables.itemsize * self.table_start(work.slot),
            adjustments=address(table),
            row=-1,
            state=setup.state,
            inverse_temperature=inverse_temperature(sampling),
            top_k=sampling.top_k if sampling.top_k < self._model.vocabulary else 0,
            top_p=sampling.top_p,
            log_min_p=log_min_p(sampling),
            end_tokens=ends.data_ptr(),
            end_token_count=len(ends),
            logprobs=LOGPROBS[sampling.logprobs_mode] if sampling.logprobs else 0,
        )
        self._records[work.slot] = np.frombuffer(bytes(record), RECORD)[0]
        stages = frozenset(stages_of(setup, self._model))
        return Slot(weakref.ref(setup), [[] for _ in work.pages], stages, ends, script)


def _upload(device: torch.device, tokens: frozenset[int]) -> torch.Tensor:
    return _upload_list(device, sorted(tokens))


def _upload_list(device: torch.device, tokens: List[int]) -> torch.Tensor:
    listed = torch.from_numpy(np.array(tokens, np.int32))
    return torch.empty(len(listed), dtype=torch.int32, device=device).copy_(listed, True)


def _common_length(old: list[int], new: list[int]) -> int:
    length = min(len(old), len(new))
    if old[:length] == new[:length]:
        return length
    return next(at for at in range(length) if old[at] != new[at])
