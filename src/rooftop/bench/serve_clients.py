"""The clients of `bench serve`. A script, so that they share no GIL with the server.

It reads {"url", "rounds"} as JSON. A round is a list of [path, body], all sent at once, each on a
connection that is already open. It writes each stream's times and text, round by round. While the
clock runs it only collects bytes, so that one thread keeps up with hundreds of streams.
"""

import json
import selectors
import socket
import sys
import time
from typing import Any
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 120
LAST_CHUNK = b"\r\n0\r\n\r\n"


def encoded(host: str, path: str, body: Any) -> bytes:
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


def text_of(response: bytearray) -> str:
    """Joins a response's chunks. Events hold no CR, so sizes and chunks take turns."""
    _, body = response.split(b"\r\n\r\n", 1)
    return b"".join(body.split(b"\r\n")[1::2]).decode()


def exchange(connections: list[socket.socket], requests: list[bytes]) -> dict[str, Any]:
    streams: list[dict[str, Any]] = [{} for _ in requests]
    responses = [bytearray() for _ in requests]
    with selectors.DefaultSelector() as selector:
        cpu = time.process_time()
        for number, request in enumerate(requests):
            streams[number]["start"] = time.perf_counter()
            connections[number].sendall(request)
            selector.register(connections[number], selectors.EVENT_READ, number)
        while selector.get_map():
            for key, _ in selector.select(TIMEOUT_SECONDS) or sys.exit("the server fell silent"):
                stream, response = streams[key.data], responses[key.data]
                response += connections[key.data].recv(1 << 16) or sys.exit("the server hung up")
                if "first" not in stream and b"\ndata: " in response:
                    stream["first"] = time.perf_counter()
                if response.endswith(LAST_CHUNK):
                    stream["end"] = time.perf_counter()
                    selector.unregister(key.fileobj)
                elif response.endswith(b"}") and not response.startswith(b"HTTP/1.1 200"):
                    sys.exit(response.decode())
        cpu = time.process_time() - cpu
    for stream, response in zip(streams, responses, strict=True):
        stream["text"] = text_of(response)
    return {"cpu": cpu, "streams": streams}


def main() -> None:
    plan = json.load(sys.stdin)
    url, clients = urlsplit(plan["url"]), max(map(len, plan["rounds"]))
    connections = [socket.create_connection((url.hostname, url.port)) for _ in range(clients)]
    rounds = ([encoded(url.netloc, *request) for request in each] for each in plan["rounds"])
    json.dump([exchange(connections, requests) for requests in rounds], sys.stdout)


if __name__ == "__main__":
    main()
