"""`make test-oldest` and `make test-free-threaded` run these on other Pythons."""

import os
import subprocess
import sys
import sysconfig

import pytest

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

IMPORT_ALL = """
import importlib, pathlib, sys, shardline

gil_is_on = getattr(sys, "_is_gil_enabled", lambda: True)
had_gil, root = gil_is_on(), pathlib.Path(shardline.__file__).parent
for path in sorted([*root.rglob("*.py"), *root.rglob("*.so")]):
    parts = ("shardline", *path.parent.relative_to(root).parts, path.name.split(".")[0])
    if parts[-1] == "__main__":
        continue
    try:
        importlib.import_module(name := ".".join(parts).removesuffix(".__init__"))
    except ImportError as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ModuleNotFoundError) or cause.name.split(".")[0] not in sys.argv[1:]:
            raise
    else:
        assert gil_is_on() == had_gil, f"{name} switched the GIL on"
        print(path.suffix, gil_is_on())
assert all(getattr(shardline, name) for name in shardline.__all__)
"""
FRAMEWORKS = ["accelerate", "lightning", "pytorch_lightning", "ray", "transformers"]


@pytest.mark.skipif(sys.version_info >= (3, 11) and not FREE_THREADED, reason="the other tests import them here")
def test_every_module_imports_and_none_switches_the_gil_on():
    unforced = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    lines = subprocess.check_output([sys.executable, "-c", IMPORT_ALL, *FRAMEWORKS], text=True, env=unforced)
    assert lines.count(".so") >= 11 and lines.count(".py") > 300
    assert str(FREE_THREADED) not in lines
