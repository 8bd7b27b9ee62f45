"""What a description can ask for that the kernel does not do."""

from ..models import Model


def kernel_gaps(model: Model) -> list[str]:
    """Each is named as a config would name it."""
    attentions = [layer.attention for layer in model.stack]
    ropes = {a.rope for a in attentions if a.rope}
    features = {
        "a mixture of experts": any(layer.experts for layer in model.stack),
        "sliding_window": any(a.window for a in attentions),
        "norms across the query and key projections": any(
            a.norm == "projection" for a in attentions
        ),
        "clip_qkv": any(a.clip for a in attentions),
        "partial_rotary_factor": any(a.rope and a.rope.size < a.head_size for a in attentions),
        "no_rope_layers": any(a.rope is None for a in attentions),
        "RoPE that differs by layer": len(ropes) > 1,
        "heads that differ by layer": len({(a.kv_heads, a.head_size) for a in attentions}) > 1,
        "MLP sizes that differ by layer": len({layer.intermediate for layer in model.stack}) > 1,
        "a score scale of its own": any(a.scale != a.head_size**-0.5 for a in attentions),
        "norms on the values": any(a.value_norm for a in attentions),
        "num_kv_shared_layers": any(a.borrows is not None for a in attentions),
        "GELU": model.activation == "gelu",
        "a scaled embedding": model.embedding_scale != 1,
        "norms after attention and the MLP": model.output_norms,
        "hidden_size_per_layer_input": model.layer_embedding > 0,
        "final_logit_softcapping": model.logit_cap is not None,
        f"{model.format} weights": model.format != "bf16",
    }
    return [name for name, is_used in features.items() if is_used]
