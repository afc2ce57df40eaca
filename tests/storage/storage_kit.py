"""What the storage tests share."""

import os
import random
import threading
import traceback

from relay import relayed

from shardline.sources.storage import Storage, Transport

KB, MB = 1 << 10, 1 << 20
WAYS = ["in turn", "at once", "as a stream"]


def put(path, size, seed=0):
    """Write, or replace, a file of random bytes and return them."""
    data = random.Random(seed).randbytes(size)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)
    return data


def small(options=None, cache=None, **settings):
    """A storage with 16 kB pages and 64 kB requests, so that small files take many."""
    return Storage(options, cache, Transport(**{"read_ahead": 256 * KB, "connections": 4} | settings))


def requests_for_ranges(server, count, how):
    """The requests that reach a cloud's server when so many ranges are read in one of `WAYS`."""
    data = random.Random(0).randbytes(count * 64 * KB)
    url, ranges = server.put("ranges.bin", data), [(at, at + 64 * KB) for at in range(0, len(data), 64 * KB)]
    with relayed(server) as relay, small(relay.options) as storage:
        if how == "in turn":
            found = [storage.read(url, *span) for span in ranges]
        elif how == "at once":
            found = storage.read_ranges(url, ranges, storage.seen(url))
        else:
            found = [storage.read(url)]
    assert b"".join(found) == data
    return len(relay.requests)


def fetch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "shardline-fetch"}


def descriptors():
    return len(os.listdir("/dev/fd"))


def report(error):
    return "".join(traceback.format_exception(error))
