"""The PyTorch executor's Gated DeltaNet: the reference for cuda/common/delta.cuh."""

import torch
from torch import Tensor
from torch.nn import functional

from ..executor import Work
from ..kv import KvMemory
from ..models import DeltaNet
from ..program import Recur
from .attention import Run, rms_norm

UNIT_EPSILON = 1e-6  # under the root that gives queries and keys the length 1


def recur(
    phase: Recur,
    projections: Tensor,
    rates: Tensor,
    vectors: dict[str, Tensor],
    runs: list[Run],
    kv: KvMemory,
    epsilon: float,
) -> Tensor:
    """Takes each run's state through its rows, and returns the gated outputs."""
    mixer = phase.mixer
    assert phase.layer is not None
    states = kv.layers[phase.layer].view(torch.float32).view(-1, mixer.state_bytes // 4)
    channels, gates, writing, forgetting = _separated(mixer, projections, rates)
    steps = functional.softplus(forgetting + vectors[phase.step_bias.name])
    decays = (-vectors[phase.log_rate.name].exp() * steps).exp()
    filters = vectors[phase.filters.name].view(-1, mixer.taps)
    outputs = []
    for run in runs:
        state = states[run.work.setup.state]
        if run.work.position == 0:
            state.zero_()
        for rows, snapshot in _stretches(run.work, run.rows):
            inputs = channels[rows], decays[rows], writing[rows].sigmoid()
            outputs.append(_advance(mixer, state, filters, *inputs))
            if snapshot is not None:
                states[snapshot] = state
    normed = rms_norm(torch.cat(outputs), epsilon) * vectors[phase.norm.name]
    return normed.flatten(1) * functional.silu(gates)


def _stretches(work: Work, rows: slice) -> list[tuple[slice, int | None]]:
    """Cuts a run's rows where it is to leave a snapshot."""
    if work.snapshot is None:
        return [(rows, None)]
    cut = rows.start + work.snapshot.position - work.position
    return [(slice(rows.start, cut), work.snapshot.state), (slice(cut, rows.stop), None)]


def _separated(mixer: DeltaNet, projections: Tensor, rates: Tensor) -> tuple[Tensor, ...]:
    """Returns the convolution's channels, the output's gates, and the two rates of each head."""
    groups = mixer.key_heads if mixer.is_interleaved else 1
    sizes = [size // groups for size in (mixer.keys, mixer.keys, mixer.values, mixer.values)]
    *channels, gates = (
        x.flatten(1) for x in projections.unflatten(1, (groups, -1)).split(sizes, 2)
    )
    writing, forgetting = (x.flatten(1) for x in rates.unflatten(1, (groups, -1)).chunk(2, 2))
    return torch.cat(channels, 1), gates, writing, forgetting


def _advance(
    mixer: DeltaNet, state: Tensor, filters: Tensor, channels: Tensor, decays: Tensor, betas: Tensor
) -> Tensor:
    """A state is each head's [key, value] matrix, and then the convolution's latest inputs."""
    size = mixer.key_size * mixer.values
    memory = state[:size].view(mixer.heads, mixer.key_size, mixer.value_size)
    past = state[size:].view(-1, mixer.channels)
    inputs = torch.cat([past, channels])
    past.copy_(inputs[len(channels) :])
    mixed = functional.silu((inputs.unfold(0, mixer.taps, 1) * filters).sum(2))
    queries, keys, values = mixed.split([mixer.keys, mixer.keys, mixer.values], 1)
    queries, keys = _of_each_head(mixer, queries) * mixer.key_size**-0.5, _of_each_head(mixer, keys)
    values = values.view(len(values), mixer.heads, 1, -1)
    outputs = torch.empty_like(values)
    for t, (query, key) in enumerate(zip(queries, keys, strict=True)):
        memory *= decays[t, :, None, None]
        memory.baddbmm_(key.mT, betas[t, :, None, None] * (values[t] - key @ memory))
        outputs[t] = query @ memory
    return outputs[:, :, 0]


def _of_each_head(mixer: DeltaNet, vectors: Tensor) -> Tensor:
    heads = vectors.view(len(vectors), mixer.key_heads, 1, -1)
    units = heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
    return units.repeat_interleave(mixer.heads // mixer.key_heads, 1)
