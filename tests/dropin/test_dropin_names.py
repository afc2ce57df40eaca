"""Every public name of webdataset 1.0.2 is there, and is compared with it or listed as a difference."""

import ast
import inspect
import re
import sys
from functools import cache, reduce
from pathlib import Path
from types import ModuleType

import pytest
from dropin_kit import BOTH, NEW, ROOT, real

import shardline.webdataset as ours

PAGE = (ROOT / "docs/migrating.md").read_text()
DIFFERENCES = PAGE[PAGE.index("\n## Differences") : PAGE.index("\n## Recipes")]
LISTED = set(re.findall(r"`(?:webdataset\.)?(\w+)`", DIFFERENCES))
ABSENT = set(re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\| Absent.*", DIFFERENCES, re.MULTILINE))))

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


def definitions(body):
    """(name, node) for what a module or a class defines. It is parsed, since `multi` needs ZeroMQ to import."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign):
            yield from ((target.id, node) for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.Try):
            yield from definitions([*node.body, *(line for handler in node.handlers for line in handler.body)])


@cache
def defined():
    """Each public "module.name" and "module.Class.method" of 1.0.2, with its node."""
    found = {}
    for path in Path(real(NEW).__file__).parent.glob("[a-z]*.py"):
        found[path.stem] = None
        for name, node in definitions(ast.parse(path.read_text()).body):
            found[f"{path.stem}.{name}"] = node
            if isinstance(node, ast.ClassDef):
                found |= {f"{path.stem}.{name}.{inner}": method for inner, method in definitions(node.body)}
    return {path: node for path, node in found.items() if not re.search(r"\._(?!_init__$)", path)}


def find(path):
    module, *names = path.split(".")
    try:
        return reduce(getattr, names, sys.modules[f"{ours.__name__}.{module}"])  # as `install()` finds it
    except (KeyError, AttributeError):
        return None


def test_every_name_of_every_module_is_present_or_listed():
    missing = {path for path in defined() if find(path) is None}
    assert len(defined()) > 300
    assert {path for path in missing if path.rpartition(".")[0] not in missing} == ABSENT & defined().keys()


def test_every_parameter_in_every_module_has_its_name_and_place():
    differing, checked = set(), 0
    for path, node in defined().items():
        if not isinstance(node, ast.FunctionDef) or find(path) is None:
            continue
        path = path.removesuffix(".__init__")
        offered = inspect.signature(find(path)).parameters
        takes_names = len(node.args.args + node.args.kwonlyargs) > 1
        if path.startswith("compat.FluidInterface.") and list(offered) == ["self", "args", "kw"] and takes_names:
            offered = dict(list(inspect.signature(find(f"filters.{node.name}")).parameters.items())[1:])
            offered |= inspect.signature(ours.Decoder).parameters if node.name == "decode" else {}
        wanted = [each.arg for each in node.args.args if each.arg != "self"]
        placed = [name for name, each in offered.items() if each.kind is each.POSITIONAL_OR_KEYWORD and name != "self"]
        if placed[: len(wanted)] != wanted or {each.arg for each in node.args.kwonlyargs} - offered.keys():
            differing.add(path.partition(".")[2])
        checked += 1
    assert checked > 200
    assert differing == {"WebDataset", "ResampledShards", "Pipe", "repeatedly", "detshuffle.run"}
    assert all(re.search(rf"`[\w.]*\b{name}`", DIFFERENCES) for name in differing)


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
