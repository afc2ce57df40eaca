"""Turn what a user names (braces, globs, lists, folders) into URLs."""

from __future__ import annotations

import fnmatch
import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import braceexpand

from shardline.sources.errors import NotFoundError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage.backends.base import Entry
from shardline.sources.storage.urls import WEB, is_command, join, local_path, redact, scheme, split_query

Urls: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"
Lister: TypeAlias = Callable[[str], list[Entry]]

# What lies beside shards and is none: indexes, checksums, and unfinished downloads or writes.
_COMPANIONS = (
    *(".idx", ".index", ".md5", ".sha256", ".crc", ".lock"),
    *(".tmp", ".part", ".partial", ".incomplete", ".crdownload", "~"),
)
_WRAPPERS = {"simplecache", "filecache", "blockcache", "cached"}
_CONTAINERS = {"zip", "tar", "libarchive", "dir", "reference"}
_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?|([A-Za-z])\.\.([A-Za-z])(?:\.\.-?\d+)?")
_NEXT_URL = re.compile(rf"\s*(?:[\w+.-]+://|pipe:|(?:-|{'|'.join(_WRAPPERS)})$|[^=&]*\.t(?:ar|gz)\b[^=&]*$)")
_FEW = 64  # up to so many remote names without an extension are each asked whether they are a folder


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts "2.tar" before "10.tar"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def expand(
    urls: Urls, suffixes: tuple[str, ...], limits: Limits, entries: Lister, exists: Callable[[str], bool]
) -> list[str]:
    """The URLs that `urls` names. Lists and braces keep their order; globs and folders are sorted."""
    found: list[str] = []
    for pattern in split_patterns(urls, limits):
        for url in pattern:
            if is_command(url):
                found.append(url)
            elif _is_glob(url) and not _is_literal(url, exists):
                found += _matches(url, suffixes, entries)
            elif url.endswith(suffixes) or not _is_folder(url, entries, len(pattern) <= _FEW):
                found.append(url)
            else:
                found += _folder(url, suffixes, entries)
    if not found:
        raise UsageError("The list of URLs is empty. Pass a path, a pattern or a list of them.")
    return found


def split_patterns(urls: Urls, limits: Limits) -> Iterator[list[str]]:
    if isinstance(urls, bytes) or not isinstance(urls, str | os.PathLike | Iterable):
        raise UsageError(f"URLs are a string, a path or a list of them, not {type(urls).__name__}.")
    if isinstance(urls, set | frozenset):  # its order differs between processes
        urls = sorted(urls, key=lambda url: natural(str(url)))
    for item in [urls] if isinstance(urls, str | os.PathLike) else urls:
        if isinstance(item, os.PathLike):
            path = os.fsdecode(item)
            yield _braces("./" + path if is_command(path) else path, limits)
        elif isinstance(item, str):
            for part in _split_list(item):
                yield _braces(part, limits)
        else:
            raise UsageError(f"A URL is a string or a path, not {type(item).__name__}.")


def _split_list(text: str) -> list[str]:
    """Split at "::", but not inside an IPv6 address, a web URL's query or one of fsspec's chains."""
    urls: list[str] = []
    chained = False
    for part in re.split(r"::(?![0-9A-Fa-f:.]*\])", text) if "::" in text else [text]:
        if urls and _in_query(urls[-1]) and not _NEXT_URL.match(part):
            urls[-1] += "::" + part
            continue
        if not part.strip():
            raise UsageError(f"{redact(text)!r} holds an empty URL. Is a variable unset?")
        if chained:
            urls[-1] += "::" + part
        else:
            urls.append(part.strip("\r\n"))
        protocol, separator, _ = part.partition("://")
        chained = protocol in _WRAPPERS or (bool(separator) and protocol in _CONTAINERS)
    return [_with_protocol(url) for url in urls] if "::" in text else urls


def _in_query(url: str) -> bool:
    return scheme(url) in WEB and "?" in url


def _with_protocol(url: str) -> str:
    if _in_query(url):
        return url
    head, link, last = url.rpartition("::")
    return f"{head}::file://{last}" if link and "://" not in last and "]" not in last else url


def _braces(pattern: str, limits: Limits) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    try:
        limits.check("brace_expansion", _count(pattern), f"URLs in {redact(pattern)}")
        return list(braceexpand.braceexpand(pattern, escape="\\{" in pattern or "\\}" in pattern))
    except (ValueError, RecursionError):
        pass  # raised below, since the library's message shows the URL's secrets
    raise UsageError(f"{redact(pattern)} has unbalanced braces. Write a range as {{000..123}}.")


