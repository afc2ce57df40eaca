import gzip
import json
import pickle
import random
import struct
import warnings
import zlib
from contextlib import closing
from itertools import chain, islice

import msgpack
import numpy as np
import pytest
from catalog_checks import everything
from faulty_http import serve

import shardline as sl
from shardline.cli import main
from shardline.sources.errors import DataError, ShardlineWarning, StaleIndexError, StateError, UsageError
from shardline.sources.formats import offset_files
from shardline.sources.formats.delimited import Csv
from shardline.sources.formats.lines import JsonLines, Lines
from shardline.sources.formats.offset_files import MANIFEST, SUFFIX
from shardline.sources.formats.offset_indexing import index_files
from shardline.sources.formats.records import Records
from shardline.sources.storage import Storage

pytestmark = pytest.mark.filterwarnings("error::shardline.sources.errors.ShardlineWarning", "ignore:.*its header again")

KINDS = {
    "txt": (Lines(), lambda texts: "".join(text + "\r\n" * (1 + len(text) % 2) for text in texts).encode("utf-16")),
    "jsonl": (JsonLines(), lambda texts: "\n".join(json.dumps({"t": text}) for text in texts).encode()),
    "csv": (Csv(), lambda texts: ("k,v\n" + "".join(f'{t},"a\nb"\n{"k,v" * (len(t) % 2)}\n' for t in texts)).encode()),
    "rec": (Records(), lambda texts: b"".join(struct.pack("<I", len(text)) + text.encode() for text in texts)),
    "mp": (Records(prefix="msgpack"), lambda texts: b"".join(msgpack.packb([text]) for text in texts)),
}


def write(folder, suffix="jsonl", counts=(40, 30), compress=()):
    kind, encode = KINDS[suffix]
    folder.mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        data = encode([f"s{number}-{n}" + "x" * (300 if n == 7 else n % 5) for n in range(count)])
        packed = number in compress
        (folder / f"{number}.{suffix}{'.gz' * packed}").write_bytes(gzip.compress(data) if packed else data)
    return kind


def read(catalog, part, rows=None):
    rows = np.arange(catalog.counts[part]) if rows is None else np.array(rows)
    with closing(catalog.read(part, rows)) as reading:
        return [pair for run in reading for pair in zip(run.values, run.keys, strict=True)]


@pytest.fixture
def indexed(tmp_path):
    index_files(Storage(), tmp_path, write(tmp_path))
    return tmp_path


@pytest.mark.parametrize("compress", [(), (1,)])
@pytest.mark.parametrize("suffix", KINDS)
def test_any_rows_are_those_of_the_unindexed_source(tmp_path, suffix, compress):
    kind, rng = write(tmp_path, suffix, (4096, 4200, 1), compress), random.Random(0)
    scanned = [entry[:2] for entry in everything(kind.open(Storage(), tmp_path, None))]
    assert [entry.samples for entry in index_files(Storage(), tmp_path, kind)] == [4096, 4200, 1]
    catalog = pickle.loads(pickle.dumps(kind.open(Storage(), f"{tmp_path}/*", None)))
    assert catalog.known == ("counts" if compress else "offsets")
    assert [pair for part in range(3) for pair in read(catalog, part)] == scanned
    for rows in (sorted(rng.sample(range(4200), 50)), range(4000, 4200, 3), [4199, 5, 5, 0]):
        expected = [scanned[4096 + row] for row in rows]
        assert read(catalog, 1, rows) == expected
        assert catalog.keys(1, np.array(rows)) == [key for _, key in expected]
    assert kind.open(Storage(), tmp_path, "nothing").counts is None
    assert (tmp_path / f"0.{suffix}{SUFFIX}").stat().st_size < 2.1 * 4096


