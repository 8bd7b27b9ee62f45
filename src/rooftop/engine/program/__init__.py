"""The compiler from a model description to a program: the phases of one step, as data.

Phases talk through named buffers of up to 16 rows, and each needs all of the one before it:

    ADVANCE        append the sampled tokens, apply the stop test, choose the step's rows
    EMBED          residual = table[token]
    QKV            qkv = matrix @ norm(residual)
    ATTENTION      attended = softmax attention of rope(qkv) over the sequence's KV pages
    ATTENTION_OUT  residual += matrix @ attended
    GATE_UP        gated = activation(gate @ norm(residual)) * (up @ norm(residual))
    DOWN           residual += matrix @ gated
    HEAD           logits = matrix @ norm(residual)
    SURVEY         apply the bias and the penalties, and bound the likeliest tokens from below
    TOP_K, TOP_P   find the filter's threshold, a digit to a phase
    DRAW           sample, and sum the softmax for the log-prob

Some models need more:

    ROUTE          choose and weigh each row's experts by softmax(matrix @ norm(residual)); GATE_UP
                   then runs for each of them, and DOWN adds the weighted sum of their products
    JOIN           residual = (residual + norm(branch)) * factor
    LAYER_PROJECT  own = matrix @ residual, which is cut into a part for each layer
    LAYER_EMBED    own = norm(each part of own) + table[token]
    LAYER_GATE     gated = activation(matrix @ residual) * own[layer]
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from ..models import Activation, Attention, Experts, Format, Model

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
    ROUTE = enum.auto()
    JOIN = enum.auto()
    LAYER_PROJECT = enum.auto()
    LAYER_EMBED = enum.auto()
    LAYER_GATE = enum.auto()
    HEAD = enum.auto()
    SURVEY = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    DRAW = enum.auto()


QUANTISED_KINDS = (Kind.QKV, Kind.ATTENTION_OUT, Kind.GATE_UP, Kind.DOWN)


@dataclass(frozen=True)
class Stored:
    """A tensor that executors find under `name`, once `bind` has cut and folded it."""

    name: str
    shape: tuple[int, ...]
    within: "Stored | None" = None  # a larger tensor, which the checkpoint may have in its place
    first_row: int = 0  # in that one, with all dimensions but the last counted as rows
    offset: float = 0.0  # executors get (stored + offset) * scale
    scale: float = 1.0


@dataclass(frozen=True)
class Phase:
    kind: Kind
    index: int = 0  # the layer, or a filter's round
    weights: tuple[Stored, ...] = ()  # stacked, they are the phase's matrix, expert after expert
    biases: tuple[Stored, ...] = ()  # one for each of the weights, or none
    norms: tuple[Stored, ...] = ()  # of the input; for attention, of the queries and the keys
    format: Format = "bf16"  # of the matrix
    attention: Attention | None = None  # for QKV, ATTENTION and ATTENTION_OUT
    experts: Experts | None = None  # for ROUTE, and the GATE_UP and DOWN after it
    activation: Activation | None = None
    scale: float = 1.0  # of a table's row, or of LAYER_PROJECT's product
    to_branch: bool = False  # the product goes to the JOIN that follows, not to the residual
    factor: Stored | None = None  # JOIN's, if it is not 1
    cap: float | None = None  # HEAD's logits become cap * tanh(logits / cap)

    @property
    def stacked(self) -> Experts | None:
        """The experts of whose matrices its own is made. A router only chooses among them."""
        return None if self.kind is Kind.ROUTE else self.experts

    def tensors(self) -> tuple[Stored, ...]:
        return *self.weights, *self.biases, *self.norms, *filter(None, [self.factor])


@dataclass(frozen=True)
class Program:
    model: Model
    phases: tuple[Phase, ...]

    def tensors(self) -> list[Stored]:
        """Each once, in the order of their first use."""
        return list(dict.fromkeys(t for phase in self.phases for t in phase.tensors()))

    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors())


def compile_program(model: Model) -> Program:
    table = _matrices("", {EMBEDDING: model.vocabulary}, model.hidden)
    output = table if model.tied else _matrices("", {OUTPUT: model.vocabulary}, model.hidden)
    phases = (
        Phase(Kind.ADVANCE),
        Phase(Kind.EMBED, 0, table, scale=model.embedding_scale),
        *_layer_embeddings(model),
        *(_in_format(model, phase) for n in range(model.layers) for phase in _layer(model, n)),
        Phase(Kind.HEAD, 0, output, norms=(_gain(model, "model.norm"),), cap=model.logit_cap),
        Phase(Kind.SURVEY),
        *(Phase(kind, r) for kind in (Kind.TOP_K, Kind.TOP_P) for r in range(FILTER_ROUNDS)),
        Phase(Kind.DRAW),
    )
    return Program(model, phases)


def _layer_embeddings(model: Model) -> Iterator[Phase]:
    """Gemma 4's: the sum of a normed projection and a scaled table, over the root of 2."""
    if size := model.layer_embedding:
        width = model.layers * size
        projection = _matrices("model.", {"per_layer_model_projection": width}, model.hidden)
        table = _matrices("model.", {"embed_tokens_per_layer": model.vocabulary}, width)
        gain = Stored("model.per_layer_projection_norm.weight", (size,), scale=math.sqrt(0.5))
        yield Phase(Kind.LAYER_PROJECT, 0, projection, scale=model.hidden**-0.5)
        yield Phase(Kind.LAYER_EMBED, 0, table, norms=(gain,), scale=math.sqrt(size / 2))


