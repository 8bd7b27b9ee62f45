import pytest

from rooftop.engine.cuda.sampler import masks
from rooftop.engine.text.grammars import MatcherPool


@pytest.fixture
def before_masks(monkeypatch):
    """Takes a function for the masks' thread to call before each answer. No step waits for it."""
    hooks, fill = [], MatcherPool.fill

    def hooked(*given):
        for hook in hooks:
            hook()
        fill(*given)

    monkeypatch.setattr(MatcherPool, "fill", hooked)
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0)
    return hooks