def _count(pattern: str) -> int:
    """How many strings the braces give, without making them."""
    # One entry per open brace: the sizes of its alternatives, and where it began.
    groups: list[tuple[list[int], int]] = [([1], 0)]
    for mark in re.finditer(r"\\[{},]|[{},]", pattern):
        if mark[0] == "{":
            groups.append(([1], mark.end()))
        elif mark[0] == "," and len(groups) > 1:
            groups[-1][0].append(1)
        elif mark[0] == "}" and len(groups) > 1:
            sizes, start = groups.pop()
            size = sum(sizes)
            if span := _RANGE.fullmatch(pattern, start, mark.start()):
                first, last = (int(span[1]), int(span[2])) if span[1] else (ord(span[4]), ord(span[5]))
                size = abs(last - first) // (int(span[3] or 1) or 1) + 1
            groups[-1][0][-1] *= size
    return math.prod(sum(sizes) for sizes, _ in groups)


def _split_root(url: str) -> tuple[str, list[str], str]:
    """The part that is never a pattern, the path's segments, and the query or the rest of a chain."""
    head, tail = split_query(url)
    match = re.match(r"(?:\w+::)*(?:https?://[^/]*/?|[\w+.-]+:///?)|/?", head)
    root = match[0] if match else ""
    path, link, outer = head[len(root) :].partition("::") if "://" in root else (head[len(root) :], "", "")
    return root, [segment for segment in path.split("/") if segment], link + outer + tail


def _is_glob(url: str) -> bool:
    return glob.has_magic(url) and any(map(glob.has_magic, _split_root(url)[1]))


def _is_literal(url: str, exists: Callable[[str], bool]) -> bool:
    """Whether a name with "[" or "?" in it is that of a file."""
    if "*" in split_query(url)[0]:
        return False
    return scheme(url) in WEB or exists(url)


def _is_folder(url: str, entries: Lister, ask: bool) -> bool:
    head, kind = split_query(url)[0], scheme(url)
    if head.endswith("/"):
        return True
    if kind == "file":
        return os.path.isdir(local_path(url))
    if kind in WEB or not ask:
        return False
    try:
        return bool(entries(url))
    except NotFoundError:
        return False


def _folder(url: str, suffixes: tuple[str, ...], entries: Lister) -> list[str]:
    listed = [entry for entry in entries(url) if not entry.name.startswith(".")]
    names = [name for name, is_folder, _ in listed if not is_folder and name.lower().endswith(suffixes or "")]
    if not names:
        below = " Its subfolders are not searched: end the URL with /**/* for that."
        raise NotFoundError(
            f"The folder {redact(url)} holds no file that ends in {' or '.join(suffixes)}."
            + (below if any(entry.is_folder for entry in listed) else "")
        )
    return [join(url, name) for name in sorted(names, key=natural)]


def _matches(url: str, suffixes: tuple[str, ...], entries: Lister) -> list[str]:
    root, segments, tail = _split_root(url)
    fixed = next(i for i, segment in enumerate(segments) if glob.has_magic(segment))
    base = root + "".join(segment + "/" for segment in segments[:fixed]) + tail
    if segments[-1] == "**":
        segments.append("*")
    paths = set(_descend(base, "", segments[fixed:], entries))
    paths = {path for path in paths if not path.endswith(_COMPANIONS) or segments[-1].endswith(_COMPANIONS)}
    if segments[-1].endswith("*"):  # an open end also catches manifests and READMEs
        paths = {path for path in paths if path.lower().endswith(suffixes)} or paths
    if not paths:
        raise NotFoundError(f"No file matches {redact(url)}. Check the folder and the pattern.")
    return [join(base, path) for path in sorted(paths, key=natural)]


def _descend(base: str, path: str, segments: list[str], entries: Lister) -> Iterator[str]:
    """The files below `base` + `path` that match. A folder that cannot be listed raises."""
    segment, rest = segments[0], segments[1:]
    try:
        listed = entries(join(base, path))
    except NotFoundError:
        if path:  # it was in its parent's listing a moment ago
            raise
        return
    if segment == "**":
        yield from _descend(base, path, rest, entries)
        rest = segments
    for name, is_folder, _ in listed:
        hidden = name.startswith(".") and not segment.startswith(".")
        if hidden or not (name == segment or fnmatch.fnmatchcase(name, segment)):
            continue
        if is_folder and rest:
            yield from _descend(base, f"{path}{name}/", rest, entries)
        elif not is_folder and not rest:
            yield path + name
