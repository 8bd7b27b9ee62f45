"""Answers a file of requests, and resumes. `rooftop batch` is its only public face."""

import importlib.util

from .. import serve


def require_extra(name: str = "batch") -> None:
    """Raises unless the extra `batch` or `ray` is installed. Each includes the one before."""
    modules = (*serve.EXTRA, "pyarrow", *["ray"] * (name == "ray"))
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise RuntimeError(f"this needs {missing[0]}: pip install 'rooftop[{name}]'")
