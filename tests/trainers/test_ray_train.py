"""What two Ray Train workers saw in ray_cases.py, on a Ray that is kept to this machine's loopback."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from faulty_http import serve
from launching import check_epochs, check_refused, environment, reports
from trainer_checks import HERE, with_data

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

# Asks, without starting Ray, what it would do in this environment.
PREFLIGHT = """
import os, sitecustomize
assert sitecustomize.LOOPBACK
from ray._common.usage import usage_lib
from ray._private import ray_constants, services
assert not ray_constants.ENABLE_RAY_CLUSTER and services.get_node_ip_address() == "127.0.0.1"
assert not usage_lib.usage_stats_enabled()
config = os.path.expanduser("~/ray_bootstrap_config.yaml")
assert os.path.exists(config) and usage_lib.get_cluster_config_to_report(config).cloud_provider == "local"
"""
# By ray.init: `ray start` tells Ray's makers that statistics are off. A TPU would be looked up in cloud metadata.
HEAD = """
import sys, ray
context = ray.init(
    address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0,
    resources={"TPU": 0}, object_store_memory=80 << 20, _temp_dir=sys.argv[1], log_to_driver=False,
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextmanager
def confined():
    """An environment in which Ray has no reason to leave loopback, and its Python processes no way."""
    outward = []
    with (
        tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as home,  # short, for its sockets' names
        serve(Path(home), intercept=lambda handler: outward.append(handler.path)) as proxy,
    ):
        # Even with statistics off, Ray asks the clouds' metadata services unless this file names a provider.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {k: v for k, v in environment().items() if not k.startswith("RAY_") and not k.lower().endswith("_proxy")}
        env |= {
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, in place of the route to a public address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "http_proxy": proxy.url,
            "https_proxy": proxy.url,
            "no_proxy": "127.0.0.1,localhost",
            "PYTHONPATH": f"{HERE / 'loopback'}:{HERE}:{env['PYTHONPATH']}",
            "HOSTS_REACHED": f"{home}/hosts.txt",
        }
        (hosts := Path(env["HOSTS_REACHED"])).touch()
        subprocess.run([sys.executable, "-c", PREFLIGHT], env=env, check=True)
        assert set(hosts.read_text().split()) <= {"loopback"} and outward == []
        yield env
        assert set(hosts.read_text().split()) == {"loopback"} and outward == []


@contextmanager
def cluster(env):
    """The address of a new one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD, env["HOME"]], env=env, text=True, **pipes) as head:
        try:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
        finally:
            family = psutil.Process(head.pid).children(recursive=True)
            head.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                head.wait(30)
            head.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("ray"))
    with confined() as env, cluster(env) as address, (folder / "output.txt").open("w") as output:
        command, env = [sys.executable, HERE / "ray_cases.py"], env | {"RAY_ADDRESS": address}
        done = subprocess.run(command, cwd=folder, env=env, stdout=output, stderr=output)
        assert done.returncode == 0, (folder / "output.txt").read_text()[-6000:]
    return reports(folder)


def test_the_example_goes_on_from_the_middle_of_an_epoch_after_a_failure(saw):
    assert [steps[10:] for steps in saw["broken"]] == [steps[:2] for steps in saw["resumed"]]
    check_epochs([broken[:10] + resumed for broken, resumed in zip(saw["broken"], saw["resumed"])], 3)


@pytest.mark.parametrize("case", ["prepared_loader", "prepared_workers"])
def test_prepare_data_loader_gives_exact_epochs(saw, case):
    check_epochs(saw[case], 3)


def test_prepare_data_loader_takes_no_pipeline(saw):
    check_refused(saw["prepared_pipeline"], "AttributeError", "'Pipeline' object")


def test_a_state_that_has_read_ahead_is_refused(saw):
    check_refused(saw["state_under_its_loader"], "StateError", "prepare_data_loader reads ahead")
