"""`hf://`: repositories on the Hugging Face Hub, over its HTTP interface."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

from shardline.sources.errors import UsageError
from shardline.sources.storage.backends.base import Body, Entry, Failure, Stat
from shardline.sources.storage.backends.connections import Connections
from shardline.sources.storage.backends.web import Web
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import origin, redact

_URL = re.compile(
    r"hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def _saved_token() -> str | None:
    if token := os.environ.get("HF_TOKEN", "").strip():
        return token
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    try:
        path = Path(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")).expanduser()
        return path.read_text(encoding="utf-8-sig").strip() or None
    except (OSError, UnicodeError):
        return None


class Hub(Web):
    def __init__(self, options: Mapping[str, Any], transport: Transport, connections: Connections) -> None:
        super().__init__(options, transport, connections)
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self._endpoint = endpoint.rstrip("/")
        self._token = self._find_token()

    def _find_token(self) -> str | None:
        token = self._options.get("token")
        return token if isinstance(token, str) else None if token is False else _saved_token()

    def _credentials(self, url: str) -> dict[str, str]:
        token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return token | super()._credentials(url)

    def _address(self, url: str, *, listing: bool = False) -> str:
        if not url.startswith("hf://"):
            return url
        match = _URL.fullmatch(url)
        if not match or match["repository"].startswith(("datasets/", "spaces/")):
            raise UsageError(f"{redact(url)} should read hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        kind, repository = match["kind"] or "models", match["repository"]
        revision = quote(unquote(match["revision"] or "main"), safe="")
        path = quote((match["path"] or "").strip("/"))
        if listing:
            return f"{self._endpoint}/api/{kind}/{repository}/tree/{revision}/{path}".rstrip("/")
        prefix = "" if kind == "models" else f"{kind}/"
        return f"{self._endpoint}/{prefix}{repository}/resolve/{revision}/{path}"

    def stat(self, url: str) -> Stat:
        # A GET, unlike a HEAD, leaves the file's location known: the Hub limits how often it is asked.
        self._headless.add(origin(self._endpoint))
        return super().stat(self._address(url))

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        return super().get(self._address(url), start, stop, version)

    def entries(self, url: str) -> list[Entry]:
        entries: list[Entry] = []
        page, seen = self._address(url, listing=True), set()
        while page not in seen:
            seen.add(page)
            answer, text = self._text(page)
            try:
                listed = json.loads(text)
                entries += [Entry(e["path"].rpartition("/")[2], e["type"] == "directory") for e in listed]
            except (ValueError, TypeError, KeyError, AttributeError):
                raise Failure("the answer is not a listing of the Hub. Check HF_ENDPOINT") from None
            following = re.search(r'<([^>]+)>\s*;\s*rel="?next', answer.headers.get("Link", ""))
            if not following:
                return entries
            # A mirror may link to the host that it mirrors, which must not get the mirror's token.
            page = page.partition("?")[0] + "?" + urljoin(page, following[1]).partition("?")[2]
        raise Failure("the pages of the listing run in a circle")

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._token = self._find_token()
        super().renew(self._address(url), headers)
