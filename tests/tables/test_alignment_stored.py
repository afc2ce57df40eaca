"""The stored alignment: when it is used, and when it is refused."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulty_http import serve
from shardsets import make_shards
from test_alignment import field, join, keyed_shards, read, write

from shardline.sources.errors import StaleIndexError
from shardline.sources.formats import open_parquet
from shardline.sources.joins import JoinOptions, aligning, open_join
from shardline.sources.shards import open_shards
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions


def tables(folder, add=0):
    for shard in range(3):
        rows = [{"key": f"{n:06d}", "n": n + add, "text": f"{n:04d}" * 500} for n in range(40 * shard, 40 * shard + 40)]
        write(folder / f"s-{shard:03d}.parquet", rows[::-1], compression="none")


@pytest.fixture
def data(tmp_path):
    make_shards(tmp_path / "data", [40] * 3)
    tables(tmp_path / "data")
    return tmp_path / "data"


def stored(data, shards=None, **options):
    return join(shards or data, data, stored=str(data / "alignment"), **options)


def test_it_is_made_once_and_serves_subsets_and_copies(data, tmp_path, monkeypatch):
    runs, run = [], aligning.Aligner.run
    monkeypatch.setattr(aligning.Aligner, "run", lambda self: (runs.append(1), run(self)))
    with ThreadPoolExecutor(4) as pool:
        assert all(field(each, "n") == list(range(120)) for each in pool.map(stored, [data] * 4))
    assert [name for name in os.listdir(data) if name.startswith(".")] == []
    shutil.copytree(data, copy := tmp_path / "copy", copy_function=shutil.copy)
    some = [copy / "s-002.tar", copy / "s-000.tar"]
    joined = stored(copy, some, columns=(("m", "n"),))
    assert field(joined, "m") == [*range(80, 120), *range(40)] and len(runs) == 1
    assert joined.describe() == join(some, copy, columns=(("m", "n"),)).describe()
    join(data, data, stored=str(tmp_path / "again"))
    assert (tmp_path / "again").read_bytes() == (data / "alignment").read_bytes()


def test_what_has_changed_is_named(data):
    stored(data, data / "s-{000..001}.tar", columns=(("n", "n"),))
    before, first, options = (data / "alignment").read_bytes(), data / "s-000.tar", {"columns": (("n", "n"),)}

    def refused(message, shards=first, **more):
        with pytest.raises(StaleIndexError, match=f"{message}.*Delete it"):
            stored(data, shards, **options | more)

    refused("made without .*s-002.tar", data)
    refused("holds only the columns", columns=None)
    refused("holds only the columns", columns=(("text", "text"),))
    refused("duplicates='raise'", duplicates="last")
    refused("on='key'", on="n")
    refused("match=None", match="cls")
    refused("has other samples now", make_shards(data / "other", [40], first=1))
    size = (data / "s-000.parquet").stat().st_size
    tables(data, add=1)
    assert (data / "s-000.parquet").stat().st_size == size
    refused("s-000.parquet has changed")
    assert (data / "alignment").read_bytes() == before


def test_a_new_file_that_may_hold_a_missing_row(tmp_path):
    keyed_shards(tmp_path, {"s.tar": "ab"})
    write(tmp_path / "s.parquet", [{"key": "a", "v": 1}])
    assert field(stored(tmp_path), "v") == [1, None]
    write(tmp_path / "more.parquet", [{"key": "b", "v": 2}])
    with pytest.raises(StaleIndexError, match="1 table files, not 2"):
        stored(tmp_path)


def test_ids_that_are_not_keys(tmp_path):
    table, alignment = write(tmp_path / "t.parquet", [{"id": n, "v": -n} for n in range(3)]), str(tmp_path / "a")

    def values(ids):
        source = open_parquet(Storage(), write(tmp_path / "rows.parquet", [{"id": n} for n in ids], row_group_size=2))
        return field(join(source, table, on="id", stored=alignment), "v")

    assert values([0, 1, 2]) == values([0, 1, 2]) == [0, -1, -2]
    with pytest.raises(StaleIndexError, match="other samples"):
        values([1, 0, 2])


def test_other_shards_whose_list_has_grown(tmp_path):
    paths = keyed_shards(tmp_path / "data", {"1.tar": "ab"})
    latents = {f"{n}.tar": {key: {"npy": f"{n}{key}".encode()} for key in "ba"} for n in range(2)}
    others = keyed_shards(tmp_path / "latents", latents)
    for table in (others[1:], others):
        assert field(join(paths, table, stored=str(tmp_path / "a")), "npy") == [b"1a", b"1b"]


def test_damage_never_gives_a_wrong_value(data):
    expected = field(stored(data), "text")
    path, sound = data / "alignment", (data / "alignment").read_bytes()
    places = [*range(0, 12, 3), *range(12, len(sound), 9001), *range(len(sound) - 1500, len(sound), 61)]
    cut = [sound[:size] for size in (0, 10, 20, len(sound) // 2, len(sound) - 1)]
    for damaged in [*cut, *(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in places)]:
        path.write_bytes(damaged)
        try:
            joined = stored(data)
            assert joined.column("text", range(3)).to_pylist() == expected
            assert joined.column("n", range(3)).to_pylist() == list(range(120)) and joined.present(range(3)).all()
            assert len(damaged) == len(sound)
        except StaleIndexError as error:
            assert "stored=" in str(error)
        assert path.read_bytes() == damaged
    path.write_bytes(sound[:8] + b"\2" + sound[9:])
    with pytest.raises(StaleIndexError, match=r"format version 2\. Upgrade"):
        stored(data)
    with pytest.raises(StaleIndexError, match="not an alignment"):
        join(data, data, stored=str(data / "s-000.parquet"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_an_alignment_that_is_not_stored(data):
    joined = join(data, data)
    read(joined, 0, [0])
    if not (child := os.fork()):
        try:
            os._exit(field(joined, "n") != list(range(120)))
        finally:
            os._exit(2)
    assert field(joined, "n") == list(range(120)) and os.waitpid(child, 0)[1] == 0


def test_over_http(data, tmp_path):
    with serve(data, seed=1, reset=0.03) as server, Storage() as storage:
        base = open_shards(storage, f"{server.url}/s-{{000..002}}.tar", TarOptions())
        table = f"{server.url}/s-{{000..002}}.parquet?token=hunter2"
        open_join(storage, base, JoinOptions(table, stored=str(data / "alignment")))
        assert b"hunter2" not in (data / "alignment").read_bytes()
        sent = server.bytes_sent
        joined = open_join(storage, base, JoinOptions(table, stored=f"{server.url}/alignment?token=hunter2"))
        assert joined.column("n", range(3)).to_pylist() == list(range(120))
        assert server.bytes_sent - sent < 10_000
        assert "hunter2" not in joined.name + str(joined._alignment.footer)
        joined.expect(1, np.arange(40))
        deadline = time.monotonic() + 10
        while not joined._alignment.holds("text", np.arange(40, 80)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert field(joined, "text") == [f"{n:04d}" * 500 for n in range(120)]
        with pytest.raises(StaleIndexError) as caught:
            open_join(storage, base, JoinOptions(table, on="n", stored=f"{server.url}/alignment?token=hunter2"))
        assert "hunter2" not in str(caught.value)
        joined.close()


def test_other_shards_over_http(data):
    keyed_shards(data / "latents", {"all.tar": {f"{n:06d}": {"npy": b"%d" % n} for n in reversed(range(120))}})
    join(data, data / "latents", stored=str(data / "alignment"))
    with serve(data) as server, Storage() as storage:
        options = JoinOptions(f"{server.url}/latents/", stored=f"{server.url}/alignment")
        joined = open_join(storage, open_shards(storage, data, TarOptions()), options)
        joined.expect(0, np.arange(40))
        joined.read(1, np.arange(40)).close()
        assert field(joined, "npy") == [b"%d" % n for n in range(120)]
        joined.close()
