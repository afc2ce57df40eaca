"""Writes reference.md from the signatures and docstrings of everything that is exported."""

import importlib
import inspect
import re
from pathlib import Path

import shardline as sl

MODULES = ["image", "audio", "video", "distill", "formats", "tools", "testing", "trainers"]
# What the built-in formats and the engine say to each other. A user's format needs none of it.
INTERNAL = {
    sl.formats.Catalog: {"column", "column_names", "expect", "known", "progress", "stored_rows"},
    sl.formats.File: {"check_size"},
}


def signature(value):
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:
        return ""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return re.sub(
        r"<(?:built-in function|class|function) '?([\w.<>]+?)'?(?: at 0x\w+)?>", r"\1", str(inspect.Signature(bare))
    )


def prose(text):
    """A docstring as Markdown: argument lists become bullets, and examples become code."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        if paragraph.startswith((">>>", "    ")):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif re.match(r"(Args|Attributes|Raises):\n", paragraph):
            entries = re.sub(r"\n {8}", " ", paragraph).split("\n")[1:]
            paragraph = "\n".join(re.sub(r"^ +([^:]+):", r"- `\1`:", entry) for entry in entries)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def own_members(kind):
    for name in sorted(dir(kind)):
        home = next((base for base in kind.__mro__ if name in vars(base)), object)
        value = None if name in INTERNAL.get(home, ()) else vars(home).get(name)
        documented = isinstance(value, property) or inspect.isfunction(value)
        if documented and value.__doc__ and not name.startswith("_") and home.__module__.startswith("shardline"):
            yield name, value


def entry(name, value, level):
    called = (
        ""
        if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, BaseException))
        else signature(value)
    )
    parts = [f"{'#' * level} `{name}`", *([f"```text\n{name}{called}\n```"] if called else []), prose(value.__doc__)]
    if inspect.isclass(value) and not issubclass(value, sl.PipelineStage):
        short = name.rpartition(".")[2]
        parts += [entry(f"{short}.{member}", inner, level + 1) for member, inner in own_members(value)]
    return "\n\n".join(parts)


def render():
    parts = [
        "# API reference",
        "`make reference` writes this page from the docstrings. `sl` is `shardline`.",
        "## `sl`",
    ]
    values = {name: getattr(sl, name) for name in sl.__all__}
    parts += [entry(f"sl.{name}", value, 3) for name, value in values.items() if not inspect.ismodule(value)]
    for name in MODULES:
        module = getattr(sl, name)
        parts += [f"## `sl.{name}`", prose(module.__doc__)]
        parts += [entry(f"sl.{name}.{inner}", getattr(module, inner), 3) for inner in module.__all__]
    parts += ["## `sl.stages`", "| Stage | What it does |\n|---|---|"]
    stages = importlib.import_module("shardline.stages")
    parts[-1] += "".join(f"\n| `{name}` | {getattr(stages, name).__doc__.splitlines()[0]} |" for name in stages.__all__)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render())
