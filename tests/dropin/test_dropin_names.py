"""Every public name of webdataset 1.0.2 is there, and is compared with it or listed as a difference."""

import ast
import importlib
import inspect
import re
from pathlib import Path
from types import ModuleType

import pytest
from dropin_kit import BOTH, NEW, ROOT, real

import shardline.webdataset as ours

PAGE = (ROOT / "docs/migrating.md").read_text()
DIFFERENCES = PAGE[PAGE.index("\n## Differences") : PAGE.index("\n## Recipes")]
LISTED = set(re.findall(r"`(?:webdataset\.)?(\w+)`", DIFFERENCES))
ABSENT = set(re.findall(r"`(?:webdataset\.)?(\w+)`", re.search(r"^\| Absent \|.*", DIFFERENCES, re.MULTILINE)[0]))

# The programs in these files take the package as `wds`, and each runs on both.
USES = [
    node
    for path in Path(__file__).parent.glob("test_dropin_same_*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Attribute)
]
COMPARED = {node.attr for node in USES if isinstance(node.value, ast.Name) and node.value.id == "wds"}
METHODS_COMPARED = {node.attr for node in USES if not (isinstance(node.value, ast.Name) and node.value.id == "wds")}


def public(thing):
    return {name for name in vars(thing) if not name.startswith("_")}


def exported(version):
    package = real(version)
    return {name for name in public(package) if not isinstance(getattr(package, name), ModuleType)} | {"tenbin"}


def test_every_name_is_present():
    assert len(exported(NEW)) > 60
    assert public(real(NEW)) - public(ours) == set()
    assert exported(NEW) - set(ours.__all__) == set()


@pytest.mark.parametrize("version", BOTH)
def test_what_is_missing_is_listed_and_the_reverse(version):
    assert exported(version) - public(ours) <= ABSENT
    assert not ABSENT & public(ours)


def test_every_name_is_compared_or_listed():
    assert exported(NEW) - COMPARED - LISTED == set()


@pytest.mark.parametrize("name", ["FluidInterface", "DataPipeline"])
def test_every_method_is_present_and_compared(name):
    methods = public(getattr(real(NEW), name))
    assert methods and methods <= public(getattr(ours, name)) & METHODS_COMPARED


def test_every_submodule_imports():
    names = {path.stem for path in Path(real(NEW).__file__).parent.glob("[a-z]*.py")} - ABSENT
    names.remove("typecheck")  # a script for its own developers
    assert len(names) > 10
    for name in names:
        importlib.import_module(f"shardline.webdataset.{name}")


@pytest.mark.parametrize("version", BOTH)
def test_every_argument_is_accepted_by_its_name(version):
    missing = {}
    for name in exported(version) & public(ours) - {"slice", "maybe_cached_tarfile_to_samples"}:
        if callable(theirs := getattr(real(version), name)):
            wanted, offered = inspect.signature(theirs).parameters.values(), inspect.signature(getattr(ours, name))
            named = {p.name for p in wanted if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            missing[name] = named - offered.parameters.keys()
    assert len(missing) > 50
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}
