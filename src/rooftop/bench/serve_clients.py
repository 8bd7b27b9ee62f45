"""The clients of `bench serve`. A script, so that they share no GIL with the server.

It reads {"url", "rounds"} as JSON. A round is a list of [path, body], all sent at once, each on a
connection that is already open. It writes each stream's times and chunks, round by round.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit


def stream(connection: HTTPConnection, path: str, body: bytes) -> dict[str, Any]:
    start = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    text = response.readline()
    first = time.perf_counter()
    text += response.read()
    return {"start": start, "first": first, "end": time.perf_counter(), "text": text.decode()}


def main() -> None:
    plan = json.load(sys.stdin)
    clients = max(map(len, plan["rounds"]))
    connections = [
        HTTPConnection(urlsplit(plan["url"]).netloc, timeout=120) for _ in range(clients)
    ]
    for connection in connections:
        connection.connect()
    results = []
    with ThreadPoolExecutor(clients) as threads:
        for requests in plan["rounds"]:
            paths = [path for path, _ in requests]
            bodies = [json.dumps(body).encode() for _, body in requests]
            results.append(list(threads.map(stream, connections, paths, bodies)))
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
