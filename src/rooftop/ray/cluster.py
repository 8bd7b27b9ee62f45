"""Joins a cluster, and says which engines are to run on it."""

import contextlib
import gc
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray

from ..batch.identity import pinned
from ..engine import Engine
from ..engine.checkpoint import OWN_DRAFTERS
from ..runtime.checks import integer

CONNECT_SECONDS = 10

logger = logging.getLogger("rooftop")


@contextlib.contextmanager
def joining(address: str) -> Iterator[None]:
    """Refuses the addresses for which Ray would start a cluster, or connect through its client."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        _check_head(address)
    ray.init(address, logging_level=logging.WARNING)
    try:
        yield
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"the cluster failed: {error}") from None
    finally:
        ray.shutdown()


def _check_head(address: str) -> None:
    """Ray would try a wrong address for many minutes, and ignore Ctrl-C meanwhile."""
    host, _, port = address.rpartition(":")
    if "://" in host or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"--ray must be the head's HOST:PORT, or auto, not {address!r:.80}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise OSError(f"no Ray cluster answers at {address}: {error}") from None


@dataclass(frozen=True)
class Engines:
    loading: Mapping[str, Any]  # the arguments of `Engine.from_pretrained`
    count: int

    @classmethod
    def on_cluster(cls, loading: Mapping[str, Any], count: int | None) -> Self:
        """Takes every GPU that the cluster has now, unless `count` is given."""
        if (device := loading.get("device") or "cuda") not in ("cpu", "cuda"):
            raise ValueError(f"Ray chooses the GPUs, so device must be cuda or cpu, not {device}")
        if not ray.is_initialized():  # or Ray would start a cluster
            raise RuntimeError('join a cluster first, with ray.init("auto") or its address')
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if count is None and (device == "cpu" or not gpus):
            cause = "the device is cpu" if device == "cpu" else "the cluster has no GPU"
            raise ValueError(f"{cause}, so give the number of replicas")
        count = gpus if count is None else integer("replicas", count, 1)
        kind, spare = ("GPU", 0) if device == "cuda" else ("CPU", 1)  # for Ray Data's own tasks
        if (free := int(ray.available_resources().get(kind, 0))) < count + spare:
            message = "The cluster has %d free %ss for %d engines, so they may wait for more."
            logger.warning(message, free, kind, count)
        places = {key: loading.get(key) for key in ("model", "adapter", "tokenizer")}
        if loading.get("drafter") not in OWN_DRAFTERS:
            places["drafter"] = loading.get("drafter")
        paths = {k: Path(v).expanduser() for k, v in places.items() if isinstance(v, str | Path)}
        # A worker has another working folder.
        folders = {key: str(path.absolute()) for key, path in paths.items() if path.is_dir()}
        chosen = {
            "device": device,
            "revision": pinned(loading["model"], loading.get("revision"), loading.get("token")),
        }
        return cls({"kv_tokens": "max", **loading, **folders, **chosen}, count)

    @property
    def resources(self) -> dict[str, Any]:
        """Gives what one engine takes."""
        return {"num_gpus" if self.loading["device"] == "cuda" else "num_cpus": 1}

    def load(self) -> Engine:
        engine = Engine.from_pretrained(**self.loading)
        gc.freeze()  # a full collection over PyTorch's objects would leave the card idle
        return engine
