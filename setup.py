"""What pyproject.toml cannot say: three folders make one package, and each C file is a module."""

from pathlib import Path

from setuptools import Extension, setup

FOLDERS = {"shardline": "pipeline", "shardline.stages": "stages", "shardline.sources": "sources"}


def dotted(path: Path) -> str:
    package = next(name for name, folder in FOLDERS.items() if folder == path.parts[0])
    return ".".join([package, *path.parts[1:]])


def found(pattern: str) -> list[Path]:
    return sorted(path for folder in FOLDERS.values() for path in Path(folder).rglob(pattern))


setup(
    package_dir=FOLDERS,
    packages=[dotted(path.parent) for path in found("__init__.py")],
    package_data={"": ["py.typed", "*.pyi", "*.h"]},
    ext_modules=[
        Extension(
            dotted(path.with_suffix("")),
            [str(path)],
            depends=["sources/extension.h", *map(str, path.parent.glob("*.h"))],
            extra_compile_args=["-O3", "-std=c11", "-ffp-contract=off", "-fno-trapping-math"],
        )
        for path in found("_*.c")
    ],
)
