"""The executor in plain PyTorch, which is also the reference for the kernels."""
