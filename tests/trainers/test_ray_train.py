"""What two Ray Train workers saw in ray_cases.py, on a Ray that is kept to this machine's loopback."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from launching import check_epochs, check_refused, environment, reports
from local_ray import cluster, confined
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


@contextmanager
def barred():
    """A confined environment whose Python processes also have no way to leave loopback."""
    with confined(environment()) as (env, outward):
        env["PYTHONPATH"] = f"{HERE / 'loopback'}:{HERE}:{env['PYTHONPATH']}"
        env["HOSTS_REACHED"] = f"{env['HOME']}/hosts.txt"
        (hosts := Path(env["HOSTS_REACHED"])).touch()
        subprocess.run([sys.executable, "-c", PREFLIGHT], env=env, check=True)
        assert set(hosts.read_text().split()) <= {"loopback"} and outward == []
        yield env
        assert set(hosts.read_text().split()) == {"loopback"} and outward == []


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("ray"))
    with barred() as base, cluster(base) as (env, _), (folder / "output.txt").open("w") as output:
        command = [sys.executable, HERE / "ray_cases.py"]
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
