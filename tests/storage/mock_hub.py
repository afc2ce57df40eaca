"""The part of the Hugging Face Hub's interface that reading needs, on loopback."""

import json
import re
import secrets
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from faulty_http import serve

_API = re.compile(r"/api/(\w+)/([^/]+/[^/]+)(?:/(revision|tree)(?:/([^/]+))?(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(datasets|spaces|kernels|buckets)/)?([^/]+/[^/]+)/resolve/(.*)")


class MockHub:
    """Each commit, and the one bucket, is a folder in `root`. All repositories have the same commits."""

    def __init__(self, root):
        self.root, self.main, self.url = root, None, None
        self.paths, self.tokens = [], set()
        self.has_api = self.tells_commits = True
        self.refusal = None  # (status, headers, body) for every file
        self.after_resolving = lambda: None
        self._lock = threading.Lock()

    def commit(self):
        """Move every branch to a new commit, and return its folder."""
        self.main = secrets.token_hex(20)
        (self.root / self.main).mkdir(parents=True)
        return self.root / self.main

    def __call__(self, request):
        path = urlsplit(request.path).path
        self.paths.append(request.path)
        self.tokens.add(request.headers["Authorization"])
        if match := _API.fullmatch(path):
            with self._lock:
                return self._api(request, *match.groups())
        kind, _, rest = _FILE.fullmatch(path).groups()
        if self.refusal:
            return request.answer(*self.refusal)
        revision, _, name = ("bucket", "", rest) if kind == "buckets" else rest.partition("/")
        commit = self.main if revision == "main" else revision
        if not (self.root / commit).is_dir():
            return request.answer(404, {"X-Error-Code": "RevisionNotFound"})
        request.path, request.commit = f"/{commit}/{name}", commit
        return False

    def headers(self, request):
        return {"X-Repo-Commit": request.commit} if self.tells_commits else {}

    def _api(self, request, kind, repository, action, revision, path):
        if not self.has_api:
            return request.answer(404)
        if kind == "buckets" and action:
            bucket, prefix = self.root / "bucket", unquote(revision or "")
            found = [*(bucket / prefix).glob("*"), *(bucket.glob(f"{prefix}?*/*") if prefix else ())]
            return self._listing(request, bucket, found)
        commit = self.main if revision in ("main", None) else revision
        if not (self.root / commit).is_dir():
            return request.answer(404, {"X-Error-Code": "RevisionNotFound", "X-Error-Message": "Invalid rev id"})
        if action != "tree":
            self.after_resolving()
            about = {"id": repository, "sha": commit, "private": False, "createdAt": "2025-01-01T00:00:00.000Z"}
            return request.answer(200, {}, json.dumps(about | {"size": 0, "totalFiles": 0}).encode())
        folder = self.root / commit / unquote(path or "")
        if not folder.is_dir():
            return request.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self._listing(request, self.root / commit, folder.iterdir())

    def _listing(self, request, top, paths):
        page = [
            {"type": "directory" if path.is_dir() else "file", "path": str(path.relative_to(top))}
            | {"size": path.stat().st_size, "oid": "0", "xetHash": "0"}
            for path in paths
        ]
        return request.answer(200, {}, json.dumps(page).encode())


@contextmanager
def mock_hub(root):
    hub = MockHub(root)
    with serve(root, intercept=hub, headers=hub.headers) as server:
        hub.url = server.url
        yield hub
