"""The phases that drafting adds to a model's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ..models import BlockDrafter, DraftHead, Model
from ..models.drafters import ID_OFFSETS, PREFIX
from .layers import gain_of, parts_of, stack_of, with_next_norms
from .phases import (
    Attend,
    Buffer,
    Embed,
    EmbedGuess,
    Epilogue,
    Guess,
    MatrixSpec,
    Pair,
    Phase,
    Place,
    Product,
    Section,
    Settle,
    Tap,
    TensorSpec,
)

Sections = dict[Section, Sequence[Phase]]


def with_drafter(model: Model, phases: list[Phase], embed: Embed, head: Product) -> Iterator[Phase]:
    """`embed` and `head` are the model's, which a drafter may share."""
    drafter, sections = model.drafter, Sections()
    if isinstance(drafter, DraftHead):
        sections = _of_head(model, drafter.body, embed, head)
    if isinstance(drafter, BlockDrafter):
        phases, sections = _tapped(phases, drafter.taps), _of_block(model, drafter, embed, head)
    yield from phases
    if drafter and model.recurrence:
        yield Settle(label="settle")
    for section, own in sections.items():
        for phase in with_next_norms(own):
            yield replace(phase, section=section, label=f"{section.name.lower()} {phase.label}")


def _tapped(phases: list[Phase], taps: Sequence[int]) -> list[Phase]:
    tapped = list(phases)
    for number, layer in enumerate(taps):
        first = next(at for at, phase in enumerate(tapped) if phase.layer == layer)
        tapped.insert(first, Tap(label="tap", number=number))
    return tapped


def _of_head(model: Model, body: Model, embed: Embed, head: Product) -> Sections:
    """A token's pair has that token's position, so no page depends on a later one."""
    at = model.names.draft_head or ""
    of_token, of_output = (gain_of(body, f"{at}pre_fc_norm_{n}") for n in ("embedding", "hidden"))

    def paired(final_norm: str) -> tuple[Pair, Product]:
        norms = of_token, gain_of(body, final_norm), of_output
        return Pair(label="pair", matrix=embed.matrix, scale=embed.scale, norms=norms), _fc(
            body, at, 2
        )

    layer = stack_of(body, model.layers)
    layer = [replace(p, skips_first=True) if isinstance(p, Attend) else p for p in layer]
    head = replace(head, norm=gain_of(body, body.names.final_norm))
    guess = Guess(label="guess", logits=model.vocabulary)
    return {
        Section.CONTEXT: [*paired(model.names.final_norm), *_placing(layer)],
        Section.DRAFTER: [*paired(body.names.final_norm), *layer, head, guess],
    }


def _of_block(model: Model, drafter: BlockDrafter, embed: Embed, head: Product) -> Sections:
    body, logits = drafter.body, drafter.logits or model.vocabulary
    names, causal = body.names, iter(drafter.causal)
    layers = [
        replace(p, is_of_block=True, sees_ahead=not next(causal)) if isinstance(p, Attend) else p
        for p in stack_of(body, model.layers)
    ]
    if drafter.has_table:
        embed = replace(embed, matrix=_matrix(names.embedding, model.vocabulary, model.hidden))
    if drafter.logits:
        head = replace(head, matrix=_matrix(names.output, logits, model.hidden))
    ids = TensorSpec(ID_OFFSETS, (logits,)) if drafter.maps_logits else None
    guess = Guess(label="guess", logits=logits, ids=ids)
    placing = _placing(layers, norm=gain_of(body, f"{PREFIX}hidden_norm"))
    block = [embed, *layers, replace(head, norm=gain_of(body, names.final_norm))]
    context = [_fc(body, PREFIX, len(drafter.taps)), *placing]
    if not (rank := drafter.markov_rank):
        return {Section.CONTEXT: context, Section.DRAFTER: [*block, guess]}
    at = f"{PREFIX}markov_head.markov_w"
    before = EmbedGuess(label="embed", matrix=_matrix(f"{at}1", model.vocabulary, rank))
    after = Product(
        label="head",
        matrix=_matrix(f"{at}2", logits, rank),
        reads=Buffer.GATED,
        epilogue=Epilogue.STORE,
    )
    markov = before, after, guess
    return {Section.CONTEXT: context, Section.DRAFTER: block, Section.MARKOV: markov}


def _fc(body: Model, at: str, taps: int) -> Product:
    matrix = replace(_matrix(f"{at}fc", body.hidden, taps * body.hidden), is_quantisable=True)
    return Product(
        label="fc", matrix=matrix, reads=Buffer.TAPS, epilogue=Epilogue.ADD, restarts=True
    )


def _placing(layers: Sequence[Phase], norm: TensorSpec | None = None) -> Iterator[Phase]:
    """Takes of some layers what makes their KV, perhaps under another norm."""
    for project, attend in pairwise(layers):
        if isinstance(project, Product) and isinstance(attend, Attend):
            yield replace(project, norm=norm or project.norm)
            yield Place(label="place", layer=attend.layer, mixer=attend.mixer, norms=attend.norms)


def _matrix(module: str, rows: int, columns: int) -> MatrixSpec:
    return MatrixSpec(parts_of([module], [rows], columns))
