"""Runs the tests of `on_ray.py` where Ray, which listens on every interface, has only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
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
    settings = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    settings |= {
        "PYTHONPATH": paths,
        "OMP_NUM_THREADS": "1",
        "RAY_worker_niceness": "0",  # or any other work on the machine would starve the engines
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",  # so that a dead node is soon missed
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes 127.0.0.1 every node's address
    }
    inner = sys.executable, "-m", "pytest", Path(__file__).with_name("on_ray.py"), "-m", marks
    with tempfile.TemporaryDirectory() as folder:  # `tmp_path` is too long for Ray's sockets
        settings |= {"RAY_TMPDIR": folder, "HOME": folder}  # where Ray keeps the cluster's token
        assert subprocess.run([*ISOLATED, *inner], cwd=ROOT, env=settings).returncode == 0
