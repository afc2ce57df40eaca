"""The names behind the numbers in `cls`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from shardline.sources.loose.finding import Rules, Samples
from shardline.sources.storage import Storage


def classes(
    source: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None, **options: Any
) -> list[str]:
    """The name of each class of some loose files, by its number. Empty if the labels are numbers, or there are none.

    Args:
        source: As for `sl.files`.
        storage_options: For fsspec.
        options: Those that `sl.files` shares with `pack`, such as `layout` and `label_column`.

    Examples:
        >>> import pathlib
        >>> for name in ("kinds/cat/1.txt", "kinds/dog/1.txt"):
        ...     pathlib.Path(name).parent.mkdir(parents=True)
        ...     _ = pathlib.Path(name).write_text(name)
        >>> sl.tools.classes("kinds")
        ['cat', 'dog']
    """
    with Storage(storage_options) as storage:
        return Samples(storage, os.fspath(source), Rules(**options)).classes
