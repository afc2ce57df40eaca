import ast
import graphlib
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import shardline as sl

ROOT = Path(__file__).resolve().parents[2]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'shardline' * bool(node.level)}{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"), [("sources", ("shardline.sources",)), ("stages", ("shardline.sources", "shardline.stages"))]
)
def test_imports_run_one_way(folder, allowed):
    names = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported(path)]
    assert any(name.startswith("shardline") for _, name in names)
    assert [entry for entry in names if entry[1].startswith("shardline") and not entry[1].startswith(allowed)] == []


def modules():
    packages = {"pipeline": "shardline", "stages": "shardline.stages", "sources": "shardline.sources"}
    return {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for folder, package in packages.items()
        for path in [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("_*.c")]
    }


def test_no_modules_import_each_other_in_a_circle():
    """Imports for types, and those inside functions, count too."""
    paths = modules()
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported(path)} - {module}
        for module, path in paths.items()
        if path.suffix == ".py"
    }
    assert "shardline.stages.base.stage" in graph["shardline.stages.shuffle"]
    graphlib.TopologicalSorter(graph).prepare()


def test_planning_and_ordering_know_nothing_of_a_running_pipeline():
    names = {
        name
        for folder in ("planning", "ordering")
        for path in (ROOT / "pipeline/engine" / folder).glob("*.py")
        for name in imported(path)
    }
    inside = {name.split(".")[2] for name in names if name.startswith("shardline.engine.")}
    assert inside == {"planning", "ordering"}


def test_the_engine_knows_no_trainer():
    names = {name for path in (ROOT / "pipeline/engine").rglob("*.py") for name in imported(path)}
    foreign = ("shardline.adapters", "shardline.trainers", "lightning", "accelerate", "transformers", "ray")
    assert names and [name for name in names if name.startswith(foreign)] == []


def test_sources_and_stages_do_not_import_torch():
    script = """
import importlib, pkgutil, sys, shardline
for name in ("shardline.sources", "shardline.stages"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        importlib.import_module(module.name)
shardline.ShardWriter, shardline.random_access, shardline.tools
assert "shardline.sources.tar.samples" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_type_checkers_see_every_exported_name():
    stub = ast.parse((ROOT / "pipeline/__init__.pyi").read_text())
    declared = {alias.asname for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names}
    declared |= {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign) and node.target.id[0] != "_"}
    assert declared - {None} == set(sl.__all__)
    assert all(getattr(sl, name) for name in sl.__all__)


def test_every_extra_that_a_message_names_exists():
    code = "".join(path.read_text() for top in ("pipeline", "stages", "sources") for path in (ROOT / top).rglob("*.py"))
    named = set(re.findall(r'require\("[^"]+", "([^"]+)"\)', code))
    assert named and named <= set(metadata.metadata("shardline").get_all("Provides-Extra"))
