"""Attention Residuals for a whole model: the parameters, and which block each call reads."""

import abc
import math

import torch
from torch import Tensor, nn

from ..runtime.checks import integer
from .arguments import check_eps, check_is_tensor, check_leader
from .functions import attn_res, mix
from .plan import MOST_BLOCKS, MOST_HIDDEN


class AttnRes(nn.Module):
    """Stands in for the residual stream of `num_layers` layers, of two sublayers each.

        stream = residuals(embeddings)
        for sublayer in sublayers:
            stream.add(sublayer(stream.read()))
        hidden = stream.read()

    `block_size` counts layers. Read number i uses `queries[i]` and `norm_weights[i]`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int,
        block_size: int,
        eps: float = 1e-5,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1, MOST_HIDDEN)
        self.num_layers = integer("num_layers", num_layers, 1)
        self.block_size = integer("block_size", block_size, math.ceil(num_layers / MOST_BLOCKS))
        check_eps("eps", eps)
        self.eps = eps
        reads = range(2 * num_layers + 1)
        self.queries, self.norm_weights = (
            nn.ParameterList(torch.empty(hidden_size, device=device, dtype=dtype) for _ in reads)
            for _ in range(2)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Every read starts as a plain average."""
        for query, norm_weight in zip(self.queries, self.norm_weights, strict=True):
            nn.init.zeros_(query)
            nn.init.ones_(norm_weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, num_layers={self.num_layers}, block_size={self.block_size}"

    def forward(self, embeddings: Tensor) -> "Stream":
        check_is_tensor("embeddings", embeddings)
        check_leader("embeddings", embeddings, embeddings.shape)
        if embeddings.shape[-1] != self.hidden_size:
            raise ValueError(
                f"embeddings must end in {self.hidden_size}, not {list(embeddings.shape)}"
            )
        return (_Training if torch.is_grad_enabled() else _Inference)(self, embeddings)


class Stream(abc.ABC):
    """The state of one forward pass. Reads and adds take turns, and no argument is changed."""

    def __init__(self, module: AttnRes, embeddings: Tensor) -> None:
        self._module, self._shape, self._prefix = module, embeddings.shape, embeddings
        self._sublayers, self._period = 2 * module.num_layers, 2 * module.block_size
        self._reads = self._adds = 0

    def read(self, output_norm_weight: Tensor | None = None) -> Tensor:
        """The next sublayer's input, through an RMSNorm if that has a weight."""
        if self._reads > self._adds:
            raise RuntimeError("the stream has been read, and needs an add before the next read")
        query, norm_weight = self._module.queries[self._adds], self._module.norm_weights[self._adds]
        result = self._read(query, norm_weight, output_norm_weight)
        self._reads += 1
        return result

    def add(self, output: Tensor) -> None:
        """Takes that sublayer's output, cast to the dtype of the embeddings."""
        if self._adds == self._sublayers:
            raise RuntimeError(f"all {self._sublayers} sublayers of the stream have been added")
        if self._reads == self._adds:
            raise RuntimeError("the stream needs a read before each add")
        check_is_tensor("output", output)
        if output.shape != self._shape or output.device != self._prefix.device:
            raise ValueError(
                f"output must be {list(self._shape)} on {self._prefix.device} like the embeddings, "
                f"not {list(output.shape)} on {output.device}"
            )
        self._add(output.to(self._prefix.dtype))
        self._adds += 1

    def _opens_block(self) -> bool:
        """Whether the next sublayer does. The prefix then becomes a finished block."""
        return self._adds % self._period == 0 and self._adds < self._sublayers

    @abc.abstractmethod
    def _read(self, query: Tensor, norm_weight: Tensor, gain: Tensor | None) -> Tensor: ...

    @abc.abstractmethod
    def _add(self, output: Tensor) -> None: ...


class _Training(Stream):
    def __init__(self, module: AttnRes, embeddings: Tensor) -> None:
        super().__init__(module, embeddings)
        self._blocks: list[Tensor] = []

    def _read(self, query: Tensor, norm_weight: Tensor, gain: Tensor | None) -> Tensor:
        eps = self._module.eps
        return mix([*self._blocks, self._prefix], query, norm_weight, gain, eps, eps)

    def _add(self, output: Tensor) -> None:
        if self._opens_block():
            self._blocks.append(self._prefix)
            self._prefix = output
        else:
            self._prefix = self._prefix + output


class _Inference(Stream):
    """An add waits for the next read, whose kernel does it in place."""

    def __init__(self, module: AttnRes, embeddings: Tensor) -> None:
        super().__init__(module, embeddings)
        self._prefix = self._rows(embeddings)
        self._delta: Tensor | None = None
        slots = -(-module.num_layers // module.block_size)
        self._bank = embeddings.new_empty((self._prefix.shape[0], slots, module.hidden_size))

    def _read(self, query: Tensor, norm_weight: Tensor, gain: Tensor | None) -> Tensor:
        finished, eps = -(-self._adds // self._period), self._module.eps
        slot = finished if self._opens_block() else -1
        tensors = self._prefix, self._delta, self._bank, norm_weight, query, gain
        return attn_res(*tensors, finished, slot, eps, eps).view(self._shape)

    def _add(self, output: Tensor) -> None:
        if self._opens_block():
            self._prefix, self._delta = self._rows(output).clone(), None
        else:
            self._delta = self._rows(output)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(-1, self._module.hidden_size)
