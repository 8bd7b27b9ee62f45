"""Ray's own command line, on loopback and without the dashboard or a node's agent for it."""

import signal
import sys

import psutil
from ray import _raylet
from ray._private import ray_constants, services
from ray._private.node import Node

AGENTS_PORTS = "METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"


def run_ray():
    from ray.scripts.scripts import main

    interfaces = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert interfaces == ["lo"], "this needs the namespace of test_ray.py"
    python_for = services._build_python_executable_command_memory_profileable

    def without_agent(component, *more):
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return [sys.executable, __file__] if is_agent else python_for(component, *more)

    # The dashboard asks clouds' metadata addresses, even without usage statistics.
    Node.start_api_server = lambda *_, **__: None
    services._build_python_executable_command_memory_profileable = without_agent
    # Or it would refuse a second node, or look for a route out to learn its own address.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
    main()


def stand_in_for_the_agent():
    """A raylet waits for its agent's ports, of which -1 means none, and ends if the agent does."""
    given = dict(argument.split("=", 1) for argument in sys.argv if "=" in argument)
    for port in AGENTS_PORTS:
        name = getattr(_raylet, f"{port}_PORT_NAME")
        _raylet.persist_port(given["--session-dir"], given["--node-id"], name, -1)
    signal.pause()


if __name__ == "__main__":
    stand_in_for_the_agent() if sys.argv[1].endswith("agent.py") else run_ray()
