"""Small random checkpoints, built so that every tensor and every setting shows in the logits."""

import copy
import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # so that its answers stay the same
SMOLLM_EXCEPTIONS = 0.018e-2  # to packing, in the worst of its phases' matrices
VOCABULARY = 331

COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def _case(family, hidden, heads, kv_heads, inner, rope=None, **more):
    return {
        **COMMON,
        "model_type": family,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **(rope or {})},
        **more,
    }


SHORT = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0}
LINEAR = {"rope_type": "linear", "factor": 3.0}
BIASES = {"attention_bias": True, "mlp_bias": True}

# Query-to-KV ratios of 1, 3, 4, 7, 8 and 12, each page size, and sizes that need padding.
CASES = {
    "llama": _case("llama", 96, 3, 1, 200, tie_word_embeddings=True),
    "llama3": _case("llama", 128, 8, 2, 256, LLAMA3 | SHORT, head_dim=64),
    "llama-biases": _case("llama", 132, 2, 2, 1101, LINEAR, head_dim=50, **BIASES),
    "mistral": _case("mistral", 72, 12, 1, 136, head_dim=24, sliding_window=None),
    "qwen2": _case("qwen2", 112, 7, 1, 144, YARN | SHORT),
    "qwen3": _case("qwen3", 64, 8, 1, 96, head_dim=128, tie_word_embeddings=True),
    "qwen3-wide-heads": _case("qwen3", 64, 4, 2, 96, head_dim=256, attention_bias=True),
}


def _gemma(family, layer_types, full_rope, **more):
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_theta": 900.0, **full_rope},
    }
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in layer_types]
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds, "sliding_window": WINDOW}
    return _case(family, 72, 4, 2, 104, head_dim=32, **layers) | {"rope_parameters": ropes} | more


def _longrope(pairs, original):
    short, long = [1 + i / 9 for i in range(pairs)], [2.0 + i for i in range(pairs)]
    rope = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope": rope, "original_max_position_embeddings": original, "pad_token_id": None}


WINDOW = 37
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def _hybrid(family, kinds, key_heads, value_heads, **more):
    types = [{"l": "linear_attention", "f": "full_attention"}[kind] for kind in kinds]
    layers = {"num_hidden_layers": len(types), "layer_types": types, "head_dim": 32}
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return _case(family, 72, 4, 2, 104, {"partial_rotary_factor": 0.25}, **layers | heads | more)


SHARED = EXPERTS | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 40}
# Recurrent layers beside gated attention.
HYBRIDS = {
    "qwen3.5": _hybrid("qwen3_5_text", "lfl", 1, 2, tie_word_embeddings=True),
    "qwen3.5-moe": _hybrid("qwen3_5_moe_text", "lf", 1, 1, **SHARED, attention_bias=True),
    "qwen3-next": _hybrid("qwen3_next", "flf", 2, 4, **SHARED, head_dim=40)
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
}

# Experts, windows, and layers that differ.
MORE_CASES = {
    "qwen3-moe": _case("qwen3_moe", 64, 4, 2, 96, head_dim=32, **EXPERTS)
    | {"moe_intermediate_size": 40, "norm_topk_prob": True},
    "qwen3-moe-some-dense": _case("qwen3_moe", 64, 4, 2, 136, **EXPERTS)
    | {"moe_intermediate_size": 24, "num_hidden_layers": 4}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "olmoe": _case("olmoe", 96, 4, 2, 48, **EXPERTS, clip_qkv=1.5, pad_token_id=None),
    "mixtral": _case("mixtral", 72, 3, 1, 136, num_local_experts=8, num_experts_per_tok=2),
    "mistral-window": _case("mistral", 72, 4, 2, 136, sliding_window=WINDOW),
    "qwen2-window": _case("qwen2", 64, 4, 1, 96, **SLIDING, max_window_layers=1),
    "phi3": _case("phi3", 96, 4, 2, 136, **_longrope(12, original=512)),
    "phi3-partial": _case("phi3", 96, 3, 1, 136, **_longrope(12, original=64))
    | {"partial_rotary_factor": 0.75, "sliding_window": WINDOW, "tie_word_embeddings": True},
    "smollm3": _case("smollm3", 64, 4, 2, 96, no_rope_layer_interval=2, pad_token_id=None),
    "gemma3": _gemma("gemma3_text", "sfs", LINEAR, query_pre_attn_scalar=24),
    "gemma4-e2b": _gemma("gemma4_text", "ssfsf", PROPORTIONAL, global_head_dim=64)
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCABULARY}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    "gemma4-31b": _gemma("gemma4_text", "sf", PROPORTIONAL, global_head_dim=512)
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4-26b": _gemma("gemma4_text", "sf", PROPORTIONAL, global_head_dim=64)
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 12}
    | {"top_k_experts": 3, "moe_intermediate_size": 40},
    "gpt-oss": _case("gpt_oss", 96, 4, 2, 64, YARN | SHORT | {"truncate": False}, head_dim=32)
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": WINDOW}
    | {"swiglu_limit": 1.25, "swiglu_alpha": 1.5},
    **HYBRIDS,
}

