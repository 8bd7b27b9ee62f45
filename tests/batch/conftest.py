import pytest

from ..cli.conftest import rooftop  # noqa: F401
from .files import Batch


@pytest.fixture
def batch(rooftop, monkeypatch, saved_llama, tmp_path):  # noqa: F811
    return Batch(rooftop, monkeypatch, saved_llama, tmp_path)
