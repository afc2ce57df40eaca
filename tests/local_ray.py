"""A real Ray that is kept to this machine's loopback."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from faulty_http import serve

# By ray.init: `ray start` tells Ray's makers that statistics are off. A TPU would be looked up in cloud metadata.
HEAD = """
import sys, ray
context = ray.init(
    address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=int(sys.argv[2]), num_gpus=0,
    resources={"TPU": 0}, object_store_memory=int(sys.argv[3]), _temp_dir=sys.argv[1], log_to_driver=False,
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""

# Only `ray start` adds a node in public.
NODE = """
import os, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(
    gcs_address=os.environ["RAY_ADDRESS"], node_ip_address="127.0.0.1", num_cpus=int(sys.argv[2]), num_gpus=0,
    resources={"TPU": 0}, object_store_memory=int(sys.argv[3]), temp_dir=sys.argv[1], include_log_monitor=False,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, no_monitor=True,
), head=False)
print(node.node_id, flush=True)
sys.stdin.read()
"""


@contextmanager
def confined(base):
    """The environment `base`, changed so that Ray has no reason to leave loopback, and what its proxy was asked."""
    outward = []
    with (
        tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as home,  # short, for its sockets' names
        serve(Path(home), intercept=lambda handler: outward.append(handler.path)) as proxy,
    ):
        # Even with statistics off, Ray asks the clouds' metadata services unless this file names a provider.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {k: v for k, v in base.items() if not k.startswith("RAY_") and not k.lower().endswith("_proxy")}
        env |= {
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, in place of the route to a public address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "http_proxy": proxy.url,
            "https_proxy": proxy.url,
            "no_proxy": "127.0.0.1,localhost",
        }
        yield env, outward
    assert outward == []


@contextmanager
def cluster(env, cpus=2, store=80 << 20):
    """A new one: the environment that reaches it, and its head's process."""
    with _running(HEAD, env, cpus, store) as (address, head):
        assert address.startswith("127.0.0.1:")
        yield env | {"RAY_ADDRESS": address}, head


def node(env, cpus=2, store=80 << 20):
    """One more node for the cluster that `env` reaches: its id, and the process whose descendants it is made of."""
    return _running(NODE, env, cpus, store)


@contextmanager
def _running(script, env, cpus, store):
    command = [sys.executable, "-c", script, env["HOME"], str(cpus), str(store)]
    with subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            yield first.stdout.readline().strip(), psutil.Process(first.pid)
        finally:
            family = psutil.Process(first.pid).children(recursive=True)
            first.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                first.wait(30)
            first.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
