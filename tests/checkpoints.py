"""Small random checkpoints, built so that every tensor and every setting shows in the logits."""

import copy
import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

# Query-to-KV ratios of 1, 3, 4, 7, 8 and 12, each page size, and sizes that need padding.
CASES = {
    "llama": _case("llama", 96, 3, 1, 200, tie_word_embeddings=True),
    "llama3": _case("llama", 128, 8, 2, 256, LLAMA3 | SHORT, head_dim=64),
    "llama-biases": _case("llama", 100, 2, 2, 1101, LINEAR, attention_bias=True, mlp_bias=True),
    "mistral": _case("mistral", 72, 12, 1, 136, head_dim=24, sliding_window=None),
    "qwen2": _case("qwen2", 112, 7, 1, 144, YARN | SHORT),
    "qwen3": _case("qwen3", 64, 8, 1, 96, head_dim=128, tie_word_embeddings=True),
    "qwen3-wide-heads": _case("qwen3", 64, 4, 2, 96, head_dim=256, attention_bias=True),
}


def random_model(settings, seed=0):
    """A float32 model whose weights are exact in bf16."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + 0.3 * noise
        elif name.endswith("bias"):
            values = 0.5 * noise
        elif "embed_tokens" in name:
            values = 0.3 * noise
        else:
            values = 1.3 * noise / parameter.shape[1] ** 0.5
        parameter.requires_grad_(False).copy_(values.bfloat16())
    return model


@functools.cache
def model_of(case):
    """Shared between tests, which must not change it."""
    return random_model(CASES[case])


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
