"""The shards that a job writes: their names, their number, and what may be replaced."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardline.sources import compression
from shardline.sources.errors import NotFoundError, ShardlineError, UsageError, WorkerError
from shardline.sources.shards import SUFFIXES, Entry, shard_url, sidecar, update_manifest, write_shard
from shardline.sources.shards.folders import dataset_prefix, journal_name
from shardline.sources.shards.manifest import names_in
from shardline.sources.shards.shard_file import remove_sidecar
from shardline.sources.shards.writer import parse_pattern
from shardline.sources.storage import Storage, basename, join, redact, sibling, with_suffix
from shardline.sources.storage.pending import ExistsError
from shardline.sources.storage.urls import is_command, local_path
from shardline.tools.jobs.journal import Journal, seal, unseal
from shardline.tools.jobs.runner import Runner

_SHARD_BYTES = 250_000_000
_DEFAULT_NAME = re.compile(r"shard-\d{6,}\.tar(\.(gz|zst|xz|bz2))?")
_UNFINISHED = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")

Produce = Callable[[Any], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Sizing:
    """How many shards to make. At most one of the three is set."""

    shard_size: int | None
    shard_samples: int | None
    shards: int | None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None]
        if len(given) > 1 or not all(isinstance(value, int) and value > 0 for value in given):
            raise UsageError("Pass at most one of shard_size, shard_samples and shards, as a positive whole number.")

    def bounds(self, samples: int, size: int, sample_at: Callable[[int], int] | None = None) -> list[int]:
        """Where each shard starts, then the end. With `sample_at(byte)`, sizes are even; without, counts are."""
        if self.shards and self.shards > samples:
            raise UsageError(f"{samples:,} samples cannot fill {self.shards:,} shards. Ask for fewer.")
        if self.shard_samples:
            count, sample_at = -(-samples // self.shard_samples), None
        else:
            count = self.shards or min(samples, -(-size // (self.shard_size or _SHARD_BYTES)))
        bounds = [0]
        for n in range(1, count):
            cut = sample_at(size * n // count) if sample_at else samples * n // count
            bounds.append(min(max(cut, bounds[-1] + 1), samples - count + n))  # none is empty
        return [*bounds, samples]


def tar_size(sizes: Iterable[int]) -> int:
    """What members of these sizes take in a shard, if their names are short."""
    return sum(512 + size + -size % 512 for size in sizes)


def same_place(storage: Storage, url: str) -> str:
    """A form of `url` in which two names of one file or folder are equal."""
    return os.path.realpath(local_path(url)) if storage.is_local(url) else redact(url).rstrip("/")


class Destination:
    """A context manager, in which `claim` comes before `write`.

    Attributes:
        folder: Holds the shards.
        scratch: The job's other journals, which are deleted along with its own.
        prefix: What the names of the dataset's other files start with, since patterns may share a folder.
    """

    def __init__(
        self, storage: Storage, out: str | os.PathLike[str], compress: str | None, checksums: bool, overwrite: bool
    ) -> None:
        self._storage, self._checksums, self._overwrite = storage, checksums, overwrite
        out = os.fspath(out)
        if is_command(out) or not out:
            raise UsageError("Shards are written to a folder or a pattern, not to a command or standard output.")
        if compress not in (None, "gz", "zst", "xz", "bz2"):
            raise UsageError(f'compress is "gz", "zst", "xz", "bz2" or None, not {compress!r}.')
        self._whole_folder = not basename(out).lower().endswith(SUFFIXES)
        if self._whole_folder and re.search(r"%\d*d|[{}]", basename(out)):
            raise UsageError(f"The pattern {redact(out)} must end in .tar.")
        pattern = join(out, "shard-%06d.tar") if self._whole_folder else out
        if compress and basename(pattern).lower().endswith(".tar"):
            pattern = with_suffix(pattern, "." + compress)
        elif compress and compression.from_suffix(basename(pattern)) != compression.from_suffix("a." + compress):
            raise UsageError(f"{redact(out)} names another compression than {compress}. Leave one out.")
        self._url, self._pattern = pattern, parse_pattern(pattern)
        self.folder = sibling(pattern, "") or "./"
        self.prefix = dataset_prefix(self._pattern.head.rpartition("/")[2] + self._pattern.tail)
        self._journal: Journal | None = None
        self._done: dict[int, bytes] = {}
        self.scratch: list[Journal] = []

    def bounds(self, sizing: Sizing, samples: int, size: int, sample_at: Callable[[int], int] | None) -> list[int]:
        """`sizing.bounds`, for a pattern with a number. One without names a single shard."""
        if self._pattern.width is not None:
            return sizing.bounds(samples, size, sample_at)
        if any(vars(sizing).values()) and len(sizing.bounds(samples, size)) > 2:
            raise UsageError(f"{redact(self._url)} names a single shard. Put %06d in its name.")
        return [0, samples]

    def owns(self, name: str) -> bool:
        """Whether a shard of this name in `folder` would be replaced."""
        return bool(_DEFAULT_NAME.fullmatch(name) if self._whole_folder else self._pattern.numbers({name}))

    def claim(self, job: Mapping[str, Any], others: Sequence[str] = ()) -> None:
        """Begin or continue `job`, which also writes the files `others`. Nothing is replaced yet."""
        job = {**job, "names": basename(self._url), "checksums": self._checksums}
        journal = Journal(self._storage, join(self.folder, journal_name(self.prefix) + "/"), job)
        names, differences, where = (
            sorted(names_in(self._storage, self.folder)),
            journal.differences(),
            redact(self.folder),
        )
        foreign = [n for n in names if n.lower().endswith(SUFFIXES) and n[0] != "." and not self.owns(n)]
        if foreign and self._whole_folder:
            raise ExistsError(
                f"{where} holds other shards, such as {foreign[0]}, which readers of the folder would mix with the "
                "new ones. Choose another folder, or give a pattern such as FOLDER/new-%06d.tar."
            )
        if differences and not self._overwrite:
            raise ExistsError(
                f"{where} holds an unfinished job that differs from this one in: {', '.join(differences)}. Run that "
                "job again to finish it, or pass overwrite=True to start this one in its place."
            )
        existing = [name for name in names if self.owns(name) or name in others]
        if existing and differences is None and not self._overwrite:
            raise ExistsError(f"{where} already holds {existing[0]}. Choose another place, or pass overwrite=True.")
        self._done, self._journal = journal.begin(), journal

    def write(self, runner: Runner, produce: Produce, tasks: Sequence[Any], samples: Sequence[int]) -> list[Entry]:
        """Write a shard of `produce(task)` for each task that is not done, and delete the pattern's other shards."""
        urls, journal = [shard_url(self._url, n) for n in range(len(tasks))], self._journal
        present = names_in(self._storage, self.folder)
        entries = {n: Entry(*unseal(data)) for n, data in self._done.items()}
        entries = {n: e for n, e in entries.items() if {e.name, e.name + sidecar.SUFFIX} <= present}
        if old := set(filter(self.owns, present)) - {entry.name for entry in entries.values()}:
            for name in old:  # now, so that a kill cannot leave old samples among new ones
                remove_sidecar(self._storage, join(self.folder, name))
                self._storage.remove(join(self.folder, name))
            update_manifest(self._storage, self.folder)

        def receive(number: int, entry: Entry) -> None:
            entries[number], self._done[number] = entry, seal(entry)
            if journal:
                journal.save(number, self._done[number])

        function = partial(_write, self._storage, self._checksums, produce)
        runner.each(function, list(zip(urls, tasks)), receive, "Writing", samples=samples, skip=set(entries))
        update_manifest(self._storage, self.folder, entries.values())
        return [entries[n] for n in range(len(tasks))]

    def _sweep(self) -> None:
        """Delete what killed writers left."""
        for name in names_in(self._storage, self.folder):
            if (match := _UNFINISHED.fullmatch(name)) and self.owns(match[1].removesuffix(sidecar.SUFFIX)):
                with suppress(NotFoundError):
                    self._storage.remove(join(self.folder, name))

    def __enter__(self) -> Destination:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._journal is None:
            return
        # Bad input needs a changed job, which an empty record of this one must not stand in the way of.
        hopeless = isinstance(error, ShardlineError) and not isinstance(error, OSError | WorkerError)
        if error is None or (hopeless and not any(map(self.owns, names_in(self._storage, self.folder)))):
            self._sweep()
            for journal in [*self.scratch, self._journal]:
                journal.clear()


def _write(storage: Storage, checksums: bool, produce: Produce, task: tuple[str, Any]) -> Entry:
    return write_shard(storage, task[0], produce(task[1]), overwrite=True, checksums=checksums)
