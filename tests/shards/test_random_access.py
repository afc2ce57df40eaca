import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from faulty_http import serve
from shard_samples import bare, flip, make, write, write_plain

from shardline.sources.errors import DataError, UsageError
from shardline.sources.shards import RandomAccess, build_index

SAMPLES = make(100)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "%d.tar", SAMPLES, max_count=40)
    build_index(write_plain(tmp_path / "1-empty.tar", []))
    return tmp_path


def test_by_position_and_by_key(folder):
    data = RandomAccess(folder, transform=bare)
    assert (len(data), list(data), data.keys()) == (100, SAMPLES, [sample["__key__"] for sample in SAMPLES])
    assert [data[-1], data[np.int64(40)], data["000041"]] == [SAMPLES[99], SAMPLES[40], SAMPLES[41]]
    assert data.__getitems__([90, "000002", 90, 1, 45]) == [SAMPLES[n] for n in (90, 2, 90, 1, 45)]
    assert "000002" in data and "x" not in data
    for item, error in [(100, IndexError), (-101, IndexError), ("x", KeyError), (1.0, TypeError)]:
        with pytest.raises(error):
            data[item]
    assert bare(RandomAccess(folder, fields=["cls"])[5]) == {"__key__": "000005", "cls": b"5"}


def test_a_duplicate_key_is_an_error_only_when_asked_for(folder):
    write(folder / "more.tar", make(2, 99))
    data = RandomAccess(folder)
    assert (len(data), data["000100"]["cls"], data[100]["cls"]) == (102, b"100", b"99")
    with pytest.raises(DataError, match=r"2\.tar \(position 99\).*more\.tar \(position 100\)"):
        data["000099"]


def test_damage_raises_for_its_sample_alone(folder):
    flip(folder / "0.tar", 2048)
    data = RandomAccess(folder, transform=bare)
    assert data.__getitems__([0, 2]) == [SAMPLES[0], SAMPLES[2]]
    with pytest.raises(DataError, match="000001"):
        data[1]


def test_it_is_lazy_and_says_what_it_needs(tmp_path):
    plain, packed = RandomAccess(tmp_path / "a.tar"), RandomAccess(tmp_path / "b.tar.gz")
    write_plain(tmp_path / "a.tar", SAMPLES)
    with pytest.raises(UsageError, match="shardline index"):
        len(plain)
    write(tmp_path / "b.tar.gz", SAMPLES)
    with pytest.raises(UsageError, match="uncompressed"):
        packed[0]


def test_threads_and_forked_workers(folder):
    from torch.utils.data import DataLoader

    with serve(folder) as server, closing(RandomAccess(server.url + "/", transform=bare)) as data:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(data.__getitem__, data.keys())) == SAMPLES
        loader = DataLoader(data, 16, num_workers=2, collate_fn=list, multiprocessing_context="fork")
        assert [sample for batch in loader for sample in batch] == SAMPLES


def test_it_pickles_into_an_interpreter_without_torch(folder):
    data = RandomAccess(folder, transform=lambda sample: sample["cls"])
    assert data["000007"] == b"7"
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['000042'], 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(data), capture_output=True, check=True)
    assert done.stdout.split() == [b"b'42'", b"False"]
