import pytest


def slow(*values):
    """One case of a parametrised test that `make test` runs only on a GPU."""
    return pytest.param(*values, marks=pytest.mark.slow)
