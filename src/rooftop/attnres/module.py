"""Attention Residuals for a whole model: the parameters, and which block each call reads."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..runtime.checks import integer
from . import autocast
from .arguments import check_eps, check_index, check_is_tensor, check_leader
from .functions import attn_res, mix
from .plan import MOST_BLOCKS, MOST_HIDDEN

State = tuple[Tensor, ...]  # the finished blocks, and then the prefix


class AttnRes(nn.Module):
    """Stands in for the residual stream of `num_layers` layers, of two sublayers each.

        stream = residuals(embeddings)
        for sublayer in sublayers:
            stream.add(sublayer(stream.read()))
        hidden = stream.read()

    Checkpointing, FSDP2 and pipelines need the stateless form, in which the caller holds the state:

        state = (embeddings,)
        for i, sublayer in enumerate(sublayers):
            state = residuals.add(state, i, sublayer(residuals(state, i)))
        hidden = residuals(state, len(sublayers))

    `block_size` counts layers. Read number i uses `queries[i]` and `norm_weights[i]`. A pipeline
    stage names its own `reads`, and has parameters for those alone.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int,
        block_size: int,
        eps: float = 1e-5,
        *,
        reads: range | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1, MOST_HIDDEN)
        self.num_layers = integer("num_layers", num_layers, 1)
        self.block_size = integer("block_size", block_size, math.ceil(num_layers / MOST_BLOCKS))
        check_eps("eps", eps)
        self.eps = eps
        every = range(2 * num_layers + 1)
        reads = every if reads is None else reads
        if not isinstance(reads, range) or any(i not in every for i in reads):
            raise ValueError(f"reads must be a range within {every}, not {reads!r:.40}")
        self.queries, self.norm_weights = (
            nn.ParameterList(
                torch.empty(hidden_size, device=device, dtype=dtype) if i in reads else None
                for i in every
            )
            for _ in range(2)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Every read starts as a plain average."""
        for query in self.queries.parameters():
            nn.init.zeros_(query)
        for norm_weight in self.norm_weights.parameters():
            nn.init.ones_(norm_weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, num_layers={self.num_layers}, block_size={self.block_size}"

    def forward(
        self,
        state: Any,
        index: int | None = None,
        output_norm_weight: Tensor | None = None,
    ) -> "Tensor | Stream":
        """A state and an `index` give that sublayer's input. Embeddings alone start a stream."""
        is_sharded = hasattr(type(self), "reshard")  # by `fully_shard`, which swaps the class
        if index is not None:
            result = self._read(state, index, output_norm_weight)
            if is_sharded and result.requires_grad and _current_backward() >= 0:
                result.register_hook(_refuse_reentrant)  # no other kind differentiates its repeat
            return result
        if is_sharded:
            raise RuntimeError(
                "FSDP2 sees only what happens inside a call, and a stream reads after it: "
                "use the stateless form, residuals(state, index)"
            )
        if isinstance(state, (tuple, list)) or output_norm_weight is not None:
            raise TypeError("index must be given with a state or an output_norm_weight")
        self._check_rows("embeddings", state)
        return (_Training if torch.is_grad_enabled() else _Inference)(self, state)

    def add(self, state: Sequence[Tensor], index: int, output: Tensor) -> State:
        """Returns the state after sublayer `index`, whose output is cast to the prefix's dtype."""
        self._check_state(state, index, 2 * self.num_layers - 1)
        *blocks, prefix = state
        output = _like(output, prefix.shape, prefix)
        return (*state, output) if self._opens_block(index) else (*blocks, prefix + output)

    def _read(self, state: Sequence[Tensor], index: int, gain: Tensor | None) -> Tensor:
        self._check_state(state, index, 2 * self.num_layers)
        return mix(state, *self._weights(index), gain, self.eps, self.eps)

    def _weights(self, index: int) -> tuple[Tensor, Tensor]:
        query, norm_weight = self.queries[index], self.norm_weights[index]
        if query is None:
            raise ValueError(f"index must be one of this module's reads, not {index}")
        return query, norm_weight

    def _finished_blocks(self, index: int) -> int:
        """Counts the finished blocks. The embeddings count as one from the first add on."""
        return -(-index // (2 * self.block_size))

    def _opens_block(self, index: int) -> bool:
        """Tells whether a sublayer opens a block, so that the prefix before it is finished."""
        return index % (2 * self.block_size) == 0 and index < 2 * self.num_layers

    def _check_state(self, state: Sequence[Tensor], index: int, last: int) -> None:
        if not isinstance(state, (tuple, list)):
            raise TypeError(f"state must be a tuple, at first (embeddings,), not {state!r:.40}")
        check_index("index", index, 0, last)
        if len(state) != self._finished_blocks(index) + 1:
            raise ValueError(
                f"state must hold {self._finished_blocks(index)} blocks and the prefix at index "
                f"{index}, not {len(state)} tensors"
            )
        self._check_rows("state[-1]", state[-1])

    def _check_rows(self, name: str, rows: Tensor) -> None:
        check_is_tensor(name, rows)
        check_leader(name, rows, rows.shape)
        if rows.shape[-1] != self.hidden_size:
            raise ValueError(f"{name} must end in {self.hidden_size}, not {list(rows.shape)}")


def _like(output: Tensor, shape: torch.Size, prefix: Tensor) -> Tensor:
    check_is_tensor("output", output)
    if output.shape != shape or output.device != prefix.device:
        raise ValueError(
            f"output must be {list(shape)} on {prefix.device} like the embeddings, "
            f"not {list(output.shape)} on {output.device}"
        )
    return output.to(prefix.dtype)


def _current_backward() -> int:
    """Returns the number of the backward pass under way, or -1 outside of one. Each has its own."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


def _refuse_reentrant(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "FSDP2 never reduces the gradients of a module that several reentrant checkpoints share: "
        "pass use_reentrant=False, or leave AttnRes to the fully_shard of its parent"
    )


class Stream(abc.ABC):
    """Holds the state of one forward pass. Reads and adds take turns, and change no argument."""

    def __init__(self, module: AttnRes) -> None:
        self._module, self._backward = module, _current_backward()
        self._reads = self._adds = 0

    def read(self, output_norm_weight: Tensor | None = None) -> Tensor:
        """Returns the next sublayer's input, through an RMSNorm if that has a weight."""
        if _current_backward() != self._backward:
            raise RuntimeError(
                "a stream has moved on by the time a checkpoint repeats its read: "
                "use the stateless form, residuals(state, index)"
            )
        if self._reads > self._adds:
            raise RuntimeError("the stream has been read, and needs an add before the next read")
        result = self._read(self._adds, output_norm_weight)
        self._reads += 1
        return result

    def add(self, output: Tensor) -> None:
        """Adds the output of the sublayer just read, cast to the dtype of the embeddings."""
        if self._adds == 2 * self._module.num_layers:
            raise RuntimeError(f"all {self._adds} sublayers of the stream have been added")
        if self._reads == self._adds:
            raise RuntimeError("the stream needs a read before each add")
        self._add(self._adds, output)
        self._adds += 1

    @abc.abstractmethod
    def _read(self, index: int, gain: Tensor | None) -> Tensor: ...

    @abc.abstractmethod
    def _add(self, index: int, output: Tensor) -> None: ...


class _Training(Stream):
    def __init__(self, module: AttnRes, embeddings: Tensor) -> None:
        super().__init__(module)
        self._state: State = (embeddings,)

    def _read(self, index: int, gain: Tensor | None) -> Tensor:
        return self._module._read(self._state, index, gain)

    def _add(self, index: int, output: Tensor) -> None:
        self._state = self._module.add(self._state, index, output)


class _Inference(Stream):
    """An add waits for the next read, whose kernel does it in place."""

    def __init__(self, module: AttnRes, embeddings: Tensor) -> None:
        super().__init__(module)
        self._shape, self._prefix = embeddings.shape, self._rows(embeddings)
        self._delta: Tensor | None = None
        slots = module._finished_blocks(2 * module.num_layers)
        self._bank = embeddings.new_empty((self._prefix.shape[0], slots, module.hidden_size))

    def _read(self, index: int, gain: Tensor | None) -> Tensor:
        module = self._module
        query, norm_weight = module._weights(index)
        if autocast.is_enabled(self._prefix):
            query, norm_weight, gain = autocast.alike((query, norm_weight, gain), self._bank.dtype)
        finished = module._finished_blocks(index)
        slot = finished if module._opens_block(index) else -1
        tensors = self._prefix, self._delta, self._bank, norm_weight, query, gain
        return attn_res(*tensors, finished, slot, module.eps, module.eps).view(self._shape)

    def _add(self, index: int, output: Tensor) -> None:
        rows = self._rows(_like(output, self._shape, self._prefix))
        if self._module._opens_block(index):
            self._prefix, self._delta = rows.clone(), None
        else:
            self._delta = rows

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(-1, self._module.hidden_size)
