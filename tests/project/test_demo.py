import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_the_demo_learns_the_digits_alike_from_disk_and_over_http():
    command = [sys.executable, ROOT / "examples/demo.py", "--epochs", "4"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    disk, http = map(float, re.findall(r"accuracy ([\d.]+)%.*samples/s", output))
    assert disk == http > 90
