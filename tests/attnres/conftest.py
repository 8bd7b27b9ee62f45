import pytest

from rooftop.attnres import kernels, ops

from ..emulator import EmulatedCard


class CardWithClusters(EmulatedCard):
    capability = 9, 0
    multiprocessors = 8


@pytest.fixture
def device(where, monkeypatch):
    """For tensors that are to reach the reference, the emulated kernels or the real ones."""
    if where == "gpu":
        return "cuda"
    if where == "emulated":

        def run(function, device, *arguments):
            getattr(kernels, function)(CardWithClusters(), *arguments)

        monkeypatch.setattr(ops, "run", run)
    return "cpu"
