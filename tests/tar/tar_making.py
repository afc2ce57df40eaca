"""Make tars, and read them by every route that bytes can take."""

import io
import itertools
import tarfile

from shardline.sources.errors import DataError
from shardline.sources.storage import ByteStream, Storage
from shardline.sources.tar import TarOptions, scan

_NUMBERS = itertools.count()


def pack(members, format=tarfile.USTAR_FORMAT, mtime=0):
    """`members` are (name, content) or TarInfo. A fractional mtime gives each member a PAX header."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size, info.mtime = len(member[1]), mtime
                tar.addfile(info, io.BytesIO(member[1]))
    return out.getvalue()


def link(name, target, type=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, target
    return info


def flat(samples):
    return [(f"{key}.{field}", data) for key, fields in samples for field, data in fields.items()]


def numbered(n, size=20):
    return [(f"{i:06}", {"jpg": bytes([i % 255 + 1]) * size, "cls": b"%d" % i, "txt": b"t"}) for i in range(n)]


class _Trickle(ByteStream):
    def __init__(self, data, start, stop, step):
        self.size, self._left = len(data), memoryview(data)[start:stop]
        self._scratch = memoryview(bytearray(step))

    def readinto(self, buffer):
        n = min(len(buffer), len(self._left))
        buffer[:n], self._left = self._left[:n], self._left[n:]
        return n

    def skip(self, n):
        self._left = self._left[n:]


class Streamed(Storage):
    """Gives local files as a remote storage does: in pieces, each of which overwrites the last."""

    def __init__(self, step):
        super().__init__()
        self.step, self.opened = step, []

    def open(self, url, start=0, stop=None):
        self.opened.append((start, stop))
        with open(url, "rb") as file:
            self.latest = _Trickle(file.read(), start, stop, self.step)
        return self.latest


def values(storage, path, start=0, stop=None, count=None, **options):
    """The (value, cursor) pairs of a scan."""
    found = []
    reading = scan(storage, str(path), TarOptions(**options), start, stop, count=count)
    for run in reading:
        lost = [isinstance(value, DataError) for value in run.values]
        assert run.damaged == any(lost)
        assert list(run.keys) == ["" if bad else v["__key__"] for v, bad in zip(run.values, lost)]
        found += zip(run.values, run.cursors, strict=True)
    reading.close()
    return found


def plain(value):
    """A sample as (key, fields), or an error as None."""
    if isinstance(value, DataError):
        return None
    return value["__key__"], {field: data for field, data in value.items() if not field.startswith("__")}


def read(storage, path, *args, **options):
    return [plain(value) for value, _ in values(storage, path, *args, **options)]


def errors(storage, path, **options):
    return [value for value, _ in values(storage, path, **options) if isinstance(value, DataError)]


def save(folder, data):
    path = folder / f"{next(_NUMBERS)}.tar"  # a storage refuses a file that was replaced
    path.write_bytes(data)
    return path


def assert_resumes(storage, path, **options):
    whole = [(plain(value), cursor) for value, cursor in values(storage, path, **options)]
    for i, (_, cursor) in enumerate(whole):
        assert [(plain(v), c) for v, c in values(storage, path, cursor, **options)] == whole[i + 1 :]
