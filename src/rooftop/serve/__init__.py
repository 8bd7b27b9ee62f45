"""An OpenAI-compatible HTTP server over the engine. `rooftop serve` is its only public face."""

import importlib.util

EXTRA = ("fastapi", "prometheus_client", "uvicorn")


def require_extra() -> None:
    """The modules of this package import what only the extra `serve` installs."""
    if missing := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"the server needs {missing[0]}: pip install 'rooftop[serve]'")
