"""`sl.from_config`: a pipeline from a dict, or from a YAML, TOML or JSON file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from shardline.config.building import build, choose_mode
from shardline.config.environment import Environment
from shardline.config.files import read
from shardline.config.overrides import copied, override
from shardline.config.permissions import Permissions
from shardline.config.values import Converter
from shardline.sources.errors import UsageError

if TYPE_CHECKING:
    from shardline.pipeline import Pipeline

__all__ = ["from_config"]

Config = Mapping[str, Any] | str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]
Allow = Mapping[str, Any] | Iterable[str]


def from_config(
    config: Config,
    overrides: Overrides = (),
    *,
    allow: Allow = (),
    mode: Literal["train", "evaluate"] | None = None,
) -> Pipeline:
    """Build a pipeline from a description. It reads that file, and no data.

    The names of sources, stages and their arguments are those of the Python API. A mistake raises
    `UsageError` with its place and, for an unknown name, the nearest known one.

    Args:
        config: A dict, or the path of a .yaml, .toml or .json file. Relative paths in a file, and in
            its overrides, start at the file's folder. `${NAME}` is taken from the environment.
        overrides: Such as `["seed=1", "stages.shuffle=500"]`, or a dict with such paths for keys.
        allow: The functions and objects that the config may name, as a dict. It can run no other code,
            unless "pipe:", "allow_pickle", "storage_options" or a protocol ("reference://") is listed
            too: as a key with the value True, or in a list.
        mode: In place of the config's `mode`.

    `global_batch_size` is divided by the world size that is found now, so call this after
    `init_process_group` unless a launcher has set the rank's variables.

    >>> config = {"shards": "data/train-{0000..0003}.tar", "mode": "train", "global_batch_size": 64}
    >>> len(sl.from_config(config, ["rank=0", "world_size=2"]))
    4
    """
    path = None if isinstance(config, Mapping) else config
    if not isinstance(path, (str, os.PathLike, type(None))):
        raise UsageError(f"A config is a dict or the path of a file, not {type(config).__name__}.")
    file = None if path is None else Path(path).expanduser()
    environment = Environment()
    converter = Converter(Permissions(allow), environment, file.absolute().parent if file else None)
    try:
        tree = copied(config if file is None else read(file))
        return build(*choose_mode(tree, mode, lambda chosen: override(chosen, overrides), converter), converter)
    except UsageError as error:
        message = environment.scrub(str(error))
    # Raised out here, so that no earlier exception, with the values in it, is chained to this one.
    raise UsageError(message if file is None else f"{file}: {message}")
