"""What a family's checkpoints call their tensors."""

from dataclasses import dataclass

# Tables that old checkpoints cached, and the parts of a multimodal model that text never reaches.
UNUSED = (
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r"model\.((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\..*",
    r"model\.(multi_modal_projector\..*|image_newline)",
)


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingNames:
    table: str
    projection: str
    norm: str
    gate: str  # this and the next are within a layer
    out: str


@dataclass(frozen=True, kw_only=True)
class TwoBranchNames:
    """A layer that has an MLP beside its experts has these too."""

    experts_norm: str
    output_norms: tuple[str, str]  # of the MLP, and of the experts
    router_norm: str  # this and the next name tensors, not modules
    expert_factors: str


@dataclass(frozen=True, kw_only=True)
class Names:
    """These name modules, whose tensors end in ".weight" and ".bias". The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    output: str = "lm_head"
    layer: str = "model.layers.{}."

    # Within a layer.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    fused_qkv: str | None = None  # a module that may stand for those three
    head_norms: tuple[str, ...] = "self_attn.q_norm", "self_attn.k_norm"
    sinks: str = "self_attn.sinks"  # a tensor
    attention_out: str = "self_attn.o_proj"
    delta_net: str = "linear_attn."
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp."
    router: str = "mlp.gate"
    experts: str = "mlp.experts."
    shared_expert: str = "mlp.shared_expert."
    shared_router: str = "mlp.shared_expert_gate"
    output_norms: tuple[str, ...] = ()  # of what each branch adds to the residual, if it has one
    factor: str | None = None  # a number that multiplies the residual after the layer
    two_branches: TwoBranchNames | None = None
    layer_embedding: LayerEmbeddingNames | None = None

    # Within an MLP or an expert.
    gate_up: tuple[str, ...] = "gate_proj", "up_proj"  # or one, in which they alternate
    fused_gate_up: str | None = None
    down: str = "down_proj"
    # Within `experts`: the tensors that hold those of all experts at once.
    stacked_gate_up: str = "gate_up_proj"
    stacked_down: str = "down_proj"
    transposes_experts: bool = False  # in those two, unless they are quantised

    draft_head: str | None = None  # what its tensors start with, in a family that ships one

    aliases: tuple[tuple[str, str], ...] = ()  # a part of a name in some files, and ours for it
    unused: tuple[str, ...] = UNUSED  # patterns of the tensors that are passed over
