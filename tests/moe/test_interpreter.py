import inspect
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from rooftop.moe import gemm, reference

pytest.importorskip("triton")

TOPICS = ("native", "routing", "experts", "megablocks_ops")


def test_every_kernel_has_a_reference_of_the_same_signature():
    from rooftop.moe import kernels

    for name in kernels.__all__:
        modules = [module for module in (kernels, gemm) if hasattr(module, name)]
        signatures = {inspect.signature(getattr(module, name)) for module in modules}
        assert signatures == {inspect.signature(getattr(reference, name))}


def test_the_kernels_pass_the_same_tests_in_tritons_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("Triton 3.6's interpreter needs numpy below 2.4")
    files = [Path(__file__).with_name(f"test_{n}.py") for n in TOPICS]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "interpreted", *files]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