def _layer(model: Model, n: int) -> list[Phase]:
    at = f"model.layers.{n}."
    mlp_norm = "pre_feedforward_layernorm" if model.output_norms else "post_attention_layernorm"
    mlp = _experts if model.stack[n].experts else _mlp
    # Each ends in a product that adds to the residual. The key is the norm of that, if it has one.
    branches = {
        "post_attention_layernorm": _attention(model, n, at),
        "post_feedforward_layernorm": mlp(model, n, at, _gain(model, at + mlp_norm)),
    }
    if model.layer_embedding:
        branches["post_per_layer_input_norm"] = _gated_embedding(model, n, at)

    phases: list[Phase] = []
    for norm, branch in branches.items():
        phases += branch
        if model.output_norms:
            phases[-1] = replace(phases[-1], to_branch=True)
            phases.append(Phase(Kind.JOIN, n, norms=(_gain(model, at + norm),)))
    if model.layer_factors:
        phases[-1] = replace(phases[-1], factor=Stored(f"{at}layer_scalar", (1,)))
    return phases


def _attention(model: Model, n: int, at: str) -> Iterator[Phase]:
    layer, inside = model.stack[n], f"{at}self_attn."
    attention, size = layer.attention, layer.attention.head_size
    queries, keys = attention.heads * size, attention.kv_heads * size
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    qkv = _matrices(inside, rows, model.hidden, fused="qkv_proj" if model.fused else None)
    spans = {"q_norm": queries, "k_norm": keys} if attention.norm else {}
    norms = tuple(
        _gain(model, inside + name, size if attention.norm == "head" else span)
        for name, span in spans.items()
    )
    if attention.borrows is not None:
        qkv, norms = qkv[:1], norms[:1]
    elif layer.one_kv_matrix:
        qkv = qkv[0], qkv[1], qkv[1]
    out = _matrices(inside, {"o_proj": model.hidden}, queries)

    gain = _gain(model, f"{at}input_layernorm")
    yield Phase(Kind.QKV, n, qkv, _biases(qkv, model.qkv_bias), (gain,), attention=attention)
    yield Phase(Kind.ATTENTION, n, norms=norms, attention=attention)
    yield Phase(Kind.ATTENTION_OUT, n, out, _biases(out, model.out_bias), attention=attention)


def _mlp(model: Model, n: int, at: str, gain: Stored) -> Iterator[Phase]:
    inner, fused = model.stack[n].intermediate, "gate_up_proj" if model.fused else None
    gate_up = _matrices(f"{at}mlp.", {"gate_proj": inner, "up_proj": inner}, model.hidden, fused)
    down = _matrices(f"{at}mlp.", {"down_proj": model.hidden}, inner)
    biases = _biases(gate_up, model.mlp_bias)
    yield Phase(Kind.GATE_UP, n, gate_up, biases, (gain,), activation=model.activation)
    yield Phase(Kind.DOWN, n, down, _biases(down, model.mlp_bias))


def _experts(model: Model, n: int, at: str, gain: Stored) -> Iterator[Phase]:
    hidden, inner, experts = model.hidden, model.stack[n].intermediate, model.stack[n].experts
    assert experts

    def of_all(packed: str, parts: tuple[str, ...], rows: int, columns: int) -> tuple[Stored, ...]:
        whole = Stored(f"{at}mlp.experts.{packed}", (experts.count, len(parts) * rows, columns))
        names = (f"{at}mlp.experts.{e}.{p}.weight" for e in range(experts.count) for p in parts)
        return tuple(Stored(name, (rows, columns), whole, i * rows) for i, name in enumerate(names))

    router = _matrices(at, {"mlp.gate": experts.count}, hidden)
    gate_up = of_all("gate_up_proj", ("gate_proj", "up_proj"), inner, hidden)
    yield Phase(Kind.ROUTE, n, router, norms=(gain,), experts=experts)
    yield Phase(Kind.GATE_UP, n, gate_up, (), (gain,), experts=experts, activation=model.activation)
    yield Phase(Kind.DOWN, n, of_all("down_proj", ("down_proj",), hidden, inner), experts=experts)


def _gated_embedding(model: Model, n: int, at: str) -> Iterator[Phase]:
    hidden, size = model.hidden, model.layer_embedding
    gate = _matrices(at, {"per_layer_input_gate": size}, hidden)
    yield Phase(Kind.LAYER_GATE, n, gate, activation=model.activation)
    yield Phase(Kind.DOWN, n, _matrices(at, {"per_layer_projection": hidden}, size))


def _in_format(model: Model, phase: Phase) -> Phase:
    """As far as the config tells. `bind` has the last word, since it sees the tensors."""
    if model.format == "bf16" or phase.kind not in QUANTISED_KINDS:
        return phase
    names = {(weight.within or weight).name for weight in phase.weights}
    if model.quantisation and any(map(model.quantisation.spares, names)):
        return phase
    return replace(phase, format=model.format)


def _matrices(
    prefix: str, rows: dict[str, int], columns: int, fused: str | None = None
) -> tuple[Stored, ...]:
    whole = Stored(f"{prefix}{fused}.weight", (sum(rows.values()), columns)) if fused else None
    return tuple(
        Stored(f"{prefix}{name}.weight", (count, columns), whole, first if whole else 0)
        for (name, count), first in zip(rows.items(), accumulate([0, *rows.values()]), strict=False)
    )


def _biases(weights: tuple[Stored, ...], exist: bool) -> tuple[Stored, ...]:
    return tuple(Stored(w.name.replace(".weight", ".bias"), w.shape[:1]) for w in weights if exist)


def _gain(model: Model, name: str, size: int | None = None) -> Stored:
    return Stored(f"{name}.weight", (size or model.hidden,), offset=model.gain_offset)
