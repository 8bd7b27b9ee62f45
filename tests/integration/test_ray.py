"""Runs the tests of `on_ray.py` where Ray, which listens on every interface, has only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..marks import slow

ROOT = Path(__file__).parents[2]
# With processes of its own too, so that none of Ray's outlives the tests.
ISOLATED = "setpriv", "--pdeathsig", "KILL"
ISOLATED += "unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"


@pytest.fixture(autouse=True)
def environment():
    """Takes the place of the agents' server."""


@pytest.mark.parametrize("marks", ["not slow", slow("slow")])
def test_on_a_cluster_of_two_nodes(marks):
    if not shutil.which("setpriv") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs Linux's namespaces, and util-linux")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {
        "PYTHONPATH": paths,
        "OMP_NUM_THREADS": "1",
        "RAY_worker_niceness": "0",  # or any other work on the machine would starve the engines
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "disabled",  # or Ray would write a token into the home folder
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes 127.0.0.1 every node's address
    }
    inner = sys.executable, "-m", "pytest", Path(__file__).with_name("on_ray.py"), "-m", marks
    assert subprocess.run([*ISOLATED, *inner], cwd=ROOT, env=os.environ | settings).returncode == 0
