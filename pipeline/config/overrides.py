"""Change a config by paths, as in `stages.shuffle=500`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardline.config import signatures
from shardline.config.files import parse_yaml
from shardline.config.spelling import inside, nearest, scalar, unknown
from shardline.sources.errors import UsageError

_REMOVED = object()


def copied(tree: Any) -> Any:
    """A copy in plain dicts and lists. Other objects are shared."""
    if isinstance(tree, Mapping):
        return {key: copied(value) for key, value in tree.items()}
    # OmegaConf's lists are sequences, but so are many datasets, which must not be read here.
    if type(tree) in (list, tuple) or (isinstance(tree, Sequence) and type(tree).__name__ == "ListConfig"):
        return [copied(value) for value in tree]
    return tree


def override(tree: dict[str, Any], overrides: Mapping[str, Any] | Iterable[str]) -> None:
    """Apply `path=value` and `~path`, in order."""
    if isinstance(overrides, Mapping):
        changes = [(path, copied(value)) for path, value in overrides.items()]
    else:
        changes = [_parse(text, n) for n, text in enumerate([overrides] if isinstance(overrides, str) else overrides)]
    for path, value in changes:
        # A name with a dot in it, such as a field's, is written in brackets.
        names = [a or b for a, b in re.findall(r"\[([^\]]+)\]|([^.\[\]]+)", path)]
        if not names:
            raise UsageError("An override has no key before its value. Write it as path=value.")
        _change(tree, names, value, "")


def _parse(text: str, number: int) -> tuple[str, Any]:
    path, equals, value = (part.strip() for part in str(text).removeprefix("--").partition("="))
    if not equals:
        if path.startswith("~"):
            return path[1:], _REMOVED
        raise UsageError(f"Override {number + 1} has no =. Write it as path=value, or as ~path to remove a key.")
    if not re.fullmatch(r"""\[.*\]|\{.*:(?!//).*\}|\{\}|".*"|'.*'""", value, re.DOTALL):
        return path, scalar(value)
    try:
        return path, json.loads(value)
    except ValueError:
        pass
    try:
        return path, parse_yaml(value)
    except UsageError as error:
        raise UsageError(f"The override of {path} cannot be read. {error}") from None


def _change(node: Any, names: list[str], value: Any, where: str) -> None:
    name, *rest = names
    key: Any = name
    if isinstance(node, list):
        key = _entry(node, name, where, appending=not rest and value is not _REMOVED)
        if not _is_index(name) and (rest or value is not _REMOVED):
            return _change_stage(node, key, names, value, where)
        if where.endswith("stages") and len(rest) == 1 and isinstance(node[key], dict) and rest[0] in node[key]:
            return _change_stage(node, key, rest, value, inside(where, name))
    elif not isinstance(node, dict):
        raise UsageError(f"An override goes into {where}, which is a single value and has no {name!r}.")
    elif name not in node and value is _REMOVED:
        raise unknown(where, "key", name, map(str, node))
    if rest:
        if isinstance(node, dict) and node.get(key) is None:
            node[key] = [] if key == "stages" else {}
        if isinstance(node, list) and isinstance(node[key], str):
            node[key] = {node[key]: None}
        _change(node[key], rest, value, inside(where, name))
    elif value is _REMOVED:
        del node[key]
    else:
        node[key] = value
    return None


def _change_stage(stages: list[Any], at: int, names: list[str], value: Any, where: str) -> None:
    """A stage is found by its name. Its arguments lie under that name, or else beside it."""
    entry = stages[at] = stages[at] if isinstance(stages[at], dict) else {stages[at]: None}
    name, *rest = names
    stage = next((key for key in entry if key in signatures.stages()), None)
    if not rest and name == stage and value is not _REMOVED and not isinstance(value, dict | None):
        _make_way(entry, name, value)
    beside = rest and not _is_index(rest[0]) and (rest[0] in entry or not isinstance(entry[name], dict))
    _change(entry, rest if beside else names, value, inside(where, name) if beside else where)


def _make_way(entry: dict[str, Any], name: str, value: Any) -> None:
    """Leave a stage the keywords that `value`, as its first argument or a list of positional ones, does not set."""
    parameters = signatures.parameters(signatures.stages()[name])
    positional = [key for key, each in parameters.items() if each.kind < each.KEYWORD_ONLY]
    replaced = positional[: len(value) if isinstance(value, list) else 1]
    under = entry[name] if isinstance(entry[name], dict) else {}
    entry.update({key: item for key, item in under.items() if key in parameters and key not in entry})
    has_size = "size" in entry or not isinstance(entry[name], dict | None)
    if name == "pack" and (not has_size or isinstance(entry.get("length"), int)):
        replaced.append("length")  # Unless it names a column, it is the first argument under another name.
    for key in replaced:
        entry.pop(key, None)


def _is_index(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]+|\+", name) is not None


def _entry(entries: list[Any], name: str, where: str, appending: bool) -> int:
    if name == "+" and appending:
        entries.append(None)
        return -1
    if _is_index(name):
        if name == "+" or not -len(entries) <= int(name) < len(entries):
            raise UsageError(f"{where} has {len(entries)} entries, counted from 0, so no {name}. {where}.+= adds one.")
        return int(name)
    keys = [list(entry) if isinstance(entry, dict) else [entry] for entry in entries]
    found = [number for number, own in enumerate(keys) if name in own]
    if not found:
        known = {str(own[0]) for own in keys if own}
        listed = f" The choices are: {', '.join(sorted(known))}." if known else ""
        raise UsageError(f"{where} has no entry {name!r}.{nearest(name, known) or listed} {where}.+= adds one.")
    if len(found) > 1:
        raise UsageError(f"{where} has {name} {len(found)} times. Choose by number: {where}.{found[0]}.{name}")
    return found[0]
