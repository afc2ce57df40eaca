"""The files that `measure` writes: their names, and what may be replaced."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardline.sources.errors import NotFoundError, UsageError
from shardline.sources.hashing import digest
from shardline.sources.joins.pairing import stem
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import SUFFIXES, group
from shardline.sources.shards.manifest import names_in
from shardline.sources.storage import Storage, basename, join, redact, sibling
from shardline.sources.storage.pending import exists_error
from shardline.sources.storage.urls import is_command
from shardline.tools.measuring.loose import LooseRun
from shardline.tools.shard import Shard


class Output:
    """One Parquet file, or a folder with one for each shard.

    Attributes:
        files: Each file's name, with the numbers of the shards whose rows it holds.
        journal: The folder of the unfinished job. Jobs that write other files beside these have their own.
    """

    def __init__(self, storage: Storage, out: str | os.PathLike[str], shards: Sequence[Shard], overwrite: bool) -> None:
        self._storage, self._overwrite = storage, overwrite
        out = os.fspath(out)
        if is_command(out) or not out:
            raise UsageError("Tables are written to a folder or a .parquet file, not to a command or standard output.")
        if basename(out).lower().endswith(SUFFIXES):
            raise UsageError(f"The output {redact(out)} is named like a shard. Name a folder or a .parquet file.")
        if basename(out).lower().endswith(".parquet") and not out.endswith("/"):
            self._folder, self.files = sibling(out, "") or "./", {basename(out): list(range(len(shards)))}
        elif any(isinstance(shard, LooseRun) for shard in shards):
            raise UsageError(
                f"{shards[0].name} holds loose files and no shards, so it gets one table. Name a .parquet file."
            )
        else:
            self._folder, self.files = out, _by_stem(shards)
        self.journal = join(self._folder, f".shardline-measure-{digest(list(self.files))}/")

    @property
    def urls(self) -> list[str]:
        return [redact(join(self._folder, name)) for name in self.files]

    def refuse_existing(self) -> None:
        """Raise if a file is in the way."""
        present = set() if self._overwrite else names_in(self._storage, self._folder)
        if existing := [name for name in self.files if name in present]:
            raise exists_error(join(self._folder, existing[0]))

    def write(self, content: Callable[[list[int]], bytes]) -> None:
        """Write each file, as `content` of its shards' numbers."""
        storage, present = self._storage, names_in(self._storage, self._folder)
        # What a killed run was writing is named .NAME.RANDOM.tmp.
        doomed = {n for n in present if n[0] == "." and n.endswith(".tmp") and n[1:].rsplit(".", 2)[0] in self.files}
        if self._overwrite and len(self.files) > 1:  # first, so that a kill cannot leave old tables among new ones
            doomed |= present & self.files.keys()
        for name in doomed:
            with suppress(NotFoundError):
                storage.remove(join(self._folder, name))

        def write_one(name: str) -> None:
            url, data = join(self._folder, name), content(self.files[name])
            if name in present and not self._overwrite and storage.read(url) == data:
                return  # A run that was killed had come this far.
            with storage.create(url, self._overwrite) as file:
                file.write(data)

        list(concurrently(write_one, list(self.files)))


def _by_stem(shards: Sequence[Shard]) -> dict[str, list[int]]:
    folders = group([shard.url for shard in shards])
    files: dict[str, list[int]] = {}
    for number, name in sorted(pair for folder in folders for pair in zip(folder.parts, folder.names)):
        table = stem(name) + ".parquet"
        if table in files:
            raise UsageError(
                f"{shards[files[table][0]].name} and {shards[number].name} would both get the table {table}. Measure "
                "each folder into a folder of its own, or all into one file whose name ends in .parquet."
            )
        files[table] = [number]
    return files
