"""Weights that are DTensors, of which the kernels take the local shard."""

from typing import Any

from torch import Tensor, distributed


def is_dtensor(value: object) -> bool:
    """Recognises a DTensor by duck type, since importing the class loads much of the compiler."""
    return hasattr(value, "to_local")


def local_experts(name: str, parameter: Tensor, group: "distributed.ProcessGroup | None") -> Tensor:
    """A DTensor gives its local shard, if that is what the layer takes it for."""
    if not is_dtensor(parameter):
        return parameter
    from torch.distributed.tensor import Replicate, Shard

    sharded: Any = parameter
    mesh, shards, own = sharded.device_mesh, 1, 0
    for axis, placement in enumerate(sharded.placements):
        if type(placement) is Shard and placement.dim == 0:
            shards *= mesh.size(axis)
            own = own * mesh.size(axis) + mesh.get_local_rank(axis)
        elif type(placement) is not Replicate and mesh.size(axis) > 1:
            raise ValueError(
                f"{name} must hold whole experts on each rank, by Shard(0) or Replicate(), not "
                f"{sharded.placements}: redistribute it, or pass to_local() and sum the results"
            )
    if group is not None:
        ranks, rank = distributed.get_world_size(group), distributed.get_rank(group)
        if (shards, own) != (ranks, rank) or sharded.shape[0] % ranks:
            raise ValueError(
                f"{name} must be divided evenly among the {ranks} ranks of group, in their order, "
                f"but rank {rank} has shard {own} of {shards}, of {sharded.shape[0]} experts"
            )
    local: Tensor = sharded.to_local()
    return local
