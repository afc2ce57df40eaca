import bz2
import gzip
import json
import lzma
import pickle
import random
import re
from contextlib import closing

import pytest
from catalog_checks import check, everything, scan, values
from faulty_http import serve

from shardline.sources.errors import DataError, LimitError, NotFoundError, UsageError
from shardline.sources.formats import content, lines, newlines, open_jsonl, open_lines
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage

# In UTF-16, the last three hold the bytes of a newline.
LETTERS = ["word ", "é", "\u2028", "\f", "\x85", "\x1c", "😀", "\u0a0a", "\u0d00", "\u010a"]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def saved(tmp_path, data, name="data"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


def random_file(rng, texts):
    """`texts` as lines, saved in some way, and the lines that the file then has."""
    endings = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\r"]])
    text = "".join(line + rng.choice(endings) for line in texts)
    text = text.rstrip("\r\n") if rng.random() < 0.5 else text
    found = re.split("\r\n|\r|\n", text)
    pack = rng.choice([bytes] * 6 + [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)])
    return pack(text.encode(rng.choice(ENCODINGS))), found if found[-1] else found[:-1]


def random_text(rng):
    return "some plain words " + "".join(rng.choices(LETTERS, k=rng.choice([0, 3, 8])))


@pytest.mark.parametrize("seed", range(60))
def test_every_line_once_and_resume_anywhere(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for module in (content, newlines):
        monkeypatch.setattr(module, "CHUNK_BYTES", rng.choice([1, 7, 64, 1000]))
    monkeypatch.setattr(content, "_OVERSHOOT", rng.choice([1, 50, 1000]))
    as_json, keep_blank, paths, expected = seed % 2, rng.random() < 0.5, [], []
    for number in range(rng.randint(1, 3)):
        texts = [random_text(rng) for _ in range(rng.choice([0, 1, 12]))]
        texts = [json.dumps({"t": text}, ensure_ascii=False) for text in texts] if as_json else texts
        for _ in range(rng.choice([0, 3]) if texts else 0):
            texts.insert(rng.randint(0, len(texts)), rng.choice(["", " \t"]))
        data, found = random_file(rng, texts)
        paths.append(saved(tmp_path, data, f"{number}.txt"))
        expected += [line for line in found if line.strip() or (keep_blank and not as_json)]
    opener, options = (open_jsonl, {}) if as_json else (open_lines, {"keep_blank": keep_blank})
    expected = list(map(json.loads, expected)) if as_json else expected
    keys = [
        check(opener(Storage(), paths, part_bytes=size, **options), expected, rng)
        for size in (rng.choice([3, 17, 31]), 200, None)
    ]
    assert keys[0] == keys[1] == keys[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("size", range(1, 8))
def test_a_part_may_start_at_any_byte(tmp_path, encoding, size):
    path = saved(tmp_path, "a\r\n\r\nb\r\rc\n\né\r".encode(encoding))
    catalog = open_lines(Storage(), path, keep_blank=True, part_bytes=size)
    check(catalog, ["a", "", "b", "", "c", "", "é"], random.Random(0), resumes=7)


@pytest.mark.parametrize("faults", [{"reset": 0.15, "early_close": 0.15}, {"ranges": False}, {"head": False}])
def test_over_a_faulty_server(tmp_path, faults):
    rows = [{"n": n, "text": "x" * (n % 90)} for n in range(3000)]
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    names = [saved(tmp_path, d, n).name for n, d in [("a", data), ("empty", b""), ("b", gzip.compress(data))]]
    local = open_jsonl(Storage(), [tmp_path / name for name in names])
    with serve(tmp_path, seed=2, **faults) as server, closing(Storage()) as storage:
        remote = open_jsonl(storage, [f"{server.url}/{name}?token=hunter2" for name in names])
        assert values(remote) == rows * 2
        assert everything(remote) == everything(local)
        for part in (1, len(local.names) - 1):
            rest = scan(local, part)[99:]
            assert scan(remote, part, rest[0][2]) == rest[1:]
        assert server.faults.total() or "reset" not in faults
    assert remote.describe() == local.describe() and len(local.names) > 4
    assert "hunter2" not in repr([remote.names, remote.describe()])


def test_parts_fetch_little_more_than_the_file(tmp_path):
    path = saved(tmp_path, b"a line of some length\n" * 100_000)
    with serve(tmp_path) as server, closing(Storage()) as storage:
        assert len(values(open_lines(storage, f"{server.url}/data", part_bytes=200_000))) == 100_000
        assert server.bytes_sent < path.stat().st_size * 1.1


def test_a_line_longer_than_many_parts(tmp_path):
    expected = ["a", "x" * 2_000_000, "b"]
    path = saved(tmp_path, "\n".join(expected).encode())
    check(open_lines(Storage(), path), expected, random.Random(0))
    with closing(open_lines(Storage(), path, limits=Limits(member_bytes=1000)).scan(0, 0)) as reading:
        given = []
        with pytest.raises(LimitError, match="data, line at byte 2"):
            for run in reading:
                given += run.values
    assert given == ["a"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("size", [3, 10, 1000])
def test_a_bad_line_is_named_and_the_scan_goes_on(tmp_path, pack, encoding, size):
    text = '1\r\n\r\n2\r\n{"a":\r\n3\r\n{}{}\r\n4'
    catalog = open_jsonl(Storage(), saved(tmp_path, pack(text.encode(encoding))), part_bytes=size)
    found = values(catalog)
    assert found[:2] + found[3::2] == [1, 2, 3, 4]
    for error, number, start in ((found[2], 4, '{"a'), (found[4], 6, "{}")):
        offset = len(text[: text.index(start)].encode(encoding))
        assert f"data, line {number} (byte {offset}): Not valid JSON" in str(error)
    check(catalog, found, random.Random(0), resumes=6)


def test_a_bad_line_far_into_a_file_is_counted_from_nearby(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_COUNT_LOCAL", 10)
    catalog = open_jsonl(Storage(), saved(tmp_path, b"1\n" * 52 + b"x\n"), part_bytes=100)
    assert "line 4 from byte 99 (byte 104)" in str(scan(catalog, 1)[-1][0])


@pytest.mark.parametrize("text", ['{"a":1}{"a":2}\n{"a":[{}\n,{}]}\n', '{"a":1} {"a":\n{}}\n', "{}{}\n{}{}\n"])
def test_values_must_fall_one_to_a_line(tmp_path, text):
    found = values(open_jsonl(Storage(), saved(tmp_path, f"{{}}\n{text}{{}}".encode())))
    assert found[0] == found[-1] == {}
    assert [type(value) for value in found[1:-1]] == [DataError] * text.count("\n")


def test_json_that_only_the_standard_library_reads(tmp_path):
    texts = ["NaN", '{"a": -Infinity}', str(10**40), '"\\ud83d"', "null", "[1]"]
    path = saved(tmp_path, "\n\ufeff".join(texts).encode())
    assert repr(values(open_jsonl(Storage(), path))) == repr(list(map(json.loads, texts)))


def test_an_older_encoding_is_named_or_read(tmp_path):
    path = saved(tmp_path, "plain\ncafé\n".encode("cp1252"))
    plain, error = values(open_lines(Storage(), path))
    assert plain == "plain" and "line 2 (byte 6)" in str(error) and "encoding='cp1252'" in str(error)
    assert values(open_lines(Storage(), path, encoding="cp1252")) == ["plain", "café"]
    assert values(open_jsonl(Storage(), saved(tmp_path, b'"\xe9"'), encoding="latin-1")) == ["é"]
    for encoding in ("nonsense", "cp037", "hex"):
        with pytest.raises(UsageError, match=encoding):
            open_lines(Storage(), path, encoding=encoding)


ROWS = [{"n": n, "tags": ["a"]} for n in range(400)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(ROWS) + "\n\n", "one JSON array"),
        (json.dumps(ROWS[:2]), "one JSON array"),
        (json.dumps(ROWS, indent=2), "one JSON array"),
        ("[" + ",\n".join(map(json.dumps, ROWS)) + "]", "one JSON array"),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), "pretty-printed"),
        ("\n<!DOCTYPE html>\n<title>Sign in</title>", "HTML page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_another_kind_of_file_is_named(tmp_path, pack, text, cause):
    path = saved(tmp_path, pack(text.encode()))
    with pytest.raises(DataError, match=cause):
        values(open_jsonl(Storage(), path, part_bytes=1000))
    assert values(open_jsonl(Storage(), path, check_format=False))


def test_lines_that_are_arrays_are_samples(tmp_path):
    path = saved(tmp_path, f"{json.dumps(ROWS)}\n\n{json.dumps(ROWS)}".encode())
    assert values(open_jsonl(Storage(), path, part_bytes=1000)) == [ROWS, ROWS]


def test_a_pipe_is_one_part_and_cannot_resume(tmp_path):
    with closing(Storage()) as storage:
        catalog = open_lines(storage, f"pipe:cat {saved(tmp_path, gzip.compress(b'a' + bytes([10]) + b'b'))}")
        assert (values(catalog), catalog.resumable, len(catalog.names)) == (["a", "b"], False, 1)


def test_a_missing_cut_or_changed_file_is_an_error(tmp_path):
    data = b"line\n" * 100
    catalog = open_lines(Storage(), [tmp_path / "absent", saved(tmp_path, data)])
    with pytest.raises(NotFoundError, match="absent"):
        scan(catalog, 0)
    for changed in (data[:-7], data * 2, b""):
        saved(tmp_path, changed)
        with pytest.raises(DataError, match="when it was listed"):
            scan(pickle.loads(pickle.dumps(catalog)), 1)  # as in a worker, whose storage never saw the file
    with pytest.raises(DataError, match="cut short"):
        values(open_lines(Storage(), saved(tmp_path, gzip.compress(data)[:-4])))


def test_a_description_tells_data_apart_but_not_places(tmp_path):
    one, same, other = (saved(tmp_path, data, str(n)) for n, data in enumerate([b"a\n", b"a\n", b"b\n"]))
    described = [open_lines(Storage(), paths).describe() for paths in ([one, other], [same, other], [other, one])]
    assert described[0] == described[1] != described[2]


def test_a_folder_gives_its_text_files(tmp_path):
    for name, data in [("2.txt", b"a"), ("10.txt.gz", gzip.compress(b"b")), ("README.md", b"c")]:
        saved(tmp_path, data, name)
    assert values(open_lines(Storage(), tmp_path)) == ["a", "b"]
