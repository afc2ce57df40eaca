"""Group shards by folder, and find what lies beside them: their index, and journals of unfinished jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from shardline.sources.hashing import digest
from shardline.sources.storage import Storage, basename, join, redact, sibling
from shardline.sources.storage.urls import is_command, local_path, scheme, split_query

SUFFIXES = (
    ".tar",
    ".tar.gz",
    ".tgz",
    ".tar.zst",
    ".tar.zstd",
    ".tzst",
    ".tar.xz",
    ".txz",
    ".tar.bz2",
    ".tbz2",
)

JOB_FILE = "job.json"  # in a journal, from its beginning to its end
_JOURNAL = ".shardline-job"
RANK_MARK = re.compile(r"-(\d{5,})of(\d{5,})")  # in the names that each rank's write_shards gives

# These sign one object's path, so the same query on another name is refused.
_SIGNED = re.compile(r"[?&](?:(?:x-[a-z]+-|q-)?signature=|sr=b(?:&|$))", re.IGNORECASE)


@dataclass
class Folder:
    """The shards of a dataset that lie side by side.

    Attributes:
        url: The folder, with its shards' query.
        searchable: Whether the URL of another file in it follows from a shard's.
        parts: The place of each of its shards in the dataset.
        names: The file name of each.
    """

    url: str
    searchable: bool
    parts: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


def group(urls: Sequence[str]) -> list[Folder]:
    """The folders of `urls`, in order of appearance. All commands share one that has no URL."""
    folders: dict[str, Folder] = {}
    for part, url in enumerate(urls):
        if not ("?" in url or "%" in url or "::" in url or is_command(url)):  # several times faster
            head, slash, name = url.rpartition("/")
            place = path = head + slash or "./"
        elif is_command(url):
            place, path, name = "", "", _command_name(url)
        else:
            place, name = sibling(url, "") or "./", basename(url)
            path = split_query(place)[0]
        folder = folders.get(path)
        if folder is None:
            folder = folders[path] = Folder(place, bool(place) and not _SIGNED.search(split_query(url)[1]))
        elif folder.url != place:  # a query of its own for each shard
            folder.searchable = False
        folder.parts.append(part)
        folder.names.append(name)
    return list(folders.values())


def _command_name(url: str) -> str:
    """The name of the file that a command seems to read."""
    words = [word for word in redact(url).removeprefix("pipe:").split() if word != "***"]
    files = [word for word in words[1:] if "." in word] or words or ["-"]
    return basename(next((word for word in files if ".tar" in word or ".tgz" in word), files[-1]))


def _identity(folder: str) -> str:
    if scheme(folder) == "file":
        return os.path.realpath(local_path(folder))
    return split_query(redact(folder))[0].rstrip("/")


def label(folder: str) -> str:
    """The folder's own name, fit to be part of another."""
    return re.sub(r"[^\w.-]", "_", _identity(folder).rpartition("/")[2])[:80].lstrip(".") or "root"


def index_folder(folder: str, root: str | os.PathLike[str] | None) -> str:
    """Where the index of the shards in `folder` is written: beside them, or in its own folder in `root`."""
    if root is None:
        return folder
    return join(os.fspath(root), f"{label(folder)}-{digest(_identity(folder))[:8]}/")


def dataset_prefix(unnumbered: str) -> str:
    """What tells a dataset's files from others in its folder, given a shard's name without its number."""
    stem = re.sub(r"\.t\w+(\.\w+)?$", "", unnumbered)
    return "" if stem in ("shard-", "") else stem.rstrip("-_") + "-"


def journal_name(prefix: str) -> str:
    """The subfolder that exists while `pack` or `reshard` writes the dataset with this prefix."""
    return f"{_JOURNAL}-{prefix}".rstrip("-")


def unfinished_jobs(storage: Storage, folder: Folder, listing: Iterable[str]) -> list[str]:
    """The journals in the folder's listing whose jobs were writing its shards. Other datasets' do not count."""
    journals = {name for name in listing if name.startswith(_JOURNAL)}
    if journals:
        journals &= {journal_name(dataset_prefix(rest)) for name in folder.names for rest in _unnumbered(name)}
    urls = [join(folder.url, name) for name in sorted(journals)]
    return [url for url in urls if storage.exists(join(url, JOB_FILE))]  # some storages keep an emptied folder


def absent_ranks(names: Iterable[str]) -> list[int]:
    """The ranks that have no shard among these, which several ranks wrote."""
    marks = {(int(match[1]), int(match[2])) for name in names if "of" in name and (match := RANK_MARK.search(name))}
    sizes = {size for rank, size in marks if rank < size <= 1 << 20}
    return sorted({rank for size in sizes for rank in range(size) if (rank, size) not in marks})


def _unnumbered(name: str) -> Iterator[str]:
    """`name` without each stretch of digits that may be the shard's number."""
    for digits in re.finditer("[0-9]+", name):
        for start, stop in combinations(range(digits.start(), digits.end() + 1), 2):
            yield name[:start] + name[stop:]
