"""What pyproject.toml cannot say: three folders make one package, and each C file is a module."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

FOLDERS = {"shardline": "pipeline", "shardline.stages": "stages", "shardline.sources": "sources"}
# One wheel serves every Python from 3.11, whose stable ABI is the first with buffers, unless it is free-threaded.
STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
# A call that the stable ABI lacks fails the build, every processor rounds floats alike, and loops of them vectorise.
FLAGS = ["-Werror=implicit-function-declaration", "-ffp-contract=off", "-fno-trapping-math"]
if sys.platform == "linux":
    FLAGS.append("-fno-plt")  # Each call into Python saves a jump.


def dotted(path: Path) -> str:
    package = next(name for name, folder in FOLDERS.items() if folder == path.parts[0])
    return ".".join([package, *path.parts[1:]])


def found(pattern: str) -> list[Path]:
    return sorted(path for folder in FOLDERS.values() for path in Path(folder).rglob(pattern))


setup(
    package_dir=FOLDERS,
    packages=[dotted(path.parent) for path in found("__init__.py")],
    package_data={"": ["py.typed", "*.pyi", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": f"cp3{sys.version_info.minor}"}} if STABLE else {},
    ext_modules=[
        Extension(
            dotted(path.with_suffix("")),
            [str(path)],
            depends=["sources/extension.h", *map(str, path.parent.glob("*.h"))],
            extra_compile_args=["-O3", "-std=c11", *FLAGS],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE else [],
            py_limited_api=STABLE,
        )
        for path in found("_*.c")
    ],
)
