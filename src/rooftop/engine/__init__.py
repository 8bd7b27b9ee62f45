"""The LLM engine. Only the names below are public."""

from .engine import Engine
from .generation import Generation
from .options import Launch, Sampling
from .results import Completion, Piece, Stats
from .text.prompts import ContextError
from .text.tokenizer import Tokenizer

__all__ = [
    "Completion",
    "ContextError",
    "Engine",
    "Generation",
    "Launch",
    "Piece",
    "Sampling",
    "Stats",
    "Tokenizer",
]