def test_a_bad_line_keeps_its_place(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n{\n4\n")
    with pytest.warns(ShardlineWarning, match=r"line 3 \(byte 4\)"):
        index_files(Storage(), tmp_path, JsonLines())
    (bad, key), _ = read(JsonLines().open(Storage(), tmp_path, None), 0, [2, 3])
    assert key == 4 and "a.jsonl, line 3 (byte 4)" in str(bad)


def test_a_file_that_is_cut_short_is_left_out_and_then_the_index_is_unused(tmp_path):
    kind = write(tmp_path, "rec")
    (tmp_path / "1.rec").write_bytes((tmp_path / "1.rec").read_bytes()[:-1])
    with pytest.raises(DataError, match=r"1 of 2 files were not indexed.*1\.rec"):
        index_files(Storage(), tmp_path, kind)
    with pytest.warns(ShardlineWarning, match=r"Only part .*1\.rec"):
        assert kind.open(Storage(), tmp_path, None).counts is None
    with pytest.warns(ShardlineWarning), pytest.raises(StateError, match="indexed"):
        kind.open(Storage(), tmp_path, "offsets")


def test_other_options_do_not_use_the_index(indexed):
    for kind in (Lines(), JsonLines(encoding="cp1252")):
        with pytest.warns(ShardlineWarning, match="other options"):
            assert kind.open(Storage(), indexed / "0.jsonl", None).counts is None
    assert JsonLines(index=False).open(Storage(), indexed, None).counts is None


@pytest.mark.parametrize("change, message", [(lambda d: d + b"\n1", "bytes, and had"), (bytes.upper, "first bytes")])
def test_a_changed_file_is_noticed_and_indexed_anew(indexed, change, message):
    before = (indexed / f"1.jsonl{SUFFIX}").stat().st_ino
    (indexed / "0.jsonl").write_bytes(change((indexed / "0.jsonl").read_bytes()))
    with pytest.raises(StaleIndexError, match=message):
        JsonLines().open(Storage(), indexed, None)
    index_files(Storage(), indexed, JsonLines())
    assert len(read(JsonLines().open(Storage(), indexed, None), 0)) >= 40
    assert (indexed / f"1.jsonl{SUFFIX}").stat().st_ino == before


@pytest.mark.parametrize("rows", [[1500], [1501], range(2000)])
def test_lines_that_moved_within_the_same_size_are_noticed(tmp_path, rows):
    (path := tmp_path / "a.txt").write_text("".join(f"{n:04}\n" for n in range(2000)))
    index_files(Storage(), path, Lines())
    path.write_text(path.read_text().replace("1500\n1", "15001\n"))
    with pytest.raises(StaleIndexError, match=r"a\.txt does not hold"):
        read(Lines().open(Storage(), path, None), 0, rows)


@pytest.mark.parametrize("name", [MANIFEST, f"0.jsonl{SUFFIX}"])
def test_damage_to_the_index_is_never_silent(indexed, name):
    sound, rng = (indexed / name).read_bytes(), random.Random(0)
    for _ in range(40):
        at = rng.randrange(0 if name == MANIFEST else offset_files.HEADER_BYTES, len(sound))
        (indexed / name).write_bytes(sound[:at] + rng.choice([b"", bytes([sound[at] ^ 4]) + sound[at + 1 :]]))
        with pytest.raises(StaleIndexError, match="damaged"):
            read(JsonLines().open(Storage(), indexed, None), 0)
    index_files(Storage(), indexed, JsonLines())
    assert (indexed / name).read_bytes() == sound


def test_a_missing_sidecar_and_a_newer_version(indexed):
    (indexed / f"0.jsonl{SUFFIX}").unlink()
    with pytest.raises(StaleIndexError, match="missing"):
        read(JsonLines().open(Storage(), indexed, None), 0)
    body = offset_files.MANIFEST_MAGIC + b"\2\0\0\0"
    (indexed / MANIFEST).write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    for action in (JsonLines().open, lambda *both: index_files(*both[:2], JsonLines())):
        with pytest.raises(StaleIndexError, match="version 2"):
            action(Storage(), indexed, None)


def test_an_index_in_a_folder_of_its_own_follows_the_data(tmp_path):
    index_files(Storage(), tmp_path / "data", write(tmp_path / "data"), out=tmp_path / "index")
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "data").rename(tmp_path / "moved/data")
    assert len(list(moved.iterdir())) == 2
    assert len(read(JsonLines(index=tmp_path / "index").open(Storage(), moved, None), 1)) == 30
    with pytest.raises(UsageError, match="holds no index"):
        JsonLines(index=tmp_path / "other").open(Storage(), moved, None)


def test_over_http_the_index_costs_one_request_to_open(tmp_path):
    kind = write(tmp_path, "csv", [20] * 12)
    index_files(Storage(), tmp_path, kind)
    with serve(tmp_path) as server, Storage() as plain, Storage() as storage:
        urls = f"{server.url}/{{0..11}}.csv"
        scanned = everything(Csv(index=False).open(storage, urls, None))
        Csv(index=False).open(plain, urls, None)
        storage.close()
        before, catalog = storage.counters["requests"], kind.open(storage, urls, None)
        assert storage.counters["requests"] - before == plain.counters["requests"] + 1
        assert [pair for part in range(12) for pair in read(catalog, part)] == [entry[:2] for entry in scanned]


@pytest.mark.parametrize("answer", [403, 200])
def test_a_server_that_does_not_say_404_is_read_without_an_index(tmp_path, answer):
    write(tmp_path)

    def intercept(handler):
        return handler.path.endswith(".index") and handler.answer(answer, body=b"<html>Welcome</html>")

    with serve(tmp_path, intercept=intercept) as server, Storage() as storage:
        assert len(everything(JsonLines().open(storage, f"{server.url}/0.jsonl", None))) == 40


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    (tmp_path / "a.dat").write_text("1:2\n3:4\n")
    options = ["--option", "separator=:", "--option", 'header=["a", "b"]']
    assert main(["index", str(tmp_path / "a.dat"), "-j1", "--format", "csv", *options]) == 0
    assert "Indexed 2 samples in 1 file" in capsys.readouterr().out
    assert len(sl.csv(tmp_path / "a.dat", separator=":", header=("a", "b"), types={"a": int})) == 2
    assert main(["index", str(tmp_path / "a.dat"), "--format", "parquet"]) == 0
    assert "Nothing to do" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("suffix, compress", [("jsonl", ()), ("csv", ()), ("jsonl", (0, 2))])
def test_the_promises_of_a_counted_source(tmp_path, suffix, compress):
    write(tmp_path, suffix, (20, 15, 15, 10), compress)
    source = getattr(sl, suffix)
    before = list(source(tmp_path))
    assert sl.tools.index(tmp_path, workers=2).samples == len(source(tmp_path)) == 60
    assert list(source(tmp_path)) == before
    assert list(source(tmp_path).subset(keep=source(tmp_path).batched(2).keys(25, epoch=0))) == before[50:52]
    assert sorted(map(str, chain(*source(tmp_path).split(0.2)))) == sorted(map(str, before))
    sl.testing.check(lambda **options: source(tmp_path, **options).shuffle(20).batched(4))


@pytest.mark.slow
def test_replace_keeps_the_count_and_a_state_from_before_the_index_resumes(tmp_path):
    warnings.simplefilter("ignore", ShardlineWarning)
    (tmp_path / "a.jsonl").write_text("".join("{\n" if n == 70 else f"{n}\n" for n in range(100)))
    first = sl.jsonl(tmp_path, on_error="skip")
    samples = iter(first)
    assert [next(samples) for _ in range(10)] == list(range(10))
    state = first.state_dict()
    sl.tools.index(tmp_path, workers=1)
    (second := sl.jsonl(tmp_path, on_error="skip")).load_state_dict(state)
    assert list(second) == list(samples)
    replaced = list(sl.jsonl(tmp_path, on_error="replace"))
    assert len(replaced) == 100 and set(replaced) == set(range(100)) - {70}


@pytest.mark.slow
def test_ranks_share_one_remote_csv_and_resume_on_another_world_size(tmp_path):
    (tmp_path / "a.csv").write_text("n,text\n" + "".join(f'{n},"a\n{"b" * 90}"\n' for n in range(12000)))
    sl.tools.index(tmp_path, workers=1)
    with serve(tmp_path, latency=0.002) as server:

        def ranks(size):
            options = {"types": {"n": int}, "columns": ["n"], "world_size": size, "lanes": 6}
            return [sl.csv(f"{server.url}/a.csv", rank=r, **options).shuffle(500).batched(60) for r in range(size)]

        before = ranks(2)
        seen = [n for rank in before for batch in islice(rank, 30) for n in batch["n"].tolist()]
        assert max(seen) > 9000
        for rank in ranks(3):
            rank.load_state_dict(before[0].state_dict())
            seen += [n for batch in rank for n in batch["n"].tolist()]
    assert sorted(seen) == list(range(12000))
