import pytest

from rooftop.attnres import eager
from rooftop.attnres.memo import Memo

from ..emulator import EmulatedCard


class CardWithClusters(EmulatedCard):
    is_portable = False
    multiprocessors = 8


@pytest.fixture
def device(where, monkeypatch):
    """For tensors that are to reach the reference, the emulated kernels or the real ones."""
    if where == "gpu":
        return "cuda"
    if where == "emulated":
        monkeypatch.setattr(eager, "card_of", lambda device: CardWithClusters())
        # What is remembered for CPU tensors runs the reference.
        monkeypatch.setattr(eager, "step", Memo(eager.Step))
        monkeypatch.setattr(eager, "mix", Memo(eager.Mix))
        monkeypatch.setattr(eager, "mix_backward", Memo(eager.MixBackward))
    return "cpu"
