"""The eigenbasis refresh of a SOAP optimizer: one step of power iteration for all layers."""

import time

import torch

import rooftop

device = "cuda" if torch.cuda.is_available() else "cpu"
layers, width = (48, 768) if device == "cuda" else (4, 96)

# Each layer's running mean of G G', whose eigenvalues fall over four decades as real ones do.
torch.manual_seed(0)
directions = rooftop.linalg.qr(torch.randn(layers, width, width, device=device)).Q
covariance = directions * torch.logspace(0, -4, width, device=device) @ directions.mT


def eigenvalues(basis):
    return (basis * (covariance @ basis)).sum(-2)


def refresh(basis, qr):
    order = eigenvalues(basis).argsort(descending=True)
    return qr(covariance @ basis.take_along_dim(order[:, None], -1)).Q


for name, qr in ("PyTorch", torch.linalg.qr), ("Rooftop", rooftop.linalg.qr):
    basis = refresh(torch.eye(width, device=device).expand_as(covariance), qr)
    basis.sum().item()  # waits for the GPU
    start = time.perf_counter()
    for _ in range(8):
        basis = refresh(basis, qr)
    on_diagonal = (eigenvalues(basis).norm() / covariance.norm()).item()
    milliseconds = (time.perf_counter() - start) / 8 * 1e3
    print(f"{name}: {milliseconds:.1f} ms a refresh, {on_diagonal:.2%} on the diagonal")
