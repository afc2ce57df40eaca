"""The plain, x86 and ARM forms of the kernels give the same bytes, and none reads or writes out of bounds."""

import platform
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from fusing_kit import wholly_fused
from torchvision.transforms import InterpolationMode, v2

from shardline.sources.image.operations import Amount, Operation, sequence

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
FLAGS = ["-std=c11", "-ffp-contract=off", "-fno-trapping-math", f"-I{HERE.parents[1] / 'sources/image/native'}"]
CASES = 700


def any_step(rng, takes):
    size, fill = (rng.randint(1, 70), rng.randint(1, 70)), rng.randrange(256)
    modes = [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
    how, turning = rng.choice(modes), rng.choice(modes[: 3 if takes == "pil" else 2])
    return rng.choice(
        [
            lambda: v2.RandomResizedCrop(size, interpolation=how, antialias=rng.random() < 0.7),
            lambda: v2.Resize(size, how),
            lambda: v2.RandomCrop(size, 3, pad_if_needed=True, fill=fill),
            lambda: v2.Pad(rng.randrange(5), padding_mode=rng.choice(["edge", "reflect", "symmetric"])),
            lambda: v2.RandomHorizontalFlip(),
            lambda: v2.RandomVerticalFlip(),
            lambda: v2.ColorJitter(0.9, 0.9, 0.9, 0.5),
            lambda: v2.RandomGrayscale(0.5),
            lambda: v2.GaussianBlur(rng.choice([3, 9, 23])),
            lambda: v2.RandomRotation(180, turning, expand=rng.random() < 0.5, fill=fill),
            lambda: v2.RandomAffine(30, (0.3, 0.3), (0.3, 3), 20, turning),
            lambda: v2.RandAugment(3, rng.randrange(31), interpolation=turning),
        ]
    )()


def any_case(seed):
    rng = random.Random(seed)
    takes, floats = rng.choice(["pil", "tensor"]), rng.random() < 0.4
    steps = [any_step(rng, takes) for _ in range(rng.randint(1, 4))]
    if floats:
        steps += [v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomErasing(value="random")]
    program = wholly_fused(v2.Compose(steps), takes=takes).recipes[0].view.program
    if seed % 25 == 0:
        program = sequence(Amount(0.1, 3).then(Operation("box_blur"))).program()
    width, height = (rng.choice([rng.randint(1, 9), rng.randint(10, 300)]) for _ in range(2))
    head = struct.pack("<6q", width, height, rng.choice([1, rng.randint(1, 8)]), seed, floats, len(program))
    return head + program + rng.randbytes(width * height * 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cases = b"".join(map(any_case, range(CASES)))

    def build_and_run(compiler, *flags, emulator=()):
        program = tmp_path_factory.mktemp("kernels") / "run"
        subprocess.run([compiler, *FLAGS, *flags, HERE / "run_kernels.c", "-o", program, "-lm"], check=True)
        done = subprocess.run([*emulator, program], input=cases, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().splitlines()

    return build_and_run


@pytest.fixture(scope="module")
def plain(run):
    lines = run("cc", "-O1", "-DSHARDLINE_PORTABLE")
    assert len(lines) == CASES and len({line for line in lines if line.startswith("0 ")}) > 0.8 * CASES
    return lines


def test_this_processors_forms(run, plain):
    assert run("cc", "-O3") == plain


def test_under_the_sanitizers(run, plain):
    assert run("cc", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all") == plain


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this processor's own forms are tested above")
def test_the_neon_forms(run, plain):
    assert shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64"), "make test-slow installs them"
    assert run("aarch64-linux-gnu-gcc", "-O3", "-static", emulator=["qemu-aarch64"]) == plain
