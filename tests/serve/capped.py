"""A server over `Ledger` under a memory cap, as a process. It runs until its input closes."""

import gc
import resource
import sys
from pathlib import Path

from rooftop.engine.generation import Inbox

from .servers import ledger_engine, served, with_alternatives

CAP_BYTES = 900 << 20  # beyond what the idle server has


def memory_of(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def main():
    Inbox.put = with_alternatives(Inbox.put)
    with served(ledger_engine(context=2048, kv_tokens=1 << 15), grace_seconds=0) as server:
        gc.freeze()
        cap = memory_of("self", "VmData") + CAP_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
