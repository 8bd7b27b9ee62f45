"""Tiny checkpoints from writers that are too heavy to install for every test. See write.py."""

import hashlib
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
DIGESTS = "digests.json"  # of each matrix, as its writer's own code dequantises it


def digest(matrix):
    """Of the values in bf16, where both zeros are one."""
    values = (matrix.bfloat16() + 0).contiguous().view(torch.int16)
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
