"""Every exported name with its parameters, and the command's flags. Run it to print those of the installed version."""

import importlib
import inspect
import json
import re

import shardline as sl

MODULES = ["stages", "image", "audio", "video", "distill", "tools", "testing", "trainers"]
# An address, and a limit that `Limits` has gained since the release.
UNCOMPARED = r" at 0x\w+|, zstd_window_bytes=\d+"


def parameters(value):
    """[name, kind, default] for each parameter, with no default for a required one."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [each.name, each.kind.name, *[re.sub(UNCOMPARED, "", repr(each.default))] * (each.default is not each.empty)]
        for each in found
    ]


def members(kind):
    """The public methods and properties that shardline defines. Of a stage, users know only two."""
    for name in dir(kind):
        home = next((base for base in kind.__mro__ if name in vars(base)), object)
        if issubclass(kind, sl.PipelineStage) and (kind, name) not in [
            (sl.PipelineStage, "run"),
            (sl.stages.SampleStage, "apply"),
        ]:
            continue
        if not name.startswith("_") and home.__module__.startswith("shardline"):
            yield name, getattr(kind, name)


def surface():
    found = {}
    modules = {"sl": sl, "wds": importlib.import_module("shardline.webdataset")}
    for prefix, module in (modules | {f"sl.{name}": getattr(sl, name) for name in MODULES}).items():
        for name in module.__all__:
            if name != "HFTrainer":  # Its parameters are transformers'.
                value, path = getattr(module, name), f"{prefix}.{name}"
                found[path] = parameters(value)
                inner = members(value) if inspect.isclass(value) else ()
                found |= {f"{path}.{member}": parameters(each) for member, each in inner}
    return found


def flags():
    """The arguments of each command, as its help lists them."""
    import contextlib
    import io

    from shardline.cli import main

    def help_of(*command):
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            main([*command, "--help"])
        return text.getvalue()

    commands = re.findall(r"^ {4}([a-z]+)\b", help_of(), re.MULTILINE)
    return {
        name: sorted(set(re.findall(r"^  (?:-\w.*?, )?(--[\w-]+)", help_of(name), re.MULTILINE))) for name in commands
    }


if __name__ == "__main__":
    rows = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in {"flags": flags(), **surface()}.items()]
    print("{\n" + ",\n".join(rows) + "\n}")
