"""What an operator chooses, and the limits that nobody does."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 128  # of one request: its prompts times n
MAX_LOGPROBS = 1 << 22  # that one reply could hold
DEFAULT_LOGPROB_TOKENS = 4096  # the `max_tokens` of a chat that wants log-probs and names none
DEFAULT_QUEUE = 1024
DEFAULT_GRACE_SECONDS = 10
DEFAULT_CLIENT_TIMEOUT = 30

HOST = r"(?:[\w.-]+|\[[0-9a-f:.]+\])"
ORIGIN = rf"[a-z][a-z0-9+.-]*://{HOST}(?::\d+)?"


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str  # of the model
    api_key: str | None = field(default=None, repr=False)
    host: str = "localhost"  # as the operator named it
    address: str = "127.0.0.1"  # on which it listens
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    max_queue: int = DEFAULT_QUEUE  # sequences, running or waiting
    grace_seconds: int = DEFAULT_GRACE_SECONDS
    client_timeout: float = DEFAULT_CLIENT_TIMEOUT  # seconds without progress in a read or a write
    log: Callable[[str], None] | None = None  # takes a line for each request, and must not wait

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ValueError(
                "--api-key must be printable ASCII without spaces, and not empty; "
                "so must ROOFTOP_API_KEY, if it is set"
            )
        origins = _names("--allow-origin", self.allowed_origins, ORIGIN, "https://app.example:8443")
        hosts = _names("--allow-host", self.allowed_hosts, HOST, "llm.example, without a port")
        object.__setattr__(self, "allowed_origins", origins)
        object.__setattr__(self, "allowed_hosts", hosts)


def _names(option: str, given: Sequence[str], form: str, example: str) -> tuple[str, ...]:
    """Spells names as browsers send them, since any other spelling would never match."""
    names = tuple(name.lower().removesuffix("/") for name in given)
    for name in names:
        if name != "*" and not re.fullmatch(form, name, re.ASCII):
            raise ValueError(f"{option} must be * or look like {example}, not {name!r}")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", name) for name in names)
