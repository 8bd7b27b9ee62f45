"""The phases of one layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ..models import Attention, DeltaNet, Experts, Layer, Model
from .phases import (
    Attend,
    Buffer,
    Epilogue,
    Join,
    MatrixSpec,
    Phase,
    Product,
    Recur,
    Route,
    TensorSpec,
)

Branch = tuple[list[Phase], Product]  # the product at its end adds to the residual


def stack_of(model: Model, first_number: int = 0) -> list[Phase]:
    return [
        replace(p, layer=first_number + n) for n in range(model.layers) for p in _layer(model, n)
    ]


def with_next_norms(phases: Sequence[Phase]) -> list[Phase]:
    """Tells each writer of the residual about the product that reads it next."""
    return [
        replace(phase, next_norm=reader.norm)
        if phase.writes is Buffer.RESIDUAL and isinstance(reader, Product)
        else phase
        for phase, reader in zip(phases, [*phases[1:], None], strict=True)
    ]


def _layer(model: Model, n: int) -> Iterator[Phase]:
    names, at, layer = model.names, model.names.layer.format(n), model.stack[n]
    if isinstance(layer.mixer, DeltaNet):
        branches = [_delta_net(model, layer.mixer, at), _feed_forward(model, layer, at)]
    else:
        branches = [_attention(model, layer.mixer, n, at), _feed_forward(model, layer, at)]
    if model.layer_embedding:
        branches.append(_gated_embedding(model, at))
    for number, (phases, last) in enumerate(branches):
        yield from phases
        if not names.output_norms:
            yield last
            continue
        has_factor = names.factor and number == len(branches) - 1
        is_double = any(phase.writes is Buffer.ASIDE for phase in phases)
        of_branches = names.two_branches.output_norms if is_double and names.two_branches else ()
        readers = (phase for later, _ in branches[number + 1 : number + 2] for phase in later)
        yield replace(last, epilogue=Epilogue.STORE)
        yield Join(
            label="join",
            norm=gain_of(model, at + names.output_norms[number]),
            branch_norms=tuple(gain_of(model, at + name) for name in of_branches),
            further_norms=tuple(
                p.norm for p in readers if isinstance(p, Product) and p.norm and p.norm_number
            ),
            factor=TensorSpec(f"{at}{names.factor}", (1,)) if has_factor else None,
        )


def _delta_net(model: Model, mixer: DeltaNet, layer: str) -> Branch:
    norm, at = gain_of(model, layer + model.names.attention_norm), layer + model.names.delta_net
    if mixer.is_interleaved:
        rates, projections = {"ba": 2 * mixer.heads}, {"qkvz": mixer.channels + mixer.values}
    else:
        rates = {"b": mixer.heads, "a": mixer.heads}
        projections = {"qkv": mixer.channels, "z": mixer.values}

    def parts(rows: dict[str, int]) -> tuple[TensorSpec, ...]:
        return parts_of(list(rows), list(rows.values()), model.hidden, f"{at}in_proj_")

    matrix = MatrixSpec(parts(projections), is_quantisable=True)
    project = Product(label="qkvz", matrix=matrix, norm=norm, epilogue=Epilogue.STORE)
    phases: list[Phase] = [
        # The rates are a product of their own, since checkpoints never quantise them.
        replace(project, label="rates", matrix=MatrixSpec(parts(rates)), is_aside=True),
        project,
        Recur(
            label="recurrence",
            mixer=mixer,
            filters=TensorSpec(f"{at}conv1d.weight", (mixer.channels, 1, mixer.taps)),
            norm=TensorSpec(f"{at}norm.weight", (mixer.value_size,)),  # the one without an offset
            log_rate=TensorSpec(f"{at}A_log", (mixer.heads,)),
            step_bias=TensorSpec(f"{at}dt_bias", (mixer.heads,)),
        ),
    ]
    out = _down(parts_of(["out_proj"], [model.hidden], mixer.values, at), has_bias=False)
    return phases, replace(out, label="recurrence_out")


def _attention(model: Model, mixer: Attention, n: int, at: str) -> Branch:
    names, layer = model.names, model.stack[n]
    queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
    rows = [queries * (1 + mixer.is_gated), keys, keys]
    qkv = parts_of(names.qkv, rows, model.hidden, at, names.fused_qkv)
    norms = tuple(
        gain_of(model, at + name, mixer.head_size if mixer.norm == "head" else span)
        for name, span in zip(names.head_norms, (queries, keys), strict=True)
        if mixer.norm
    )
    if mixer.borrows is not None:
        qkv, norms = qkv[:1], norms[:1]
    elif layer.one_kv_matrix:
        qkv = qkv[0], qkv[1], qkv[1]
    project = Product(
        label="qkv",
        matrix=MatrixSpec(qkv, is_quantisable=True),
        biases=_biases(qkv, model.qkv_bias),
        norm=gain_of(model, at + names.attention_norm),
        epilogue=Epilogue.STORE,
        mixer=mixer,
    )
    out = parts_of([names.attention_out], [model.hidden], queries, at)
    last = replace(_down(out, model.out_bias), label="attention_out", reads=Buffer.ATTENDED)
    sinks = TensorSpec(at + names.sinks, (mixer.heads,)) if mixer.has_sinks else None
    attend = Attend(label="attention", mixer=mixer, norms=norms, sinks=sinks)
    return [project, attend], replace(last, mixer=mixer)


def _feed_forward(model: Model, layer: Layer, at: str) -> Branch:
    norm, names = gain_of(model, at + model.names.mlp_norm), model.names.two_branches
    if not layer.experts:
        gated, down = _dense(model, layer.intermediate, norm, at + model.names.mlp)
        return [gated], down
    route, gated, down = _sparse(model, layer.experts, layer.intermediate, norm, at)
    if layer.experts.has_shared_aside:
        first, second = _dense(model, layer.intermediate, norm, at + model.names.shared_expert)
        aside = replace(second, label="shared_down", epilogue=Epilogue.STORE, is_aside=True)
        return [replace(first, label="shared_gate_up"), aside, route, gated], down
    if not (layer.dense_intermediate and names):
        return [route, gated], down
    # Gemma 4 adds a dense MLP to the experts, and each of the three readers has gains of its own.
    router_norm = TensorSpec(at + names.router_norm, (model.hidden,), scale=model.hidden**-0.5)
    factors = TensorSpec(at + names.expert_factors, (layer.experts.count,))
    dense_gated, dense_down = _dense(model, layer.dense_intermediate, norm, at + model.names.mlp)
    return [
        replace(route, norm=router_norm, factors=factors),
        replace(gated, norm=gain_of(model, at + names.experts_norm), norm_number=1),
        replace(down, epilogue=Epilogue.STORE, is_aside=True),
        replace(dense_gated, label="dense_gate_up", norm_number=2),
    ], replace(dense_down, label="dense_down")


def _dense(model: Model, inner: int, norm: TensorSpec, at: str) -> tuple[Product, Product]:
    names, hidden = model.names, model.hidden
    gate_up = parts_of(names.gate_up, [inner, inner], hidden, at, names.fused_gate_up)
    down = _down(parts_of([names.down], [hidden], inner, at), model.mlp_bias)
    return _gate_up(model, gate_up, norm), down


def _sparse(
    model: Model, experts: Experts, inner: int, norm: TensorSpec, at: str
) -> tuple[Route, Product, Product]:
    names, hidden = model.names, model.hidden
    of_all = at + names.experts, experts.routed
    routers = parts_of([names.router], [experts.routed], hidden, at)
    rows = 2 * inner // len(names.gate_up)
    gate_up = _of_experts(*of_all, names.gate_up, names.stacked_gate_up, (rows, hidden))
    down = _of_experts(*of_all, [names.down], names.stacked_down, (hidden, inner))
    if experts.has_shared or experts.has_shared_aside:
        routers += parts_of([names.shared_router], [1], hidden, at)
    if experts.has_shared:
        gate_up += parts_of(names.gate_up, [inner, inner], hidden, at + names.shared_expert)
        down += parts_of([names.down], [hidden], inner, at + names.shared_expert)
    route = Route(
        label="route",
        matrix=MatrixSpec(routers),
        biases=_biases(routers, model.mlp_bias),
        norm=norm,
        epilogue=Epilogue.STORE,
        among=experts,
    )
    gated = replace(_gate_up(model, gate_up, norm), experts=experts)
    return route, gated, replace(_down(down, model.mlp_bias), experts=experts)


def _gate_up(model: Model, parts: tuple[TensorSpec, ...], norm: TensorSpec) -> Product:
    return Product(
        label="gate_up",
        matrix=MatrixSpec(parts, is_quantisable=True),
        biases=_biases(parts, model.mlp_bias),
        norm=norm,
        epilogue=Epilogue.GATE,
        activation=model.activation,
    )


def _gated_embedding(model: Model, at: str) -> Branch:
    hidden, size, names = model.hidden, model.layer_embedding, model.names.layer_embedding
    assert names
    gate = Product(
        label="layer_gate",
        matrix=MatrixSpec(parts_of([names.gate], [size], hidden, at)),
        epilogue=Epilogue.GATE_EMBEDDING,
        activation=model.activation,
    )
    return [gate], _down(parts_of([names.out], [hidden], size, at), has_bias=False)


def _down(parts: tuple[TensorSpec, ...], has_bias: bool) -> Product:
    return Product(
        label="down",
        matrix=MatrixSpec(parts, is_quantisable=True),
        biases=_biases(parts, has_bias),
        reads=Buffer.GATED,
        epilogue=Epilogue.ADD,
    )


def parts_of(
    modules: Sequence[str], rows: list[int], columns: int, at: str = "", fused: str | None = None
) -> tuple[TensorSpec, ...]:
    whole = TensorSpec(f"{at}{fused}.weight", (sum(rows), columns)) if fused else None
    return tuple(
        TensorSpec(f"{at}{module}.weight", (count, columns), whole, end - count if whole else 0)
        for module, count, end in zip(modules, rows, accumulate(rows), strict=True)
    )


def _of_experts(
    at: str, count: int, modules: Sequence[str], stacked: str, shape: tuple[int, int]
) -> tuple[TensorSpec, ...]:
    whole = TensorSpec(at + stacked, (count, len(modules) * shape[0], shape[1]))
    names = (f"{at}{expert}.{module}.weight" for expert in range(count) for module in modules)
    return tuple(TensorSpec(name, shape, whole, i * shape[0]) for i, name in enumerate(names))


def _biases(parts: tuple[TensorSpec, ...], exist: bool) -> tuple[TensorSpec, ...]:
    def bias_of(part: TensorSpec) -> TensorSpec:
        bias = TensorSpec(part.name.replace(".weight", ".bias"), part.shape[:1])
        if (whole := part.within) is None or len(whole.shape) < 3:
            return bias
        stacked = TensorSpec(f"{whole.name}_bias", whole.shape[:2])
        return replace(bias, within=stacked, first_row=part.first_row // whole.shape[1])

    return tuple(map(bias_of, parts)) if exist else ()


def gain_of(model: Model, module: str, size: int | None = None) -> TensorSpec:
    return TensorSpec(f"{module}.weight", (size or model.hidden,), offset=model.gain_offset)
