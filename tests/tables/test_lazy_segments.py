"""Segments of lazy recordings from a server: each is its slice of the whole, and each header is read once."""

import random
import tarfile
from collections import Counter

import numpy as np
import pytest
from faulty_http import serve
from scored_data import leg
from segmented_data import name, save
from shardsets import write_tar

import shardline as sl

soundfile = pytest.importorskip("soundfile")
RATE, SECONDS, FILES = 16_000, 60, 3


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """The folder, and each recording's samples."""
    root, sounds, members = tmp_path_factory.mktemp("talks"), {}, []
    for number in range(FILES):
        sound = np.random.default_rng(number).integers(-9000, 9000, RATE * SECONDS + 4000 * number, np.int16)
        soundfile.write(path := root / f"{name(number)}.flac", sound, RATE)
        members += [(path.name, path.read_bytes()), (f"{path.stem}.txt", path.stem.encode())]
        path.with_suffix(".txt").write_text(path.stem)
        sounds[path.stem] = sound / np.float32(32768)
    (root / "listing.csv").write_text("key,audio,words\n" + "".join(f"{k},{k}.flac,{k}.txt\n" for k in sounds))
    write_tar(root / "talks.tar", members)
    sl.build_index(root / "talks.tar")
    return root, sounds


def lazy(url, kind, **options):
    if kind == "shards":
        return sl.shards(f"{url}/talks.tar", lazy=["flac"], **options)
    listed = sl.files(f"{url}/listing.csv", files=["audio", "words"], key_column="key", lazy=["flac"], **options)
    return listed.rename(txt="words.txt")


def first_bytes(root, kind):
    """The path and offset at which each field of each recording begins."""
    with tarfile.open(root / "talks.tar") as tar:
        return [("/talks.tar", each.offset_data) if kind == "shards" else (f"/{each.name}", 0) for each in tar]


def check(samples, sounds):
    for each in samples:
        key, (start, end) = each["__key__"].partition("#")[0], (round(each[n] * RATE) for n in ("start", "end"))
        assert each["txt"] == key and np.array_equal(each["flac"][0], sounds[key][start:end])


@pytest.mark.parametrize("kind", ["shards", "files"])
def test_a_header_and_the_small_fields_are_fetched_once_for_all_rows(talks, tmp_path, kind):
    (root, sounds), draw, asked = talks, random.Random(1), []
    rows = [{"key": name(n % FILES), "start": (start := draw.uniform(10, 50)), "end": start + 0.25} for n in range(30)]
    table = save(tmp_path / "rows.parquet", rows)

    def note(request):
        if request.command == "GET":
            first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            asked.append((request.path, int(first or 0), int(last or 1 << 60)))

    with serve(root, intercept=note) as server:
        pipeline = lazy(server.url, kind).join(table, many=True).shuffle(10)
        pipeline = pipeline.decode(flac=sl.audio.segment(offset="start", end="end", mono=True)).parallel(2)
        samples = list(pipeline.slice(29))  # The next epoch is not read ahead of a pass that stops short.
    check(samples, sounds)
    assert len({each["__key__"] for each in samples}) == 29
    reads = Counter(
        (path, offset)
        for path, offset in first_bytes(root, kind)
        for own, first, last in asked
        if own == path and first <= offset <= last
    )
    assert list(reads.values()) == [1] * 2 * FILES
    assert server.bytes_sent < (root / "talks.tar").stat().st_size / 2


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_measured_recordings_are_cut_and_resumed_without_losing_a_sample(talks, tmp_path, processes):
    root, sounds = talks
    sl.tools.measure(root / "talks.tar", table := tmp_path / "durations.parquet", duration=True)

    def make(**ranks):
        pipeline = lazy(server.url, "shards", **ranks).join(table).segments(12).shuffle(4)
        pipeline = pipeline.decode(flac=sl.audio.segment(offset="start", end="end", mono=True))
        return pipeline.parallel(1, mode="processes") if processes else pipeline

    with serve(root) as server, pytest.warns(sl.ShardlineWarning, match="hangs DDP"):
        first, state = leg(make, 2, steps=3)
        samples = [each for own in first + leg(make, 1, state)[0] for each in own]
    samples.sort(key=lambda each: each["start"])
    for key, sound in sounds.items():
        assert np.array_equal(np.concatenate([each["flac"][0] for each in samples if each["txt"] == key]), sound)
