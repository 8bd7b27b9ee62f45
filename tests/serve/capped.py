"""A server over `Ledger` under a memory cap, as a process. It runs until its input closes."""

import gc
import resource
import sys
from pathlib import Path

from rooftop.engine.generation import Inbox

from .servers import ledger_engine, served

CAP_BYTES = 900 << 20  # beyond what the idle server has


def memory_of(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def main():
    put = Inbox.put

    def put_with_alternatives(inbox, event):  # which `Ledger` does not make
        count = event.request.sampling.top_logprobs
        put(inbox, event._replace(top_logprobs={300 + i: i - 20.5 for i in range(count)}))

    Inbox.put = put_with_alternatives
    with served(ledger_engine(context=2048, kv_tokens=1 << 15), grace_seconds=0) as server:
        gc.freeze()
        cap = memory_of("self", "VmData") + CAP_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
