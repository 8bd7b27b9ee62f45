"""Inputs, and `rooftop batch` in this process with `Ledger` in the place of its model."""

import json

from ..serve.servers import CHAT, ledger_engine


def questions(count):
    return [
        {"id": n, "prompt": f"question {n % 7}", "max_tokens": 1 + n * 5 % 9} for n in range(count)
    ]


def request(name, url=CHAT, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def json_lines(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def records_in(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


class Batch:
    def __init__(self, rooftop, monkeypatch, model, folder):
        self._rooftop, self.model, self.folder = rooftop, model, folder
        self.out = folder / "out.jsonl"
        self.ledger, self.prepare = None, lambda ledger: None
        monkeypatch.setattr("rooftop.cli.batch.open_engine", self._open)

    def _open(self, model, max_sequences, max_context, **_):
        engine = ledger_engine(sequences=min(max_sequences, 16), context=max_context or 512)
        self.ledger = engine._worker.executor
        self.prepare(self.ledger)
        return engine

    def run(self, content, *options, name="in.jsonl"):
        """Takes rows, text or bytes, or None for the file as it is. Gives the status and stderr."""
        if isinstance(content, list):
            content = json_lines(content)
        if content is not None:
            (self.folder / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        self.ledger = None
        arguments = self.folder / name, "-o", self.out, "-m", self.model, *options
        status, _, said = self._rooftop("batch", *arguments)
        return status, said

    def records(self, content, *options, status=0, **named):
        """Starts afresh."""
        self.out.unlink(missing_ok=True)
        result = self.run(content, *options, **named)
        assert result[0] == status, result[1]
        return records_in(self.out)

    def answers(self, *arguments, **named):
        return [record["generation"] for record in self.records(*arguments, **named)]
