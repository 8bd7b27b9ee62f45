"""GPU programs that run at the card's measured limit."""

from . import attnres, linalg, moe, probes
from .engine import Completion, Engine, Generation, Launch, Piece, Sampling
from .version import __version__

__all__ = [
    "Completion",
    "Engine",
    "Generation",
    "Launch",
    "Piece",
    "Sampling",
    "__version__",
    "attnres",
    "linalg",
    "moe",
    "probes",
]
