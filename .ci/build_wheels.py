"""Builds the sdist and, from it, audited manylinux wheels. `make wheels` installs the tools and runs this."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools/wheels"
GLIBC = 28  # No wheel may need more than glibc 2.28.
ABIS = ["abi3", "cp310", "cp314t"]
MACHINES = ["x86_64", "aarch64"]


def run(*command: str | Path, cwd: Path, **variables: str) -> None:
    """Run with only these variables, so that no flag of the caller's, such as -march=native, gets into a wheel."""
    environment = {"PATH": f"{TOOLS}/audit/bin:{TOOLS}/gcc/bin:{os.defpath}", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout.decode(errors='replace')}")


def build(kind: str, abi: str, source: Path, **variables: str) -> Path:
    program = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(TOOLS / f"{abi}-x86_64/bin/python", "-c", program, cwd=source, **variables)
    (built,) = (source / "dist").iterdir()
    return built


def build_sdist(work: Path) -> Path:
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return build("sdist", "abi3", shutil.copytree(ROOT, work / "source", ignore=ignored))


def build_wheel(sdist: Path, abi: str, machine: str, work: Path) -> Path:
    """This machine's Python builds it, with the compiler and the headers of the machine that it is for."""
    shutil.unpack_archive(sdist, work)
    (source,) = work.iterdir()
    (headers,) = TOOLS.glob(f"{abi}-{machine}/include/python3.*/Python.h")
    compiler = f"{machine}-conda-linux-gnu-gcc"
    variables = {
        "CC": compiler,
        "CFLAGS": f"-DNDEBUG -fwrapv -I{headers.parent}",
        "LDSHARED": f"{compiler} -shared -s",
        "_PYTHON_HOST_PLATFORM": f"linux-{machine}",
    }
    if abi != "abi3":
        variables["SETUPTOOLS_EXT_SUFFIX"] = f".cpython-{abi[2:]}-{machine}-linux-gnu.so"
    wheel = build("wheel", abi, source, **variables)
    run("auditwheel", "repair", "--wheel-dir", "audited", wheel, cwd=work)
    (audited,) = (work / "audited").iterdir()
    if min(map(int, re.findall(r"manylinux_2_(\d+)", audited.name))) > GLIBC:
        raise SystemExit(f"{audited.name} needs a glibc newer than 2.{GLIBC}.")
    if abi == "abi3":
        run("abi3audit", "--strict", audited, cwd=work)
    return audited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--abi", nargs="+", choices=ABIS, default=ABIS)
    parser.add_argument("--machine", nargs="+", choices=MACHINES, default=MACHINES)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        sdist = build_sdist(Path(work))
        wheels = [
            pool.submit(build_wheel, sdist, abi, machine, Path(work, f"{abi}-{machine}"))
            for abi in options.abi
            for machine in options.machine
        ]
        for built in [sdist, *(wheel.result() for wheel in wheels)]:
            print(shutil.copy(built, options.out))


if __name__ == "__main__":
    main()
