"""The Hugging Face Hub's conventions: what an `hf://` URL names, and where the user's token is kept."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from shardline.sources.errors import UsageError
from shardline.sources.storage.urls import redact

_KINDS = ("datasets", "models", "spaces", "kernels", "buckets")
_URL = re.compile(
    rf"(?i:hf)://(?:(?P<kind>{'|'.join(_KINDS)})/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


class Place(NamedTuple):
    """A file or folder on the Hub. A bucket has no revision."""

    kind: str
    repository: str
    revision: str
    path: str


def parse(url: str) -> Place:
    match = _URL.fullmatch(url)
    if not match or (not match["kind"] and match["repository"].partition("/")[0] in _KINDS):
        raise UsageError(
            f"{redact(url)} should read hf://datasets/OWNER/NAME[@REVISION]/PATH or hf://buckets/OWNER/NAME/PATH."
        )
    bucket = match["kind"] == "buckets"
    if bucket and match["revision"]:
        raise UsageError(f"{redact(url)} names a revision, which a bucket does not have. Leave it out.")
    revision = "" if bucket else unquote(match["revision"] or "main")
    return Place(match["kind"] or "models", match["repository"], revision, (match["path"] or "").strip("/"))


def find_token(option: object) -> str | None:
    """The token to send. The storage option `token` is one, False for none, or True to insist on the saved one."""
    if isinstance(option, str):
        return _cleaned(option)
    forbidden = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
    if option is False or (forbidden and option is not True):
        return None
    token = _cleaned(os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN", "")) or _saved_token()
    if option is True and not token:
        raise UsageError("The storage option token=True needs a token. Set HF_TOKEN, or run `hf auth login`.")
    return token


def _saved_token() -> str | None:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = os.path.expandvars(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")))
    try:
        return _cleaned(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError):
        return None


def _cleaned(token: str) -> str | None:
    return re.sub(r"[\r\n]", "", token).strip() or None
