"""The compiler from a model's description to its program."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ..models import Model
from .drafters import with_drafter
from .layers import gain_of, parts_of, stack_of, with_next_norms
from .phases import (
    FILTER_ROUNDS,
    Advance,
    CacheSpec,
    Embed,
    EmbedLayers,
    Epilogue,
    MatrixSpec,
    Phase,
    Product,
    Program,
    Sample,
    Stage,
    TensorSpec,
    cache_key,
)


def compile_program(model: Model) -> Program:
    names = model.names
    table = MatrixSpec(parts_of([names.embedding], [model.vocabulary], model.hidden))
    output = MatrixSpec(parts_of([names.output], [model.vocabulary], model.hidden))
    head = Product(
        label="head",
        matrix=table if model.tied else output,
        norm=gain_of(model, names.final_norm),
        epilogue=Epilogue.LOGITS,
        cap=model.logit_cap,
    )
    embed = Embed(label="embed", matrix=table, scale=model.embedding_scale)
    body = embed, *_layer_embeddings(model), *stack_of(model), head
    phases = [Advance(label="advance"), *with_next_norms(body), *_sampling()]
    return Program(model, tuple(with_drafter(model, phases, embed, head)), _caches(model))


def _caches(model: Model) -> tuple[CacheSpec, ...]:
    groups: dict[object, list[int]] = defaultdict(list)
    for number, mixer in (attentions := model.attentions).items():
        if mixer.borrows is None:
            groups[cache_key(mixer)].append(number)
    return tuple(CacheSpec(attentions[own[0]], tuple(own)) for own in groups.values())


def _sampling() -> Iterator[Phase]:
    for stage in Stage:
        for round in range(FILTER_ROUNDS if stage in (Stage.TOP_K, Stage.TOP_P) else 1):
            yield Sample(label=stage.name.lower(), stage=stage, round=round)


def _layer_embeddings(model: Model) -> Iterator[Phase]:
    """Gemma 4's layer embeddings are a normed projection plus a scaled table, over root 2."""
    if (size := model.layer_embedding) and (names := model.names.layer_embedding):
        width = model.layers * size
        yield Product(
            label="layer_project",
            matrix=MatrixSpec(parts_of([names.projection], [width], model.hidden)),
            epilogue=Epilogue.STORE,
            scale=model.hidden**-0.5,
        )
        yield EmbedLayers(
            label="layer_embed",
            matrix=MatrixSpec(parts_of([names.table], [model.vocabulary], width)),
            scale=math.sqrt(size / 2),
            norm=TensorSpec(f"{names.norm}.weight", (size,), scale=math.sqrt(0.5)),
        )
