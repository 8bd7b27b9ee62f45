"""Prints the peak memory of `rooftop batch` over `Ledger`: `python -m tests.batch.memory ROWS`.

Further arguments are the suffix of the input, and options of the command. It needs Linux.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from rooftop.cli import batch, main

from ..checkpoints import byte_tokenizer, model_of
from ..serve.capped import memory_of
from ..serve.servers import ledger_engine

# In another process, so that its memory does not count.
WRITE = """
import random, sys, pandas
chance, path = random.Random(0), sys.argv[2]
rows = pandas.DataFrame({"id": n, "prompt": f"question {n}", "notes": chance.randbytes(500).hex()}
                        for n in range(int(sys.argv[1])))
if path.endswith("jsonl"):
    rows.to_json(path, orient="records", lines=True)
else:
    getattr(rows, "to_" + path.rpartition(".")[2])(path, index=False)
"""


def measure(rows, suffix="jsonl", *options):
    with tempfile.TemporaryDirectory() as folder:
        source, out = f"{folder}/in.{suffix}", Path(folder, "out.jsonl")
        subprocess.run([sys.executable, "-c", WRITE, rows, source], check=True)
        model_of("llama3").save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        batch.open_engine = lambda *_, **__: ledger_engine(sequences=256, kv_tokens=1 << 15)
        sys.argv = ["rooftop", "batch", source, "-o", str(out), "-m", folder, "--max-tokens", "4"]
        sys.argv += options
        before = memory_of("self", "VmRSS")
        with contextlib.suppress(SystemExit):
            main()
        peak = memory_of("self", "VmHWM")
        with out.open() as records:
            count = sum(1 for _ in records)
        print(f"{count} records: {peak / 1e6:.0f} MB at the peak, {before / 1e6:.0f} MB before")


if __name__ == "__main__":
    measure(*sys.argv[1:])
