"""Open a URL as a file, by WebDataset's schemes and environment variables."""

from __future__ import annotations

import io
import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Any

from shardline.sources.errors import UsageError
from shardline.sources.storage import Cache, redact
from shardline.sources.storage.urls import local_path, scheme
from shardline.webdataset.streams import Download, check_allowed
from shardline.webdataset.streams import Pipe as Pipe
from shardline.webdataset.streams import set_options as set_options
from shardline.webdataset.utils import secure

info: dict[str, Any] = {}
"""What a program puts here is printed with each URL under `GOPEN_VERBOSE`."""

_UPLOAD = "curl -fsSL -T - {}"
# For each scheme that belongs to a program: the commands that read and write.
_COMMANDS = {
    "gs": ("gsutil cat {}", "gsutil cp - {}"),
    "ais": ("ais get {} -", "ais put - {}"),
    **dict.fromkeys(("sftp", "ftps", "scp"), ("curl -fsSL {}", _UPLOAD)),
}


def _translated(url: str, writing: bool) -> str:
    url = re.sub("^file:(?!//)", "", url)
    kind = scheme(url)
    if kind == "pipe" and url != "-":
        check_allowed(url)
    if kind == "htgs":
        kind, url = "https", "https://storage.googleapis.com/" + url.partition("://")[2]
    if kind in os.environ.get("USE_AIS_FOR", "").split(":"):
        kind = "ais"
    if kind in _COMMANDS:
        return "pipe:" + _COMMANDS[kind][writing].format(shlex.quote(url))
    return "pipe:" + _UPLOAD.format(shlex.quote(url)) if writing and kind in ("http", "https") else url


def _builtin(url: str, mode: str = "rb", bufsize: int = 8192, **kw: Any) -> Any:
    url = _translated(url, writing=mode == "wb")
    if url == "-":
        return sys.stdout.buffer if mode == "wb" else sys.stdin.buffer
    if scheme(url) == "file":
        return open(local_path(url), mode, buffering=int(os.environ.get("GOPEN_BUFFER", -1)))
    if scheme(url) == "pipe":
        return Pipe(url.removeprefix("pipe:"), mode, bufsize)
    if mode != "rb":
        raise UsageError(f"gopen cannot write to {redact(url)}. Use a pipe: command, or sl.ShardWriter.")
    return io.BufferedReader(Download(url), max(bufsize, io.DEFAULT_BUFFER_SIZE))


gopen_schemes: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("__default__", "pipe", "http", "https", "htgs", "hf", *_COMMANDS), _builtin
)
"""The function `(url, mode, bufsize)` that opens each scheme. Add or replace entries as you like."""

gopen_file = gopen_pipe = gopen_curl = gopen_htgs = gopen_hf = gopen_gsutil = gopen_ais = _builtin


def gopen_error(url: str, *args: Any, **kw: Any) -> Any:
    """Refuse a URL. As `gopen_schemes["__default__"]`, it leaves only the listed schemes open."""
    raise UsageError(f"No function opens {redact(url)}. Add one for its scheme to gopen_schemes.")


def rewrite_url(url: str) -> str:
    """Apply the first rule of `GOPEN_REWRITE="pattern=replacement;..."` that matches the start of `url`."""
    rules = [rule.partition("=") for rule in os.environ.get("GOPEN_REWRITE", "").split(";") if rule]
    if rules and secure():
        raise UsageError("WDS_SECURE is set, so GOPEN_REWRITE is not applied. Unset one of them.")
    for pattern, _, replacement in rules:
        if (changed := re.sub("^" + pattern, replacement, url)) != url:
            return changed
    return url


def _resolved(url: str | os.PathLike[str]) -> tuple[str, Callable[..., Any]]:
    url = rewrite_url(os.fspath(url))
    prefix = re.match(r"([A-Za-z][\w+.-]*):", url)
    if prefix and prefix[1] in gopen_schemes:
        return url, gopen_schemes[prefix[1]]
    return url, _builtin if scheme(url) == "file" else gopen_schemes["__default__"]


def announce(url: str) -> None:
    """Print the URL if `GOPEN_VERBOSE` asks for it."""
    if os.environ.get("GOPEN_VERBOSE", "0") not in ("", "0"):
        print("GOPEN", redact(url), *([info] if info else ()), file=sys.stderr)


def storage_url(url: str) -> str | None:
    """The URL under which a `Storage` reads what `gopen` would, or None if the user's own function opens it."""
    url, opener = _resolved(url)
    return _translated(url, writing=False) if opener is _builtin else None


def open_cached(url: str, cache: Cache) -> Any:
    """Open a URL for reading, through the cache unless the user's own function opens it."""
    if (place := storage_url(url)) is None:
        return gopen(url)
    announce(url)
    return io.BufferedReader(Download(place, cache))


def gopen(url: str | os.PathLike[str], mode: str = "rb", bufsize: int = 8192, **kw: Any) -> Any:
    """Open a path, a URL, a `pipe:` command or "-" as a binary file, in the mode "rb" or "wb"."""
    if mode not in ("rb", "wb"):
        raise UsageError(f"gopen's mode is 'rb' or 'wb', not {mode!r}.")
    url, opener = _resolved(url)
    announce(url)
    return opener(url, mode, bufsize, **kw)


def reader(url: str, **kw: Any) -> Any:
    """`gopen`, for reading."""
    return gopen(url, "rb", **kw)
