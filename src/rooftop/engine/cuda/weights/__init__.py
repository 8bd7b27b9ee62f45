"""Matrices as the kernels read them."""
