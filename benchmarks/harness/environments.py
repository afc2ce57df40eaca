"""An environment for each rival. It sees the main one's packages, torch above all, after its own."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".bench"

OFFLINE = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LITDATA_CHECK_UPDATES": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "no_proxy": "127.0.0.1,localhost",
    "NO_PROXY": "127.0.0.1,localhost",
}

REQUIREMENTS = {
    "webdataset": ["webdataset==1.0.2"],
    "dali": ["nvidia-dali-cuda130==2.4.0", "webdataset==1.0.2"],
    "spdl": ["spdl==0.8.0", "av"],
    "litdata": ["litdata==0.2.76"],
    "mosaic": ["mosaicml-streaming==0.13.0"],
    "energon": ["megatron-energon==7.4.1"],
    "zephon": ["zephon==0.2.0"],
    "albumentations": ["albumentations==2.0.8", "webdataset==1.0.2"],
    "turboloader": ["turboloader==2.39.0"],
    "megatron": ["megatron-core==0.16.1"],
    "tfrecord": ["tfrecord==1.14.6"],
    "lhotse": ["lhotse==1.33.0", "webdataset==1.0.2", "orjson"],
    "torchcodec": ["torchcodec==1.0.0", "av", "aiohttp"],
}


class NotRun(Exception):
    """Something cannot be measured here. The message is the reason that the table gives."""


@dataclass(frozen=True)
class Environment:
    """An interpreter, and the variables that it is started with."""

    python: str = sys.executable
    extra: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        # Bytecode is kept, or modules that are imported late would be compiled on the clock.
        return {**os.environ, **OFFLINE, "PYTHONDONTWRITEBYTECODE": "", **self.extra}


@functools.cache
def environment(name: str | None) -> Environment:
    """The named environment, installed if need be; the main one for None."""
    if name is None:
        return Environment()
    folder = HOME / "envs" / name
    # Pinned so that a rival which wants another torch fails, and does not run on different kernels.
    wanted = REQUIREMENTS[name] + [f"{p}=={metadata.version(p)}" for p in ("torch", "torchvision")]
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        _install(folder, wanted)
        stamp.write_text("\n".join(wanted))
    return Environment(str(folder / "bin" / "python"), _ffmpeg(folder) if name in ("spdl", "torchcodec") else {})


def _packages(folder: Path) -> list[str]:
    own = sysconfig.get_path("purelib", vars={"base": str(folder)})
    return [own, sysconfig.get_path("purelib")]


def _install(folder: Path, wanted: list[str]) -> None:
    print(f"Installing {wanted[0]} in {folder}", file=sys.stderr)
    venv.create(folder, symlinks=True)
    own, main = _packages(folder)
    Path(own, "zz_main.pth").write_text(main + "\n")
    log = folder / "install.log"
    with log.open("w") as output:
        command = [str(folder / "bin" / "python"), "-m", "pip", "install", *wanted]
        if subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode:
            raise NotRun(f"pip could not install {wanted[0]}: see {log.relative_to(ROOT)}")


def _ffmpeg(folder: Path) -> dict[str, str]:
    """SPDL and TorchCodec ship without FFmpeg. PyAV has a recent one, whose libraries need their plain names."""
    shipped = [path for site in _packages(folder) if (path := Path(site, "av.libs")).is_dir()]
    if not shipped:
        return {}
    links = folder / "ffmpeg"
    links.mkdir(exist_ok=True)
    for library in shipped[0].iterdir():
        if match := re.match(r"(lib(?:av|sw)\w+)-[0-9a-f]+(\.so\.\d+)", library.name):
            link = links / "".join(match.groups())
            link.unlink(missing_ok=True)
            link.symlink_to(library)
    paths = [str(links), str(shipped[0]), os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def versions() -> dict[str, str]:
    """The installed versions of the contenders, and of the packages that do their work."""
    main = ["shardline", "torch", "torchvision", "numpy", "pillow", "simplejpeg", "fsspec", "s3fs", "av"]
    found = {p: d.version for p in main for d in metadata.distributions(name=p)}
    for name, (requirement, *_) in REQUIREMENTS.items():
        if (HOME / "envs" / name / "installed.txt").exists():
            package, _, version = requirement.partition("==")
            found[package] = version
    return found