# For the GPU: work for every block, more than eight strips, windows past a span, real head sizes.
WIDE = {"hidden_size": 1152, "intermediate_size": 2200}
WIDE_CASES = {
    "wide": CASES["qwen3"] | WIDE | {"num_key_value_heads": 4},
    "wide-window": MORE_CASES["mistral-window"] | {"head_dim": 128, "sliding_window": 300},
    "wide-moe": MORE_CASES["qwen3-moe"] | WIDE | {"num_experts": 130, "num_experts_per_tok": 8},
    "wide-experts": MORE_CASES["mixtral"] | WIDE | {"num_local_experts": 5},
    "wide-gemma": MORE_CASES["gemma4-e2b"]
    | {"hidden_size": 1152, "num_attention_heads": 16, "head_dim": 256, "global_head_dim": 512}
    | {"sliding_window": 200, "hidden_size_per_layer_input": 256},
    "wide-hybrid": _hybrid("qwen3_5_moe_text", "llf", 16, 48, **SHARED, head_dim=256)
    | {"hidden_size": 1152, "num_attention_heads": 12, "num_experts": 256}
    | {"num_experts_per_tok": 8},
    "wide-odd-heads": CASES["qwen3"] | {"head_dim": 200},
}


def _has_offset_gains(config):
    return config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next"))


def random_model(settings, seed=0):
    """A float32 model whose weights are exact in bf16."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for layer in model.model.layers if "swiglu_limit" in settings else ():
        # transformers 5.17 does not read these two.
        layer.mlp.experts.alpha, layer.mlp.experts.limit = config.swiglu_alpha, config.swiglu_limit
    return randomise(model, seed)


def randomise(model, seed):
    config, generator = model.config, torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "q_norm" in name and "gemma4" in config.model_type:  # whose scores have no other scale
            values = (1 + 0.3 * noise) / len(noise) ** 0.5
        elif "norm" in name:
            values = (not _has_offset_gains(config) or "linear_attn" in name) + 0.3 * noise
        elif name.endswith(("router.scale", "per_expert_scale")):
            values = (1 + 0.3 * noise) * (len(noise) ** 0.5 if "router.scale" in name else 1)
        elif name.endswith("sinks"):  # so that they weigh about as much as the rest
            values = 3 + noise
        elif name.endswith("A_log"):  # so that heads remember from a few tokens to hundreds
            values = torch.linspace(-5, -1, len(noise)) + 0.3 * noise
        elif name.endswith("bias"):
            values = 0.5 * noise
        elif "embed_tokens" in name:
            values = 0.3 * noise
        else:
            values = 1.3 * noise / parameter.shape[-1] ** 0.5
        parameter.requires_grad_(False).copy_(values.bfloat16())
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_((0.5 + 0.4 * torch.rand(1, generator=generator)).bfloat16())
    return model


def with_separated_routers(model):
    """A copy whose router logits never nearly tie, so that rounding cannot change an expert.

    The first columns of the residual hold each token's own ranking. Nothing else writes them, and
    each router reads them in an order of its own.
    """
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    count, table = model.config.num_experts, model.model.embed_tokens.weight
    table[:, :count] = torch.rand(len(table), count, generator=generator).argsort() / 8 - 0.5
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.bias", "router.bias", "down_proj_bias")) or (
            name.endswith("down_proj") and model.config.model_type == "gpt_oss"
        ):
            parameter[..., :count] = 0
        elif any(writer in name for writer in ("o_proj", "out_proj", "down_proj")):
            parameter[..., :count, :] = 0
        elif "post_attention_layernorm" in name:
            parameter[:count] = not _has_offset_gains(model.config)
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            order = torch.randperm(count, generator=generator)
            parameter.copy_(2 * torch.eye(*parameter.shape)[order])
    return model


@functools.cache
def model_of(case):
    """Shared between tests, which must not change it."""
    return random_model((CASES | MORE_CASES | WIDE_CASES)[case])


def random_ids(count, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, vocabulary, (count,), generator=generator).tolist()


def byte_tokenizer():
    """Like Llama 3's: byte-level, with a BOS from both itself and its template.

    It has fewer tokens than the models have rows.
    """
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 11,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick brown fox jumps over the lazy dog as wizards brew naïve coffee ☕ 日本語"
    core.train_from_iterator([text], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = (
        "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
