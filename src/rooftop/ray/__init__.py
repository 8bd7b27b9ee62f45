"""Engines on a Ray cluster, one for each GPU. Only `generate` is public."""

from ..batch import require_extra

require_extra("ray")

from .data import generate  # noqa: E402

__all__ = ["generate"]
