"""The package as users get it: built, and installed away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from shardsets import make_shards

ROOT = Path(__file__).resolve().parents[2]
JOB = """
import shardline as sl

train = (
    sl.shards("data/s-{000..001}.tar", seed=0)
    .shuffle(10)
    .decode(jpg=sl.image.random_resized_crop(24, flip=True))
    .to_tuple("jpg", "cls")
    .map(lambda sample: sample)
    .batched(8)
    .parallel(2)
    .to_device("cpu", normalize="imagenet")
)
print(sl.__file__, [tuple(images.shape) for images, _ in train])
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def test_a_wheel_built_from_the_sdist_runs_the_main_job_and_has_types(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=tmp_path / "source")

    # The new environment sees this one's packages, to spare gigabytes, but not its editable shardline.
    venv.create(tmp_path / "env")
    python, (packages,) = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/python*/site-packages")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    home = tmp_path / "home"
    make_shards(home / "data", [10, 6], images=True)
    (home / "job.py").write_text(JOB)
    assert run(python, "job.py", cwd=home) == f"{packages}/shardline/__init__.py {[(8, 3, 24, 24)] * 2}\n"
    assert "16" in run(tmp_path / "env/bin/shardline", "info", "data", cwd=home)

    (home / "typed.py").write_text(JOB + 'reveal_type(train)\ntrain.batched("8")\n')
    report = run(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py", cwd=home, check=False
    )
    assert 'Revealed type is "shardline.pipeline.Pipeline"' in report
    assert 'incompatible type "str"; expected "int"' in report and "Found 1 error" in report
