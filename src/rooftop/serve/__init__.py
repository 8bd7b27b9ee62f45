"""An OpenAI-compatible HTTP server over the engine. `rooftop serve` is its only public face."""

import importlib.util

EXTRA = ("prometheus_client", "pydantic", "starlette", "uvicorn")


def require_extra() -> None:
    """Raises unless the extra `serve` is installed, which this package's modules import."""
    if missing := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"the server needs {missing[0]}: pip install 'rooftop[serve]'")
