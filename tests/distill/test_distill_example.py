import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardline as sl

EXAMPLE = Path(__file__).parents[2] / "examples" / "distill.py"


@pytest.mark.slow
def test_the_student_learns_the_digits_from_the_store(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path, "--epochs", "4", "--recorded", "2"]
    run = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    accuracy = dict(line.split(": ") for line in run.stdout.splitlines())
    assert float(accuracy["teacher"]) > 0.85
    assert float(accuracy["student"]) > 0.8
    assert sl.distill.Store(tmp_path / "teacher").epochs() == [0, 1]
