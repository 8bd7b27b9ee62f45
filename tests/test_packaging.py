"""An installed copy runs the main job away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rooftop import Engine

from .marks import slow

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.network


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", slow("git")])
def test_an_installed_copy_generates(origin, saved_llama, tmp_path):
    if origin == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source distribution
        (package,) = tmp_path.glob("*-py3-none-any.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, package)
    if origin == "wheel":
        for pattern in ("*.cu", "*.cuh", "py.typed"):
            shipped, written = ({p.name for p in d.rglob(pattern)} for d in (site, ROOT / "src"))
            assert shipped == written

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    arguments = "generate", "the fox", "--raw", "--max-tokens", "6", "--model", saved_llama
    with Engine.from_pretrained(saved_llama) as engine:
        expected = engine.generate("the fox", max_tokens=6).text
    assert python(site / "bin" / "rooftop", *arguments, **outside) == expected + "\n"
    locate = "import importlib.util as u; print(u.find_spec('rooftop').origin)"
    assert python("-c", locate, **outside).startswith(str(site))
