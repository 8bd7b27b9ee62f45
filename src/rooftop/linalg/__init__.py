"""Batched Householder QR, with the signatures and conventions of PyTorch's own."""

from .functions import geqrf, householder_product, lstsq, ormqr, qr

__all__ = ["geqrf", "householder_product", "lstsq", "ormqr", "qr"]
