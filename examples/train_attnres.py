"""Trains a tiny transformer twice from the same start: with the residual sum, and with AttnRes.

The text is the bytes of Python's argparse module. Usage: python train_attnres.py [STEPS]
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rooftop.attnres import AttnRes

HIDDEN, HEADS, LAYERS, CONTEXT = 64, 4, 4, 64
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300
device = "cuda" if torch.cuda.is_available() else "cpu"
windows = torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, CONTEXT + 1, 1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))


class Model(nn.Module):
    def __init__(self, attends: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        self.sublayers = nn.ModuleList(make() for make in (Attention, mlp) * LAYERS)
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN, 1e-5) for _ in self.sublayers)
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN, 1e-5), nn.Linear(HIDDEN, 256))
        self.residuals = AttnRes(HIDDEN, LAYERS, block_size=2) if attends else None

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight
        if self.residuals is None:
            for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
                x = x + sublayer(norm(x))
            return self.head(x)

        if not self.training:  # a stream fuses each add into the next read
            stream = self.residuals(x)
            for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
                stream.add(sublayer(stream.read(norm.weight)))
            return self.head(stream.read())

        # The blocks and the prefix are plain tensors, so a checkpoint can take and return them.
        state = (x,)
        for layer in range(LAYERS):
            state = checkpoint(self.layer, layer, *state, use_reentrant=False)
        return self.head(self.residuals(state, 2 * LAYERS))

    def layer(self, number: int, *state: Tensor) -> tuple[Tensor, ...]:
        for i in 2 * number, 2 * number + 1:
            x = self.residuals(state, i, self.norms[i].weight)  # the norm is fused into the read
            state = self.residuals.add(state, i, self.sublayers[i](x))
        return state


def loss_of(model: Model) -> Tensor:
    batch = windows[torch.randint(len(windows), [8])].to(device)
    return F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])


def train(attends: bool) -> list[float]:
    torch.manual_seed(0)
    model = Model(attends).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, loss_of(model.eval()).item()]


curves = {"sum": train(False), "attnres": train(True)}
span = max(steps // 10, 1)
for start in range(0, steps, span):
    part = slice(start, min(start + span, steps))
    means = (f"{name} {statistics.mean(c[part]):.3f}" for name, c in curves.items())
    print(f"step {start:4}:", *means, sep="  ")
print("inference:", *(f"{name} {c[-1]:.3f}" for name, c in curves.items()), sep="  ")
