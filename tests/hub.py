"""A hub on loopback, with the few routes that downloading needs."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

ROUTES = {
    "info": r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>.+))?",
    "tree": r"/api/models/(?P<name>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)(/(?P<file>.*))?",
    "file": r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self._monkeypatch = cache, monkeypatch
        self.commits = {}  # by name and revision, of which a commit is one
        self.files = {}  # by commit
        self.tokens = {}  # of the private repositories
        self.downloads = []
        url = f"http://127.0.0.1:{self.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        """Commits the folder's files, and returns the commit."""
        commit = _digest(f"{name} {len(self.files)}".encode())
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.files[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.commits[name, branch] = self.commits[name, commit] = commit
        return commit

    def snapshot(self, name, commit):
        return self.cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit

    def forget_listings(self):
        """Makes the cache like one that was filled a file at a time. A new path voids any memo."""
        self.cache = self.cache.rename(self.cache.with_suffix(".moved"))
        self._monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        for listing in self.cache.glob("*/trees/*"):
            listing.unlink()

    def go_down(self):
        self.shutdown()
        self.server_close()

    def go_offline(self):
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        matches = ((route, re.fullmatch(pattern, path)) for route, pattern in ROUTES.items())
        route, found = next(((r, found) for r, found in matches if found), (None, None))
        if not found:
            return self._reply(404)
        name = found["name"]
        is_open = name not in hub.tokens
        if not is_open and self.headers.get("Authorization") != f"Bearer {hub.tokens[name]}":
            return self._reply(401, code="RepoNotFound")
        if (commit := hub.commits.get((name, found["revision"] or "main"))) is None:
            is_known = (name, "main") in hub.commits
            return self._reply(404, code="RevisionNotFound" if is_known else "RepoNotFound")
        files = hub.files[commit]
        if route == "info":
            siblings = [{"rfilename": file} for file in files]
            return self._json({"id": name, "sha": commit, "siblings": siblings})
        if route == "tree":
            return self._json(
                [
                    {"type": "file", "path": file, "size": len(content), "oid": _digest(content)}
                    for file, content in files.items()
                    if file.startswith(found["file"] or "")
                ]
            )
        if found["file"] not in files:
            return self._reply(404, code="EntryNotFound", commit=commit)
        if self.command == "GET":
            hub.downloads.append(found["file"])
        return self._reply(200, files[found["file"]], commit=commit)

    do_HEAD = do_GET

    def _json(self, value):
        self._reply(200, json.dumps(value).encode())

    def _reply(self, status, content=b"", code=None, commit=None):
        self.send_response(status)
        headers = {"Content-Length": len(content), "ETag": f'"{_digest(content)}"'}
        for header, value in (headers | {"X-Error-Code": code, "X-Repo-Commit": commit}).items():
            if value is not None:
                self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
