from functools import partial

import pytest

from rooftop.linalg import functions, ops

from ..emulator import EmulatedCard, SmallEmulatedCard


@pytest.fixture
def device(where, monkeypatch):
    """For tensors that are to reach the reference, the emulated kernels or the real ones."""
    if where == "gpu":
        return "cuda"
    monkeypatch.setattr(functions, "is_ours", lambda a: True)
    if where != "reference":
        card = SmallEmulatedCard() if where == "small" else EmulatedCard()
        for name in "gelsy", "geqrf", "orgqr", "ormqr", "qr":
            monkeypatch.setattr(ops, name, partial(getattr(ops, f"{name}_on"), card))
    return "cpu"
