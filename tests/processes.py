"""Real processes over gloo, forked from one server so that their imports are made once."""

import datetime

import torch
from torch import distributed, multiprocessing

PRELOADED = [
    "pytest",
    "rooftop.attnres",
    "rooftop.moe",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
]


def on_ranks(check, ranks, folder):
    """Calls `check(rank, ranks)` in each process of a new default group."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    arguments = check, ranks, (folder / "store").as_uri()
    multiprocessing.start_processes(_run, arguments, ranks, start_method="forkserver")


def _run(rank, check, ranks, meeting_place):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", meeting_place, timeout, ranks, rank)
    check(rank, ranks)
    distributed.destroy_process_group()
