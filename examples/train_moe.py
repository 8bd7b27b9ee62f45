"""Trains a small OLMoE twice from the same start: with transformers' own experts, and with ours.

The text is the bytes of Python's argparse module. Usage: python train_moe.py [STEPS]
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, OlmoeConfig

import rooftop

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300
device = "cuda" if torch.cuda.is_available() else "cpu"
windows = torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, 64, 1)


def train(implementation: str) -> list[float]:
    torch.manual_seed(0)
    config = OlmoeConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        eos_token_id=0,
        output_router_logits=True,  # adds the load-balancing loss
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    optimiser = torch.optim.AdamW(model.to(device).parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), [8])].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


rooftop.moe.register()
curves = {name: train(name) for name in ("eager", "rooftop")}
span = max(steps // 10, 1)
for start in range(0, steps, span):
    means = (f"{name} {statistics.mean(c[start : start + span]):.3f}" for name, c in curves.items())
    print(f"step {start:4}:", *means, sep="  ")
