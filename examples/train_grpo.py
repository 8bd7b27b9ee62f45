"""Teaches SmolLM2 to answer briefly, with TRL's GRPO. Rooftop samples, and sleeps in between.

It needs `pip install trl`. Usage: python train_grpo.py [STEPS [LEARNING_RATE [MODEL]]]
"""

import sys
import tempfile

import huggingface_hub
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import rooftop

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

defaults = "30", "2e-5", "HuggingFaceTB/SmolLM2-135M-Instruct"
steps, rate, name = (*sys.argv[1:], *defaults[len(sys.argv) - 1 :])
topics = "the moon", "rain", "a violin", "bread", "an owl", "a glacier", "chess", "a bridge"
chats = [[{"role": "user", "content": f"What is {topic}?"}] for topic in topics]

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
engine = rooftop.Engine.from_pretrained(name, max_context=512)


def rollout(prompts: list, trainer: GRPOTrainer) -> dict[str, list]:
    """TRL lists each prompt once for each of its samples."""
    n = trainer.num_generations
    engine.wake()
    engine.update_weights(trainer.model)
    samples = engine.generate_batch(
        prompts[::n],
        n=n,
        max_tokens=trainer.args.max_completion_length,
        temperature=trainer.temperature,
        logprobs=True,
        logprobs_mode="processed",  # the trainer divides its logits by the temperature too
        seed=trainer.state.global_step,
    )
    engine.sleep(discard=True)  # the next rollout brings all the weights anyway
    return {
        "prompt_ids": [engine.encode(prompt) for prompt in prompts],
        "completion_ids": [sample.token_ids for sample in samples],
        "logprobs": [sample.logprobs for sample in samples],
    }


def brevity(completions: list, **_: object) -> list[float]:
    return [-len(turns[0]["content"]) / 100 for turns in completions]


with engine, tempfile.TemporaryDirectory() as folder:
    has_gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        folder,
        max_steps=int(steps),
        learning_rate=float(rate),
        per_device_train_batch_size=32 if has_gpu else 4,
        num_generations=8 if has_gpu else 4,
        max_completion_length=96 if has_gpu else 12,
        temperature=0.7,
        bf16=True,  # so that the trainer rounds its weights as the engine does
        use_cpu=not has_gpu,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model,
        reward_funcs=brevity,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": chats}),
        processing_class=AutoTokenizer.from_pretrained(name),
        rollout_func=rollout,
    ).train()
