"""Open a URL as a file, by WebDataset's schemes and environment variables."""

from __future__ import annotations

import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shardline.sources.errors import ShardlineError, UsageError
from shardline.sources.storage import Cache, Storage, redact
from shardline.sources.storage.urls import local_path, scheme
from shardline.webdataset import utils

_UPLOAD = "curl -fsSL -T - {}"
# For each scheme that belongs to a program: the commands that read and write.
_COMMANDS = {
    "gs": ("gsutil cat {}", "gsutil cp - {}"),
    "ais": ("ais get {} -", "ais put - {}"),
    **dict.fromkeys(("sftp", "ftps", "scp"), ("curl -fsSL {}", _UPLOAD)),
}


def secure() -> bool:
    """Whether `WDS_SECURE` forbids commands, rewriting and pickles."""
    return utils.enforce_security or os.environ.get("WDS_SECURE", "0") not in ("", "0")


class _Download(io.RawIOBase):
    """A stream that takes its storage's threads with it when it closes."""

    def __init__(self, url: str, cache: Cache | None = None) -> None:
        self._storage = Storage(cache=cache)
        self._stream = self._storage.open(url)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._storage.close()
        super().close()


class _Upload(io.RawIOBase):
    """A command's standard input. Closing waits for the command, and raises if it failed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._process: Any = subprocess.Popen(url.removeprefix("pipe:"), shell=True, stdin=subprocess.PIPE)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self._process.stdin.write(data))

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        delivered = False
        with suppress(BrokenPipeError):
            self._process.stdin.close()
            delivered = True
        if (status := self._process.wait()) or not delivered:
            raise ShardlineError(f"{redact(self._url)} ended with status {status}, so its output is incomplete.")


def _translated(url: str, writing: bool) -> str:
    url = re.sub("^file:(?!//)", "", url)
    kind = scheme(url)
    if kind == "pipe" and url != "-" and secure():
        raise UsageError(f"WDS_SECURE is set, so {redact(url)} is not run.")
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
    if mode == "rb":
        return io.BufferedReader(_Download(url), max(bufsize, io.DEFAULT_BUFFER_SIZE))
    if scheme(url) != "pipe":
        raise UsageError(f"gopen cannot write to {redact(url)}. Use a pipe: command, or sl.ShardWriter.")
    return _Upload(url)


gopen_schemes: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("__default__", "pipe", "http", "https", "htgs", "hf", *_COMMANDS), _builtin
)
"""The function `(url, mode, bufsize)` that opens each scheme. Add or replace entries as you like."""

gopen_file = gopen_pipe = gopen_curl = gopen_htgs = gopen_hf = gopen_gsutil = gopen_ais = _builtin


def Pipe(command: str | Sequence[str], mode: str = "rb", bufsize: int = 8192, **kw: Any) -> Any:
    """A command's output or input as a file, for the functions in `gopen_schemes`. Failure always raises."""
    return _builtin("pipe:" + (command if isinstance(command, str) else shlex.join(command)), mode[0] + "b", bufsize)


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
        print("GOPEN", redact(url), file=sys.stderr)


def storage_url(url: str) -> str | None:
    """The URL under which a `Storage` reads what `gopen` would, or None if the user's own function opens it."""
    url, opener = _resolved(url)
    return _translated(url, writing=False) if opener is _builtin else None


def open_cached(url: str, cache: Cache) -> Any:
    """Open a URL for reading, through the cache unless the user's own function opens it."""
    if (place := storage_url(url)) is None:
        return gopen(url)
    announce(url)
    return io.BufferedReader(_Download(place, cache))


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
