"""The package as users get it: built, and installed away from the checkout."""

import os
import pickle
import platform
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from module_calls import all_calls
from shardsets import make_shards

import shardline as sl

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOOLS = ROOT / ".tools/wheels"
BUILDS_ALL = (sys.platform, platform.machine()) == ("linux", "x86_64")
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
only_with_all = pytest.mark.skipif(not BUILDS_ALL, reason="make wheels needs Linux on x86-64")


def run(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """What `make wheels` gives, or on a machine that cannot run it, one wheel built from the sdist."""
    work = tmp_path_factory.mktemp("wheels")
    if BUILDS_ALL:
        assert (TOOLS / ".installed").exists(), "make test-slow installs the compilers"
        run(TOOLS / "audit/bin/python", ROOT / ".ci/build_wheels.py", "--out", work / "dist", cwd=work)
    else:
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
        source = shutil.copytree(ROOT, work / "source", ignore=ignored)
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", work / "dist", cwd=source)
    return work / "dist"


def results_of(python, folder, calls, threads=1):
    command = [*python, "-I", HERE / "call_modules.py", folder, str(threads)]
    done = subprocess.run(command, input=pickle.dumps(calls), capture_output=True)
    assert not done.returncode and not done.stderr, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Calls, and what they give with the modules that all other tests use."""
    calls = all_calls(tmp_path_factory.mktemp("calls"))
    _, (results,) = results_of([sys.executable], Path(sl.__file__).parent, calls)
    returned = {function: result for (_, function, _), (result, _) in zip(calls, results, strict=True)}
    assert returned["flac"] and returned["gather"] and returned["cut"] and returned["read_files"][0]
    assert returned["run"] == ([], []) and len(returned["walk"][0][0]) == 120
    assert len(returned["records"][0]) == 50 and not returned["records"][2] and len(returned["rows"][0]) == 200
    return calls, results


@only_with_all
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("abi", ["abi3", "cp310", "cp314t"])
def test_every_wheel_gives_the_same_bytes_on_several_threads(dist, expected, abi, machine, tmp_path):
    (wheel,) = dist.glob(f"*-{abi}-manylinux*_{machine}.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    python = [TOOLS / f"{abi}-{machine}/bin/python"]
    if machine == "aarch64":
        python = ["qemu-aarch64", "-L", TOOLS / "gcc/aarch64-conda-linux-gnu/sysroot", *python]
    calls, wanted = expected
    has_gil, results = results_of(python, tmp_path, calls, threads=4)
    assert has_gil == (abi != "cp314t")
    for own in results:
        assert [call[:2] for call, got, want in zip(calls, own, wanted, strict=True) if got != want] == []


@only_with_all
@pytest.mark.parametrize(
    ("machine", "module", "instructions"),
    [
        ("x86_64", "image/native/_transform", ["vpmaddwd", "shlx"]),
        ("x86_64", "formats/_tfrecord", ["crc32"]),
        ("aarch64", "image/native/_transform", ["smlal", "tbx"]),
        ("aarch64", "formats/_tfrecord", ["crc32cx"]),
    ],
)
def test_the_wheels_have_the_fast_kernels(dist, machine, module, instructions, tmp_path):
    (wheel,) = dist.glob(f"*-abi3-*_{machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract(f"shardline/sources/{module}.abi3.so", tmp_path)
    code = run(TOOLS / f"gcc/bin/{machine}-conda-linux-gnu-objdump", "-d", library, cwd=tmp_path)
    assert [name for name in instructions if f"\t{name}" not in code] == []


@only_with_all
def test_the_release_workflow_is_well_formed():
    assert run(TOOLS / "gcc/bin/actionlint", "-shellcheck=", ".github/workflows/release.yml", cwd=ROOT) == ""


def test_a_wheel_runs_the_main_job_with_no_compiler_and_has_types(dist, tmp_path):
    # The new environment sees this one's packages, to spare gigabytes, but not its editable shardline.
    venv.create(tmp_path / "env")
    python, (packages,) = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/python*/site-packages")
    install = ["install", "--no-deps", "--no-index", "--only-binary", ":all:", "--find-links", dist, "shardline"]
    run(sys.executable, "-m", "pip", "--isolated", "--python", python, *install, cwd=tmp_path, PATH=python.parent)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    home = tmp_path / "home"
    make_shards(home / "data", [10, 6], images=True)
    (home / "job.py").write_text(JOB)
    printed = run(python, "job.py", cwd=home, PATH=python.parent)
    assert printed == f"{packages}/shardline/__init__.py {[(8, 3, 24, 24)] * 2}\n"
    assert "16" in run(tmp_path / "env/bin/shardline", "info", "data", cwd=home)

    (home / "typed.py").write_text(JOB + 'reveal_type(train)\ntrain.batched("8")\n')
    report = run(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py", cwd=home, check=False
    )
    assert 'Revealed type is "shardline.pipeline.Pipeline"' in report
    assert 'incompatible type "str"; expected "int"' in report and "Found 1 error" in report
