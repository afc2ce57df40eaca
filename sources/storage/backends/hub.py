"""`hf://`: repositories and buckets on the Hugging Face Hub, over its HTTP interface."""

from __future__ import annotations

import json
import os
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, urljoin

from shardline.sources.errors import ShardlineWarning
from shardline.sources.hashing import digest
from shardline.sources.storage.backends.answers import Answer
from shardline.sources.storage.backends.base import Body, Entry, Failure, Stat
from shardline.sources.storage.backends.connections import Connections
from shardline.sources.storage.backends.hub_names import Place, find_token, parse
from shardline.sources.storage.backends.web import Web
from shardline.sources.storage.commits import COMMIT, Commits
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import origin


def _branch(place: Place) -> str:
    """Its name in `Commits`. The endpoint is no part of it, since a mirror has the same commits."""
    return digest([place.kind, place.repository, place.revision])


class Hub(Web):
    """Every request names a commit in place of the URL's branch or tag."""

    def __init__(
        self, options: Mapping[str, Any], transport: Transport, connections: Connections, commits: Commits
    ) -> None:
        super().__init__(options, transport, connections)
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self._endpoint = endpoint.rstrip("/")
        self._token = find_token(self._options.get("token"))
        self._commits, self._resolving = commits, threading.Lock()

    def _credentials(self, url: str) -> dict[str, str]:
        token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return token | super()._credentials(url)

    def pinned(self, url: str) -> Place:
        """What `url` names, with a commit as its revision."""
        place = parse(url)
        if not place.revision or COMMIT.fullmatch(place.revision):
            return place
        with self._resolving:
            commit = self._commits.of(_branch(place), lambda: self._resolve(place))
        return place._replace(revision=commit or place.revision)

    def _resolve(self, place: Place) -> str:
        """Where the branch is now. A mirror may lack the Hub's API, and tell it only with a file."""
        try:
            text = self._text(f"{self._api(place)}/revision/{quote(place.revision, safe='')}?expand=sha")[1]
            with suppress(ValueError, TypeError, KeyError):
                if COMMIT.fullmatch(commit := json.loads(text)["sha"]):
                    return str(commit)
        except Failure as failure:
            if failure.status not in (400, 401, 403, 404, 405, 501) or isinstance(failure, _Explained):
                raise
        address = self._file(place._replace(path=place.path or ".gitattributes"))
        with closing(self._send("HEAD", address, self._credentials(address))) as answer:
            if COMMIT.fullmatch(commit := answer.headers.get("X-Repo-Commit", "")):
                return commit
            if answer.status in (401, 403, 408, 429) or (answer.status >= 500 and answer.status != 501):
                raise self._failure(answer, address)
        warnings.warn(
            f"The server does not tell which commit {place.repository}@{place.revision} is, so if that moves during "
            f"the run, two commits are mixed. Name the commit: hf://{place.kind}/{place.repository}@COMMIT/...",
            ShardlineWarning,
            stacklevel=2,
        )
        return ""

    def _api(self, place: Place) -> str:
        return f"{self._endpoint}/api/{place.kind}/{place.repository}"

    def _file(self, place: Place) -> str:
        prefix = "" if place.kind == "models" else f"{place.kind}/"
        revision = place.revision and quote(place.revision, safe="") + "/"
        return f"{self._endpoint}/{prefix}{place.repository}/resolve/{revision}{quote(place.path)}"

    def _address(self, url: str) -> str:
        return self._file(self.pinned(url)) if url[:5].lower() == "hf://" else url

    def _failure(self, answer: Answer, url: str) -> Failure:
        code = answer.headers.get("X-Error-Code")
        failure = super()._failure(answer, url)
        if code == "GatedRepo":
            remedy = "Accept the repository's terms on its page, and set HF_TOKEN to a token of that account"
            return Failure(f"{failure}. {remedy}", status=failure.status)
        gone = [commit for commit in self._commits.held.values() if commit and commit in url]
        if code == "RevisionNotFound" and gone:
            # Without the status 404, since every file would look missing, and could be skipped as such.
            return Failure(
                f"the Hub does not have commit {gone[0]}, at which this run or its checkpoint began. If the history "
                "was rewritten, build the pipeline anew and restore only the epoch, with set_epoch"
            )
        return _Explained(str(failure), status=failure.status, wait=failure.wait) if code else failure

    def _explanation(self, answer: Answer) -> str:
        if said := super()._explanation(answer):
            return said
        with suppress(ValueError, TypeError, KeyError):
            error = json.loads(answer.start())["error"]
            return ", ".join(map(str, error)) if isinstance(error, list) else str(error)
        return ""

    def stat(self, url: str) -> Stat:
        # A GET, unlike a HEAD, leaves the file's location known: the Hub limits how often it is asked.
        self._headless.add(origin(self._endpoint))
        return super().stat(self._address(url))

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        return super().get(self._address(url), start, stop, version)

    def entries(self, url: str) -> list[Entry]:
        place = self.pinned(url)
        if place.kind != "buckets":
            page = f"{self._api(place)}/tree/{quote(place.revision, safe='')}/{quote(place.path)}".rstrip("/")
            return [entry._replace(name=entry.name.rpartition("/")[2]) for entry in self._listed(page)]
        # A bucket is listed by prefix, so asking for "train" also gives "train-old/a.tar".
        page = f"{self._api(place)}/tree/{quote(place.path, safe='')}".rstrip("/") + "?recursive=false"
        prefix, entries = place.path and place.path + "/", []
        for path, is_folder, size in self._listed(page):
            if path.startswith(prefix):
                name, deeper, _ = path.removeprefix(prefix).partition("/")
                entries.append(Entry(name, True) if is_folder or deeper else Entry(name, False, size))
        if prefix and not entries:
            raise Failure("no file has this prefix", status=404)
        return entries

    def _listed(self, page: str) -> Iterator[Entry]:
        """What is on this page and the following ones, named by whole paths."""
        seen = set()
        while page not in seen:
            seen.add(page)
            answer, text = self._text(page)
            try:
                yield from [
                    Entry(e["path"].rstrip("/"), e["type"] == "directory", e.get("size")) for e in json.loads(text)
                ]
            except (ValueError, TypeError, KeyError, AttributeError):
                raise Failure("the answer is not a listing of the Hub. Check HF_ENDPOINT") from None
            following = re.search(r'<([^>]+)>\s*;\s*rel="?next', answer.headers.get("Link", ""))
            if not following:
                return
            # A mirror may link to the host that it mirrors, which must not get the mirror's token.
            page = page.partition("?")[0] + "?" + urljoin(page, following[1]).partition("?")[2]
        raise Failure("the pages of the listing run in a circle")

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._token, place = find_token(self._options.get("token")), parse(url)
        commit = self._commits.held.get(_branch(place))  # resolving it may be what was refused
        super().renew(self._file(place._replace(revision=commit or place.revision)), headers)


class _Explained(Failure):
    """A failure that has one of the Hub's error codes, so the server did understand the request."""
