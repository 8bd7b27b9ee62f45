"""A model's step as data, which both executors run."""

from .compiler import compile_program
from .phases import (
    FILTER_ROUNDS,
    Advance,
    Attend,
    Buffer,
    CacheSpec,
    Embed,
    EmbedLayers,
    Epilogue,
    Join,
    MatrixSpec,
    Phase,
    Product,
    Program,
    Route,
    Sample,
    Stage,
    TensorSpec,
)

__all__ = [
    "FILTER_ROUNDS",
    "Advance",
    "Attend",
    "Buffer",
    "CacheSpec",
    "Embed",
    "EmbedLayers",
    "Epilogue",
    "Join",
    "MatrixSpec",
    "Phase",
    "Product",
    "Program",
    "Route",
    "Sample",
    "Stage",
    "TensorSpec",
    "compile_program",
]
