"""Describes the learned drafters: a model's own head, and DFlash and DSpark in their layouts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .config import Config
from .families.qwen import describe_qwen3
from .model import Attention, BlockDrafter, DraftHead, Model
from .names import Names
from .readers import SLIDING

PREFIX = "drafter."  # of a block drafter's tensors, among the model's
NAMES = Names(
    embedding=f"{PREFIX}embed_tokens",
    final_norm=f"{PREFIX}norm",
    output=f"{PREFIX}lm_head",
    layer=PREFIX + "layers.{}.",
)
ID_OFFSETS = f"{PREFIX}d2t"
# Training needs these. The confidence head only advises, and the kernel measures for itself.
UNUSED = r"t2d|confidence_head\..*|verifier_.*|.*rotary_emb\.inv_freq"
MOST_ROWS = 16


class DrafterConfig(Config):
    owner = "the drafter's"


class Layout(NamedTuple):
    sizes: Config  # a Qwen3's
    own: Config  # which has the mask's id
    taps: list[int]
    from_anchor: bool


def describe_head(model: Model) -> DraftHead:
    """The head's one layer is like the last of the model's that have attention."""
    if (at := model.names.draft_head) is None:
        raise ValueError("drafter='mtp' needs a model that ships a draft head, as Qwen3.5 does")
    layer = next(each for each in reversed(model.stack) if isinstance(each.mixer, Attention))
    names = replace(model.names, layer=at + "layers.{}.", final_norm=f"{at}norm")
    return DraftHead(body=replace(model, stack=(layer,), names=names))


def check_block_drafter(config_json: Mapping[str, Any], target: Model) -> None:
    """Refuses all that can be refused before the drafter's tensors are fetched."""
    describe_block_drafter(config_json, target, {f"{NAMES.output}.weight", ID_OFFSETS})


def describe_block_drafter(
    config_json: Mapping[str, Any], target: Model, tensors: Collection[str]
) -> BlockDrafter:
    config = DrafterConfig(config_json)
    layout = _layout(config)
    for level in config, layout.own:
        for key in "projector_type", "quantization_config":
            if level.get(key):
                raise _refusal(f"has {key} = {level.get(key)!r:.60}")
    if (rank := config.count("markov_rank", 0, low=0)) and (
        kind := config.get("markov_head_type", "vanilla")
    ) != "vanilla":
        raise _refusal(f"has markov_head_type = {kind!r:.60}")
    is_sliding = SLIDING in layout.sizes.get("layer_types", ())
    body = describe_qwen3(layout.sizes.overridden(use_sliding_window=is_sliding))
    _check_target(config, layout.taps, body, target)

    rows = config.count("block_size", layout.own.get("block_size"), low=2 - layout.from_anchor)
    if rows > MOST_ROWS:
        config.reject("block_size", f"at most {MOST_ROWS}")
    if (mask_token := layout.own.count("mask_token_id", low=0)) >= target.vocabulary:
        layout.own.reject("mask_token_id", "in the vocabulary")
    logits = config.count("draft_vocab_size", target.vocabulary)
    has_output, maps_logits = f"{NAMES.output}.weight" in tensors, ID_OFFSETS in tensors
    if logits > target.vocabulary:
        config.reject("draft_vocab_size", "at most the model's vocabulary")
    if logits < target.vocabulary and not (has_output and maps_logits):
        raise ValueError("the drafter has a smaller vocabulary, so it needs lm_head and d2t")

    def is_causal(mixer: Attention) -> bool:
        by_default = bool(mixer.window) and not config.flag("sliding_window_non_causal")
        return layout.own.flag("causal", by_default)

    return BlockDrafter(
        body=replace(body, names=NAMES),
        taps=tuple(layout.taps),
        rows=rows,
        mask_token=mask_token,
        from_anchor=layout.from_anchor,
        causal=tuple(map(is_causal, body.attentions.values())),
        has_table=f"{NAMES.embedding}.weight" in tensors,
        logits=logits * has_output,
        maps_logits=maps_logits,
        markov_rank=rank,
    )


def _layout(config: Config) -> Layout:
    """Two of the three number their taps by the layer whose output they are."""
    if (kind := config.get("speculators_model_type")) in ("dflash", "dspark"):
        taps = config.counts("aux_hidden_state_layer_ids")
        from_anchor = config.flag("sample_from_anchor", kind == "dspark")
        return Layout(config.section("transformer_layer_config"), config, taps, from_anchor)
    names = config.get("architectures")
    if kind is None and names in (["DFlashDraftModel"], ["Qwen3DSparkModel"]):
        is_dspark = names == ["Qwen3DSparkModel"]
        own = config if is_dspark else config.section("dflash_config")
        taps = [layer + 1 for layer in own.counts("target_layer_ids")]
        return Layout(config, own, taps, config.flag("sample_from_anchor", is_dspark))
    raise _refusal(f"is of the kind {kind or names or config.get('model_type')!r:.80}")


def _check_target(config: Config, taps: list[int], body: Model, target: Model) -> None:
    if target.activation != "silu" or body.activation != "silu":
        raise _refusal("or its model has gates other than SiLU, as Gemma and gpt-oss do")
    for name, wanted, found in (
        ("hidden_size", body.hidden, target.hidden),
        ("hidden_size", config.count("target_hidden_size", target.hidden), target.hidden),
        ("vocab_size", body.vocabulary, target.vocabulary),
        ("num_hidden_layers", config.count("num_target_layers", target.layers), target.layers),
    ):
        if wanted != found:
            raise ValueError(
                f"the drafter was made for a model whose {name} is {wanted}, "
                f"and this one's is {found}"
            )
    if not taps or max(taps) >= target.layers:
        raise ValueError(
            f"the drafter must read the inputs of some of the model's {target.layers} layers, "
            f"but it reads the residual after {taps!r:.80} of them"
        )


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"the drafter {what}, which is not supported: only plain DFlash and DSpark are"
    )
