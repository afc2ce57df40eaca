"""What the storage tests share."""

import os
import random
import threading
import traceback

from shardline.sources.storage import Storage, Transport

KB, MB = 1 << 10, 1 << 20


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


def fetch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "shardline-fetch"}


def descriptors():
    return len(os.listdir("/dev/fd"))


def report(error):
    return "".join(traceback.format_exception(error))
