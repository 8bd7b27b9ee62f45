"""The compiler from a model description to a program: the phases of one step, as data.

Phases talk through named buffers of up to 16 rows, and each needs all of the one before it:

    ADVANCE        append the sampled tokens, apply the stop test, choose the step's rows
    EMBED          residual = table[token]
    QKV            qkv = matrix @ norm(residual)
    ATTENTION      attended = softmax attention of rope(qkv) over the sequence's KV pages
    ATTENTION_OUT  residual += matrix @ attended
    GATE_UP        gated = silu(gate @ norm(residual)) * (up @ norm(residual))
    DOWN           residual += matrix @ gated
    HEAD           logits = matrix @ norm(residual)
    TOP_K, TOP_P   find the filter's threshold, a digit to a phase
    DRAW           sample, and sum the softmax for the log-prob
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .models import Model

EMBEDDING = "model.embed_tokens"
OUTPUT = "lm_head"
FILTER_ROUNDS = 4


class Kind(enum.IntEnum):
    """Every step runs the kinds before HEAD, and the others only if some row needs them."""

    ADVANCE = 0
    EMBED = enum.auto()
    QKV = enum.auto()
    ATTENTION = enum.auto()
    ATTENTION_OUT = enum.auto()
    GATE_UP = enum.auto()
    DOWN = enum.auto()
    HEAD = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    DRAW = enum.auto()


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Phase:
    kind: Kind
    index: int = 0  # the layer, or a filter's round
    weights: tuple[Stored, ...] = ()  # stacked, they are the phase's matrix
    biases: tuple[Stored, ...] = ()  # one for each of the weights, or none
    norms: tuple[Stored, ...] = ()  # of the input; for attention, of the queries and the keys


@dataclass(frozen=True)
class Program:
    model: Model
    phases: tuple[Phase, ...]

    def tensors(self) -> list[Stored]:
        """Each once, in the order of their first use."""
        used = (t for phase in self.phases for t in (*phase.weights, *phase.biases, *phase.norms))
        return list(dict.fromkeys(used))

    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors())


def compile_program(model: Model) -> Program:
    table = {EMBEDDING: model.vocabulary}
    output = table if model.tied else {OUTPUT: model.vocabulary}
    phases = (
        Phase(Kind.ADVANCE),
        _product(Kind.EMBED, 0, "", table, model.hidden),
        *(phase for layer in range(model.layers) for phase in _layer(model, layer)),
        _product(Kind.HEAD, 0, "", output, model.hidden, norm="model.norm"),
        *(Phase(kind, r) for kind in (Kind.TOP_K, Kind.TOP_P) for r in range(FILTER_ROUNDS)),
        Phase(Kind.DRAW),
    )
    return Program(model, phases)


def _layer(model: Model, layer: int) -> Iterator[Phase]:
    at = f"model.layers.{layer}."
    hidden, inner = model.hidden, model.intermediate
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    out = {"self_attn.o_proj": hidden}
    gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    head_norms = tuple(Stored(f"{at}self_attn.{x}_norm.weight", (model.head_size,)) for x in "qk")

    yield _product(Kind.QKV, layer, at, qkv, hidden, model.qkv_bias, "input_layernorm")
    yield Phase(Kind.ATTENTION, layer, norms=head_norms if model.head_norm else ())
    yield _product(Kind.ATTENTION_OUT, layer, at, out, queries, model.out_bias)
    yield _product(
        Kind.GATE_UP, layer, at, gate_up, hidden, model.mlp_bias, "post_attention_layernorm"
    )
    yield _product(Kind.DOWN, layer, at, {"mlp.down_proj": hidden}, inner, model.mlp_bias)


def _product(
    kind: Kind,
    layer: int,
    prefix: str,
    rows: dict[str, int],
    columns: int,
    bias: bool = False,
    norm: str | None = None,
) -> Phase:
    return Phase(
        kind,
        layer,
        weights=tuple(Stored(f"{prefix}{name}.weight", (n, columns)) for name, n in rows.items()),
        biases=tuple(Stored(f"{prefix}{name}.bias", (n,)) for name, n in rows.items() if bias),
        norms=(Stored(f"{prefix}{norm}.weight", (columns,)),) if norm else (),
    )
