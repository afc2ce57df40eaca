"""Read a config file into dicts, lists and scalars. No message quotes a line: it may hold a credential."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from shardline.config.spelling import scalar
from shardline.sources.codecs.charset import decode_text
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require

SUFFIXES = (".yaml", ".yml", ".toml", ".json")

_MOST_BYTES, _MOST_NODES = 64 << 20, 2_000_000
_LOOKALIKES = (
    ("[\u201c\u201d\u2018\u2019]", "has curly quotes. Type straight ones"),
    ("[\u00a0\u202f\u3000\u200b]", "has a non-breaking or invisible space. Type a plain one"),
    (r"^\s*```", "is a Markdown fence. Remove it"),
)
_YAML_CAUSES = (
    (r"\t", "has a tab. YAML is indented with spaces"),
    (
        r"""^[^"']*(?:\$\{|\{[^{}:]*(?:\.\.|,)[^{}:]*\})""",
        "has braces, which YAML takes for a mapping. Quote the value",
    ),
    (r"(?:[:,\[-]\s*)\*", "has a value that starts with *, which YAML takes for an alias. Quote it"),
    (r'"[^"]*\\', "has a backslash in double quotes. Use single quotes"),
)
_JSON_CAUSES = (
    (r"^\s*(?://|#|/\*)|[,\s]//", "has a comment, which JSON does not allow"),
    (r"^\s*[\]}]|,\s*[\]}]", "may follow a comma too many, or have one"),
    (r"^[^\"]*'", "has single quotes. JSON takes double ones"),
    (r"[:\[,]\s*0\d", "has a number with leading zeros. Quote it, or drop them"),
)
_TOML_CAUSES = (
    (r"=\s*0\d", "has a number with leading zeros. Quote it, or drop them"),
    (r"=\s*(?!true|false)[A-Za-z/.$]", "has text without quotes. A truth is true or false"),
)


def is_config(data: object) -> bool:
    """Whether this is a dict, or the path of a file with a config's suffix."""
    return hasattr(data, "keys") or (isinstance(data, (str, Path)) and str(data).lower().endswith(SUFFIXES))


def read(path: Path) -> dict[str, Any]:
    """The file's content. Its suffix tells its format."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"A config file's name ends in one of {', '.join(SUFFIXES)}.")
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise UsageError(f"The file is over {_MOST_BYTES >> 20} MiB, so it is hardly a config.")
        text = re.sub(r"\r+\n?", "\n", decode_text(data)).lstrip("\ufeff").rstrip("\x1a\0")
        tree = {".toml": _toml, ".json": _json}.get(suffix, parse_yaml)(text) if text.strip() else None
    except OSError as error:
        raise UsageError(f"The config cannot be read: {error.strerror}.") from None
    except DataError as error:
        raise UsageError(f"{str(error).partition('. ')[0]}. Save the file as UTF-8.") from None
    except RecursionError:
        raise UsageError("The config contains itself, or is nested too deeply.") from None
    if not isinstance(tree, dict):
        what = "nothing" if tree is None else "a list" if isinstance(tree, list) else "a single value"
        raise UsageError(f"The file holds {what}. A config has keys, such as shards and stages.")
    return tree


def _malformed(kind: str, text: str, line: int, problem: str, causes: tuple[tuple[str, str], ...]) -> UsageError:
    shown = "".join(text.split("\n")[line - 1 : line])
    cause = next((f" That line {why}." for sign, why in (*_LOOKALIKES, *causes) if re.search(sign, shown)), "")
    return UsageError(f"Line {line} is not valid {kind}: {problem}.{cause}")


def _json(text: str) -> Any:
    def pairs(items: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in items:
            if key in found:
                raise UsageError(f"The key {key!r} appears twice in one object. Keep one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=pairs)
    except json.JSONDecodeError as error:
        raise _malformed("JSON", text, error.lineno, error.msg, _JSON_CAUSES) from None


def _toml(text: str) -> Any:
    toml = require("tomllib" if sys.version_info >= (3, 11) else "tomli", "config")
    try:
        return toml.loads(text)
    except toml.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        line = re.search(r"line (\d+)", place)
        if problem.startswith(("Cannot overwrite", "Can not overwrite")):
            problem = "its key appears twice"
        number = int(line[1]) if line else text.rstrip().count("\n") + 1
        raise _malformed("TOML", text, number, problem, _TOML_CAUSES) from None


def parse_yaml(text: str) -> Any:
    """One YAML document. Only its syntax is PyYAML's: nothing is constructed, so no tag can run code."""
    yaml = require("yaml", "config")
    # A tab at the end of a line or after a colon is harmless, but PyYAML refuses it.
    text = re.sub(r"(?m)[ \t]+$|^([ \w.-]+:)\t+", lambda match: match[1] + " " if match[1] else "", text)
    # Such a space joins a key to its value, and the parser would then fail on some later line, or not at all.
    if joined := re.search("(?m)^[ -]*(?:[\\w.-]+: ?)?[\u00a0\u202f\u3000\u200b]", text):
        raise _malformed("YAML", text, text.count("\n", 0, joined.end()) + 1, "its spacing is wrong", ())
    try:
        tagged = next((event for event in yaml.parse(text, yaml.BaseLoader) if getattr(event, "tag", None)), None)
        documents = list(yaml.compose_all(text, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        problem = re.sub(r" '[^'<]{4,}'", "", error.problem)
        raise _malformed("YAML", text, error.problem_mark.line + 1, problem, _YAML_CAUSES) from None
    except yaml.reader.ReaderError as error:
        raise _malformed("YAML", text, text.count("\n", 0, error.position) + 1, error.reason, ()) from None
    if tagged:
        raise UsageError(
            f"Line {tagged.start_mark.line + 1} has a YAML tag, and a config may have none. Quote a value that "
            "starts with !, and pass functions in allow=."
        )
    values = [value for document in documents if (value := _value(document, [_MOST_NODES])) is not None]
    if len(values) > 1:
        raise UsageError("The file has several YAML documents, divided by ---. A config is one.")
    return values[0] if values else None


def _value(node: Any, budget: list[int]) -> Any:
    budget[0] -= 1
    if budget[0] < 0:
        raise UsageError(f"The config's aliases expand to over {_MOST_NODES:,} values.")
    if node.id == "scalar":
        if node.style is None and re.match("[\u201c\u2018]", node.value):
            raise UsageError(f"Line {node.start_mark.line + 1} {_LOOKALIKES[0][1]}.")
        return scalar(node.value) if node.style is None else node.value
    if node.id == "sequence":
        return [_value(item, budget) for item in node.value]
    found: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, item in node.value:
        line, value = key.start_mark.line + 1, _value(item, budget)
        if key.id != "scalar":
            raise UsageError(f"Line {line} has a key that is not text. Quote a value that has braces.")
        if key.value == "<<":
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise UsageError(f"Line {line} merges something that is not a mapping.")
                merged = other | merged
        elif key.value in found:
            raise UsageError(f"Line {line} has the key {key.value!r} a second time. Keep one.")
        else:
            found[key.value] = value
    return merged | found
