"""The one door to bytes by URL."""

import os
from collections import Counter
from shardline.sources.errors import NotFoundError, ReadError
from shardline.sources.limits import Limits
from shardline.sources.storage import patterns
from shardline.sources.storage.backend import Failure
from shardline.sources.storage.local import FileBody, Local
from shardline.sources.storage.streams import ByteStream, RangeFile
from shardline.sources.storage.urls import is_command, join, redact, scheme


def _run(f, url, *args):
    try:
        return f(url, *args)
    except Failure as e:
        raise (NotFoundError if e.status == 404 else ReadError)(f"{redact(url)}: {e}") from None


class _File(ByteStream):
    def __init__(self, url, start, stop):
        self._url, self._at, self._stop, self._body = url, start, stop, None

    @property
    def descriptor(self):
        if self._body is None:
            self._body = _run(FileBody, self._url, 0)
            self.size = self._body.stat.size
        return self._body.file.fileno()

    def readinto(self, buffer):
        view = memoryview(buffer).cast("B")
        n = os.preadv(
            self.descriptor, [view if self._stop is None else view[: max(0, self._stop - self._at)]], self._at
        )
        self._at += n
        return n

    def skip(self, n):
        self._at += n

    def close(self):
        if self._body:
            self._body.close()
        super().close()


class Storage:
    def __init__(self, options=None, cache=None, transport=None, limits=Limits(), *, shared=None):
        self.limits, self.counters = limits, Counter()

    def _entries(self, url):
        return _run(Local().entries, url)

    def expand(self, urls, suffixes):
        return patterns.expand(urls, suffixes, self.limits, self._entries, self.exists)

    def stat(self, url):
        return _run(Local().stat, url)

    def open(self, url, start=0, stop=None):
        return _File(url, start, stop)

    def read(self, url, start=0, stop=None):
        with self.open(url, start, stop) as stream:
            return stream.readall()

    def has_room(self):
        return True

    def is_local(self, url):
        return scheme(url) == "file"

    def seekable(self, url):
        return not is_command(url)

    def listdir(self, url):
        return [join(url, n) for n in sorted((e.name for e in self._entries(url)), key=patterns.natural)]

    def walk(self, url):
        for name, is_folder in sorted(self._entries(url), key=lambda e: patterns.natural(e.name)):
            yield from self.walk(join(url, name)) if is_folder else [join(url, name)]

    def exists(self, url):
        try:
            return bool(self.stat(url))
        except NotFoundError:
            return False

    def remove(self, url):
        _run(Local().remove, url)

    def create(self, url, overwrite=False):
        return Local().create(url, overwrite)

    def file(self, url):
        return RangeFile(self, url)

    def close(self):
        pass
