"""Take URLs apart and put them together, and hide their secrets. No I/O."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from urllib.parse import quote, unquote

from shardline.sources.errors import DataError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_CHAIN = re.compile(r"::[A-Za-z][A-Za-z0-9+.-]*://")
_USERINFO = re.compile(r"(?<=://)[^/?#]*@")
# A password that was not percent-encoded may hold "/", "?" or "#".
_RAW_PASSWORD = re.compile(r"(?<=://)[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
_EMBEDDED = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://[^\s'\"]+")
_PLAIN_FILE = re.compile(r"[\w./+-]+\.(?:tar|tgz|gz|zst|xz|bz2|jsonl?|txt|parquet)")
WEB = ("http", "https")


def is_command(url: str) -> bool:
    """Whether `url` names a command's output or standard input."""
    return url == "-" or url.startswith("pipe:")


def refuse_command(name: str, source: str) -> str:
    """Return `name`, which was read from the manifest or listing `source`, unless it names a command."""
    if is_command(name.strip()):
        raise DataError(
            f"{redact(source)} lists {redact(name.strip())!r}, which names a command or standard input. "
            "Data is never run: if you trust it, pass it as a URL yourself."
        )
    return name


@lru_cache(maxsize=512)
def scheme(url: str) -> str:
    """The protocol in lower case: "file" for a path, "pipe" for a command, "chain" for an fsspec chain."""
    if is_command(url):
        return "pipe"
    if "::" in url and _CHAIN.search(url):
        return "chain"
    match = _SCHEME.match(url)
    name = match[1].lower() if match else "file"
    return "file" if name == "local" else name


def local_path(url: str) -> str:
    """The path that a URL with the scheme "file" names."""
    if match := _SCHEME.match(url):
        url = url[match.end() :]
        url = url.removeprefix("localhost") if url.startswith("localhost/") else url
        if "%" in url and not os.path.lexists(url):  # Path.as_uri() quotes; fsspec does not
            url = unquote(url)
    return os.path.expanduser(url)


@lru_cache(maxsize=512)
def origin(url: str) -> str:
    """The protocol and the host or bucket."""
    match = re.match(r"[^/]*//[^/?#]*", url)
    return match[0] if match else ""


def split_query(url: str) -> tuple[str, str]:
    """The URL before its query, and the query with its "?". In a path, "?" is just a character."""
    if "?" not in url:
        return url, ""
    kind = scheme(url)
    head, _, query = url.partition("?")
    if kind in WEB or (kind not in ("file", "pipe") and "=" in query):
        return head, "?" + query
    return url, ""


def redact(url: str | os.PathLike[str]) -> str:
    """`url` without its user, password and query values; of a command, only the program and its files."""
    url = os.fspath(url)
    if url.startswith("pipe:"):
        return _redact_command(url)
    if "://" not in url:
        return url
    if "@" in url:
        url = _RAW_PASSWORD.sub("", _USERINFO.sub("", url))
    head, query = split_query(url)
    if not query:
        return head
    names = (part.partition("=") for part in query[1:].split("&"))
    return head + "?" + "&".join(f"{name}=***" if value.strip("=") else "***" for name, _, value in names)


def _redact_command(url: str) -> str:
    kept: list[str] = []
    for word in (word.strip("'\"") for word in url[len("pipe:") :].split()):
        if _EMBEDDED.fullmatch(word):
            kept.append(redact(word))
        elif _PLAIN_FILE.fullmatch(word) or (not kept and re.fullmatch(r"[\w./+-]+", word)):
            kept.append(word)
        elif kept[-1:] != ["***"]:
            kept.append("***")
    return "pipe:" + " ".join(kept)


def scrub(text: str, url: str) -> str:
    """Another library's message about `url`, without that URL's secrets or any other's."""
    secrets = [part.partition("=")[2] for part in split_query(url)[1].split("&")]
    if match := _USERINFO.search(url) or _RAW_PASSWORD.search(url):
        secrets += match[0][:-1].split(":")
    text = _EMBEDDED.sub(lambda found: redact(found[0]), text)
    for secret in secrets:
        if len(secret) >= 4:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def _split_name(url: str) -> tuple[str, str]:
    """The part that ends in the file's name, and what follows: a query, or the rest of a chain."""
    if scheme(url) == "chain":
        first = _SCHEME.search(url)
        if first and (link := _CHAIN.search(url, first.end())):
            return url[: link.start()], url[link.start() :]
    return split_query(url)


def _is_web(head: str) -> bool:
    return scheme(head.rpartition("::")[2]) in WEB or scheme(head) in WEB


def basename(url: str) -> str:
    """The name of the file or folder, without a query."""
    head = _split_name(url)[0]
    name = head.rstrip("/").rpartition("/")[2]
    return unquote(name) if "%" in name and _is_web(head) else name


def with_suffix(url: str, suffix: str) -> str:
    """`url` with `suffix` appended to the file's name: "a.tar?x=1" and ".idx" give "a.tar.idx?x=1"."""
    head, tail = _split_name(url)
    return head + suffix + tail


def sibling(url: str, name: str) -> str:
    """The URL of `name` in the folder of `url`, with the same query."""
    head, tail = _split_name(url)
    folder, slash, _ = head.rpartition("/")
    return _inside(folder + slash, name) + tail


def join(folder_url: str, relative: str) -> str:
    """The URL of the path `relative` inside a folder, with the folder's query. It is never a command."""
    head, tail = _split_name(folder_url)
    return _inside(head if head.endswith("/") or not head else head + "/", relative) + tail


def _inside(folder: str, name: str) -> str:
    if not folder:
        return "./" + name if is_command(name) else name
    if _is_web(folder):
        name = quote(name, safe="/~!$&'()+,;=:@", errors="surrogateescape")
    return folder + name
