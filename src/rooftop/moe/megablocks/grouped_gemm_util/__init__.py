"""`megablocks.grouped_gemm_util`, which also stands in for the `grouped_gemm` package."""

from . import backend, ops

__all__ = ["assert_grouped_gemm_is_available", "backend", "grouped_gemm_is_available", "ops"]


def grouped_gemm_is_available() -> bool:
    return True


def assert_grouped_gemm_is_available() -> None:
    """There is nothing to install."""
