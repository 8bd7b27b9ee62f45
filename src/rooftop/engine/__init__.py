"""The LLM engine. Only the names below are public."""

from .engine import Engine
from .options import Launch, Sampling
from .results import Completion, Piece

__all__ = ["Completion", "Engine", "Launch", "Piece", "Sampling"]
