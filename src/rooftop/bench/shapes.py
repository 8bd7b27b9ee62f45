"""Published models' shapes, filled with random weights."""

import copy
from typing import Any

import torch

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA3 = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 3072,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
    },
    "Llama-3.2-1B": {
        **_LLAMA3,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
        "rope_parameters": {**_LLAMA3_ROPE, "factor": 32.0},
    },
    "Llama-3.1-8B": {
        **_LLAMA3,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "rope_parameters": {**_LLAMA3_ROPE, "factor": 8.0},
    },
}

MOE_SHAPES: dict[str, dict[str, Any]] = {
    "OLMoE-1B-7B": {
        "model_type": "olmoe",
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 1024,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "vocab_size": 50304,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
    },
    "Gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "max_position_embeddings": 131072,
    },
}
_QWEN3_5 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
HYBRID_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        **_QWEN3_5,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "intermediate_size": 3584,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-27B": {
        **_QWEN3_5,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "intermediate_size": 17408,
    },
    "Qwen3.5-35B-A3B": {
        **_QWEN3_5,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
}
NAMED_SHAPES = SHAPES | MOE_SHAPES | HYBRID_SHAPES
# Normal weights hold 0.008% of exceptions to packing. With these they pass SmolLM2's worst matrix.
PLANTED_EXCEPTIONS = 0.012e-2
ADDING_ONE = "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"  # to their gains
# A near tie between experts then matters less. Gemma leaves the scale of its scores to a gain.
TAMED = {
    "qwen3_5_moe_text": {"experts.down_proj": 1 / 16},
    "gpt_oss": {"experts.down_proj": 1 / 4},
    "gemma4_text": {"post_feedforward_layernorm_2.weight": 1 / 8, "q_norm.weight": 1 / 16},
}


def config_of(shape: str) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(**copy.deepcopy(NAMED_SHAPES[shape]))


def random_model(shape: str, device: torch.device) -> Any:
    """Builds a bf16 transformers model, the same on every run.

    All layers share one set of experts, so that the model fits beside an engine's copy of each.
    """
    import transformers

    config = config_of(shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    decoder = model.model
    owners = [module for module in decoder.modules() if hasattr(module, "experts")]
    for owner in owners:
        owner.experts = owners[0].experts
    model.to_empty(device=device).tie_weights()
    decoder.rotary_emb = type(decoder.rotary_emb)(config).to(device)
    if hasattr(decoder.embed_tokens, "embed_scale"):
        decoder.embed_tokens.embed_scale.fill_(config.hidden_size**0.5)
    draw_weights(model)
    _tame(model)
    torch.cuda.empty_cache()
    return model.eval().requires_grad_(False)


def draw_weights(model: torch.nn.Module) -> None:
    """Draws the weights as transformers does."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    factors = [(name, b) for name, b in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in *model.named_parameters(), *factors:
        if weight.ndim > 1 or name.endswith(("bias", "sinks")):
            weight.data.normal_(0, 0.02, generator=generator)
        elif name.endswith("A_log"):
            weight.data.uniform_(0.01, 16, generator=generator).log_()
        else:
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            weight.data.fill_(owner not in ADDING_ONE)


def _tame(model: Any) -> None:
    """As drawn, these families are so chaotic that their bf16 logits could confirm nothing."""
    weights = dict(model.named_parameters())
    for ending, factor in TAMED.get(model.config.model_type, {}).items():
        for name in filter(lambda name: name.endswith(ending), weights):
            weights[name].data.mul_(factor)


def plant_exceptions(model: Any) -> Any:
    generator = torch.Generator(model.device).manual_seed(0)
    for weights in (p.view(-1) for p in model.parameters() if p.ndim == 2):
        count = round(PLANTED_EXCEPTIONS * len(weights))
        places = torch.randint(len(weights), (count,), generator=generator, device=model.device)
        weights[places] = 1e-9
    return model
