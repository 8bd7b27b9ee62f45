"""GPU programs that run at the card's measured limit."""

from .engine import Completion, Engine, Launch, Piece, Sampling

__all__ = ["Completion", "Engine", "Launch", "Piece", "Sampling"]
__version__ = "0.1.0"
