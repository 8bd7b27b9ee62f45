"""Tells which requests belong to one conversation, so that they can go to one replica."""

import hashlib
import re
import secrets
from collections import OrderedDict

from ..serve.errors import ApiError
from ..serve.wire import from_json, to_json

MAX_RESPONSES = 1 << 18  # whose sessions are remembered
RESPONSE_ID = re.compile(rb'"id":"(resp_[0-9a-f]+)"')


class Sessions:
    def __init__(self) -> None:
        self._of_responses = OrderedDict[str, str]()

    def of_request(self, content: bytes, named: str | None) -> str:
        """A request that is no conversation, or is malformed, may go to any replica."""
        try:
            body = from_json(content)
        except (ValueError, RecursionError, ApiError):
            body = None
        if not isinstance(body, dict):
            body = {}
        if isinstance(id := body.get("previous_response_id"), str) and id in self._of_responses:
            self._of_responses.move_to_end(id)
            return self._of_responses[id]
        key = named or _opening(body.get("messages") or body.get("input"))
        if not key:
            return secrets.token_hex(16)
        system = _text(body.get("system") or body.get("instructions")) * (not named)
        return hashlib.sha256(to_json([key, system]).encode()).hexdigest()[:32]

    def remember(self, session: str, reply: bytes) -> None:
        """Takes the start of a reply of /v1/responses, whole or streamed."""
        if found := RESPONSE_ID.search(reply):
            self._of_responses[found[1].decode()] = session
            if len(self._of_responses) > MAX_RESPONSES:
                self._of_responses.popitem(last=False)


def _opening(turns: object) -> list[str]:
    """Lists the texts up to the first question, which every later turn repeats."""
    if not isinstance(turns, list):
        return [turns] if isinstance(turns, str) else []
    texts = []
    for turn in turns:
        if isinstance(turn, dict):
            texts.append(_text(turn.get("content")))
            if turn.get("role") == "user":
                break
    return texts


def _text(content: object) -> str:
    """Leaves out all but the text, since clients move `cache_control` from turn to turn."""
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))
