import tracemalloc

import numpy as np
import pytest
from faulty_http import serve
from tool_kit import by_shard, read_back, run, run_json, shard_paths, snapshot, write_dataset, write_files, write_tar

import shardline as sl
from shardline.tools.resharding.order import shuffled


def reshard(urls, out, **options):
    return sl.tools.reshard(urls, out, **{"workers": 1} | options)


def keys(folder):
    return [sample["__key__"] for sample in read_back(folder)]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(("suffix", "compress"), [(".tar", "gz"), (".tar.gz", None)])
def test_the_same_samples_with_compression_on_or_off(tmp_path, index, suffix, compress):
    source = write_dataset(tmp_path / "in", 41, suffix=suffix, index=index)
    before = snapshot(source)
    reshard(source, tmp_path / "out", shard_samples=15, compress=compress)
    assert read_back(tmp_path / "out") == read_back(source) and snapshot(source) == before
    assert [len(shard) for shard in by_shard(tmp_path / "out")] == [13, 14, 14]
    assert {(s.compressed, s.indexed) for s in sl.tools.info(tmp_path / "out", workers=1).shards} == {
        (bool(compress), True)
    }
    assert not [name for name in snapshot(tmp_path / "out") if name.startswith(".")]


def test_sizes_are_even_where_samples_are_not(tmp_path):
    write_tar(tmp_path / "in/0.tar", [(f"{n}.bin", bytes(4096 if n < 20 else 0)) for n in range(200)])
    write_tar(tmp_path / "in/1.tar", [("README", b"")])
    reshard(tmp_path / "in", tmp_path / "out", shards=4)
    assert {path.stat().st_size for path in shard_paths(tmp_path / "out")} == {10 * 4608 + 1024}


def test_a_shuffle_crosses_shards_and_ignores_the_workers(tmp_path):
    source = write_dataset(tmp_path / "in", 5000, 1000)
    for name, options in {"a": {}, "b": {"workers": 2}, "c": {"seed": 1}}.items():
        reshard(source, tmp_path / name, shuffle=True, shards=3, **options)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b") != snapshot(tmp_path / "c")
    samples = read_back(tmp_path / "a")
    order = [int(sample["__key__"]) for sample in samples]
    assert sorted(order) == list(range(5000)) and abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05
    assert [int(sample["cls"]) for sample in samples] == order


@pytest.mark.parametrize("count", [10, 4100, 10**9])
def test_every_sample_and_pair_is_equally_likely_at_a_place(count):
    draws = np.array([shuffled(np.array([0, 1]), count, seed) for seed in range(900)])
    tenths = draws * 10 // count
    for seen in (tenths[:, 0], tenths[:, 1]):
        assert ((np.bincount(seen, minlength=10) - 90) ** 2 / 90).sum() < 28  # chi-squared at 0.1%
    gaps = ((draws[:, 1] - draws[:, 0]) % count - 1) * 9 // (count - 1)
    assert ((np.bincount(gaps, minlength=9) - 100) ** 2 / 100).sum() < 26


@pytest.mark.parametrize("count", [1, 4096, 4097, 16384, 16385])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, 3).tolist()) == list(range(count))


def test_memory_does_not_grow_with_the_data(tmp_path):
    def peak(count):
        with sl.ShardWriter(f"{tmp_path}/in{count}/%d.tar", max_count=None) as writer:
            for n in range(count):
                writer.write({"__key__": str(n), "bin": bytes(500_000)})
        tracemalloc.start()
        reshard(tmp_path / f"in{count}", tmp_path / f"out{count}", shuffle=True, shards=1)
        top = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return top

    assert peak(160) < 1.2 * peak(40) < 40e6


