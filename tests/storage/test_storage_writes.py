import errno
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shardline.sources.errors import NotFoundError, ReadError, UsageError
from shardline.sources.storage import Storage


@pytest.fixture(params=["local", "no links", "memory"])
def root(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return f"memory://{tmp_path}" if request.param == "memory" else str(tmp_path)


def test_a_file_appears_on_commit_and_is_replaced_only_on_request(root):
    storage, url = Storage(), f"{root}/new/a.tar"
    with storage.create(url) as file:
        file.write(b"ab")
        file.write(memoryview(b"c"))
        assert not storage.exists(url)
    assert storage.read(url) == b"abc"
    with pytest.raises(FileExistsError, match="overwrite") as caught:
        storage.create(url)
    assert isinstance(caught.value, UsageError)
    with storage.create(url, overwrite=True) as file:
        file.write(b"other")
    assert storage.read(url) == b"other" and storage.listdir(f"{root}/new") == [url]
    storage.remove(url)
    with pytest.raises(NotFoundError):
        storage.remove(url)


def test_an_exception_or_a_dropped_file_leaves_nothing(root):
    storage = Storage()
    storage.create(f"{root}/kept").commit()
    with pytest.raises(KeyError), storage.create(f"{root}/a") as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(UsageError, match="discarded"):
        file.commit()
    storage.create(f"{root}/b").write(b"half")
    gc.collect()
    assert storage.listdir(root) == [f"{root}/kept"]


def test_one_of_racing_writers_wins(root):
    storage, url = Storage(), f"{root}/a"
    files = [storage.create(url) for _ in range(8)]
    for i, file in enumerate(files):
        file.write(bytes([i]))
    with ThreadPoolExecutor(1 if root.startswith("memory") else 8) as pool:
        errors = [future.exception() for future in [pool.submit(file.commit) for file in files]]
    assert sum(isinstance(error, FileExistsError) for error in errors) == 7
    assert storage.read(url) == bytes([errors.index(None)]) and storage.listdir(root) == [url]


def test_an_upload_that_breaks_leaves_nothing(tmp_path, monkeypatch):
    def broken(source, target, size):
        target.write(source.read(2))
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr("shutil.copyfileobj", broken)
    with pytest.raises(ReadError, match="No space"), Storage().create(f"memory://{tmp_path}/a") as file:
        file.write(b"whole")
    assert MemoryFileSystem().find(str(tmp_path)) == []


@pytest.mark.parametrize("url", ["http://127.0.0.1:1/a.tar", "pipe:cat", "hf://datasets/o/n/a.tar"])
def test_what_cannot_be_written_says_so_at_once(url):
    with pytest.raises(UsageError, match="read-only"):
        Storage().create(url)