def test_filters(tmp_path, capsys):
    members = [(f"./{n}.{e}", b"x" * n) for n in range(8) for e in ("txt", "cls") if (n, e) != (2, "cls")]
    source = write_tar(tmp_path / "in.tar", members)
    write_files(tmp_path, {"keep": "\ufeff1\r\n2\r\n\r\n3 \r\n./4\r\n", "drop": "3".encode("utf-16")})
    filters = ["--keep", tmp_path / "keep", "--drop", tmp_path / "drop", "--require", "cls", "--fields", "txt"]
    assert run_json(capsys, "reshard", source, tmp_path / "a", *filters)["filtered"] == 6
    assert read_back(tmp_path / "a") == [{"__key__": "1", "txt": b"x"}, {"__key__": "4", "txt": b"xxxx"}]
    with pytest.raises(sl.DataError, match="8 were filtered"):
        reshard(source, tmp_path / "b", where=lambda sample: False)
    reshard(source, tmp_path / "b", where=lambda sample: len(sample["txt"]) > 5)
    assert keys(tmp_path / "b") == ["6", "7"]


def test_regrouping_within_and_across_shards(tmp_path, capsys):
    layout = [["a.jpg", "b.jpg", "c.jpg", "a.txt", "b.txt"], ["d.txt", "c.txt", "d.jpg"], ["a.cls"]]
    for n, names in enumerate(layout):
        write_tar(tmp_path / f"in/{n}.tar", [(name, name.encode()) for name in names])
    for flags in ([], ["--skip-damaged"]):
        status, _, error = run(capsys, "reshard", tmp_path / "in", tmp_path / "out", "-j1", *flags)
        assert status == 1 and "--regroup" in error
    assert run(capsys, "reshard", tmp_path / "in", tmp_path / "out", "--regroup", "-j1")[0] == 0
    fields = {"a": "jpg txt cls", "b": "jpg txt", "c": "jpg txt", "d": "jpg txt"}
    expected = [{"__key__": key, **{e: f"{key}.{e}".encode() for e in names.split()}} for key, names in fields.items()]
    assert read_back(tmp_path / "out") == expected


@pytest.mark.parametrize("regroup", [False, True])
def test_keys_that_repeat_are_never_merged(tmp_path, regroup):
    for n in range(2):
        write_tar(tmp_path / f"in/{n}.tar", [("0.txt", b"%d" % n)])
    with pytest.raises(sl.DataError, match="rekey=True"):
        reshard(tmp_path / "in", tmp_path / "out", regroup=regroup)
    reshard(tmp_path / "in", tmp_path / "out", regroup=regroup, rekey=True)
    assert read_back(tmp_path / "out") == [{"__key__": f"{n:09d}", "txt": b"%d" % n} for n in range(2)]


def test_damage_fails_unless_it_is_skipped_and_counted(tmp_path):
    source = write_dataset(tmp_path / "in", checksums=True)
    path = shard_paths(source)[1]
    path.write_bytes(path.read_bytes().replace(b"text 13", b"text 31"))
    with pytest.raises(sl.DataError, match=r"'0013'.*skip_damaged"):
        reshard(source, tmp_path / "out")
    with pytest.warns(sl.ShardlineWarning, match="'0013'"):
        done = reshard(source, tmp_path / "out", skip_damaged=True)
    assert (done.samples, done.damaged) == (39, 1) and "0013" not in keys(tmp_path / "out")


def test_the_input_is_never_the_output(tmp_path):
    source = write_dataset(tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(sl.UsageError, match="would replace the input"):
        reshard(source, tmp_path / "link/in-%02d.tar", overwrite=True)


def test_from_a_faulty_server_to_remote_storage(tmp_path):
    source, out = write_dataset(tmp_path / "in"), f"memory://{tmp_path.name}/out"
    with serve(source, reset=0.3, max_faults=3) as server:
        reshard(f"{server.url}/", out, shuffle=True, shards=2, work=f"memory://{tmp_path.name}/work")
    reshard(source, tmp_path / "local", shuffle=True, shards=2)
    assert [sample.key for sample in sl.tools.ls(out)] == keys(tmp_path / "local")
