import gzip
import io
import random
import struct
import zlib

import numpy as np
import pytest
from faulty_http import serve
from PIL import Image

import shardline as sl
from shardline.sources.errors import DataError, LimitError, NotFoundError, UsageError
from shardline.sources.formats import _tfrecord

PACKERS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def varint(n):
    n &= 2**64 - 1
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def sized(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values, packed=True):
    if values is None:
        return b""
    if isinstance(values, list):
        return sized(1, b"".join(sized(1, value) for value in values))
    floats = values.dtype.kind == "f"
    items = [struct.pack("<f", value) if floats else varint(value) for value in values.tolist()]
    body = sized(1, b"".join(items)) if packed else b"".join((b"\x0d" if floats else b"\x08") + i for i in items)
    return sized(2 if floats else 3, body)


def entry(name, value):
    return sized(1, sized(1, name.encode()) + sized(2, value))


def example(features, packed=True):
    return sized(1, b"".join(entry(name, feature(values, packed)) for name, values in features.items()))


def checked(data):
    crc = _tfrecord.crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(*records):
    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def numbered(numbers):
    return framed(*(example({"id": np.array([n]), "text": [b"x" * (n % 7)]}) for n in numbers))


def plain(sample):
    return {k: (str(v.dtype), v.tobytes()) if isinstance(v, np.ndarray) else v for k, v in sample.items()}


def ids(urls, **options):
    return [sample["id"] for sample in sl.tfrecords(urls, scalars=["id"], **options)]


@pytest.fixture
def save(tmp_path):
    def save(data, name="a.tfrecord"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def test_both_checksums_agree_with_the_standard():
    assert _tfrecord.crc32c(b"123456789") == _tfrecord.crc32c(b"123456789", True) == 0xE3069283
    data = random.Random(0).randbytes(5000)
    assert all(_tfrecord.crc32c(data[:n]) == _tfrecord.crc32c(data[:n], True) for n in range(5000))


@pytest.mark.parametrize("packing", PACKERS)
def test_every_kind_of_feature(save, packing):
    rng = np.random.default_rng(0)
    samples = [
        {
            "ints": rng.integers(-(2**63), 2**63 - 1, n % 4) >> n,
            "floats": rng.standard_normal(n % 3, np.float32),
            "é/strings": [rng.bytes(n)] * (n % 3),
            "blob": [rng.bytes(300_000 if n == 9 else n)],
            "nothing": None,
        }
        for n in range(40)
    ]
    path = save(PACKERS[packing](framed(*(example(sample, n % 2) for n, sample in enumerate(samples)))))
    found = list(sl.tfrecords(path, lists="é/strings"))
    assert list(map(plain, found)) == [plain({**sample, "blob": sample["blob"][0]}) for sample in samples]
    assert all(sample["ints"].flags.writeable and sample["ints"].flags.owndata for sample in found)
    assert list(map(plain, sl.tfrecords(path, lists=True))) == list(map(plain, samples))
    assert [list(sample) for sample in sl.tfrecords(path, columns=["blob", "ints"])] == [["blob", "ints"]] * 40
    assert next(iter(sl.tfrecords(path, raw=True))) == example(samples[0], False)


def test_what_protocol_buffers_allow(save):
    unknown, one, two = b"\x48\x05\x51" + bytes(8) + sized(11, b"?"), feature(np.array([1])), feature(np.array([2]))
    records = [
        unknown + sized(1, unknown + sized(1, sized(2, one + unknown) + unknown + sized(1, b"late"))),
        sized(1, entry("joined", one + two) + entry("replaced", feature([b"a"]) + two)),
        sized(1, entry("again", one)) + sized(1, entry("again", two)),
        b"",
    ]
    found = [{k: v.tolist() for k, v in sample.items()} for sample in sl.tfrecords(save(framed(*records)))]
    assert found == [{"late": [1]}, {"joined": [1, 2], "replaced": [2]}, {"again": [2]}, {}]


def test_sequence_examples(save):
    steps = sized(2, entry("frames", sized(1, feature([b"a"])) + sized(1, feature([b"b"]))) + entry("none", b""))
    path = save(framed(example({"id": np.array([3])}) + steps))
    assert list(sl.tfrecords(path, scalars=["id"])) == [{"id": 3, "frames": [b"a", b"b"], "none": []}]
    with pytest.raises(DataError, match="both in its context"):
        list(sl.tfrecords(save(framed(example({"frames": [b""]}) + steps))))


def test_an_image_is_decoded(save):
    Image.new("RGB", (5, 4), (1, 2, 3)).save(image := io.BytesIO(), "png")
    path = save(framed(example({"image/encoded": [image.getvalue()]})))
    (sample,) = sl.tfrecords(path).decode({"image/encoded": sl.image.tensor()})
    assert sorted(sample["image/encoded"].shape) == [3, 4, 5]


@pytest.mark.parametrize("length", [0x9C78, 0x088B1F])
def test_a_length_that_looks_like_a_compression(save, length):
    assert list(sl.tfrecords(save(framed(bytes(length))), raw=True)) == [bytes(length)]


def test_folders_and_patterns(save, tmp_path):
    save(b"{}", "dataset_info.json")
    with pytest.raises(NotFoundError, match="tfrecord"):
        ids(tmp_path)
    save(numbered([0]), "a.tfrec")
    save(gzip.compress(numbered([1])), "b.tfrecords.gz")
    for n in (2, 3):
        save(numbered([n]), f"train.tfrecord-0000{n - 2}-of-00002")
    assert ids(tmp_path) == [0, 1, 2, 3]
    save(numbered([4]), "validation-00000-of-00001")
    assert ids(tmp_path / "train*") == [2, 3] and ids(tmp_path / "validation-*") == [4]
    with pytest.raises(UsageError, match=r"several sets.*train\.tfrecord-\*"):
        ids(tmp_path)


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_any_flipped_byte_is_noticed_and_costs_what_it_must(save):
    data, start = numbered([7, 14, 21]), len(numbered([7]))
    for at in range(start, 2 * start):
        path = save(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        in_length = at < start + 12
        with pytest.raises(DataError, match=f"a.tfrecord, the record at byte {start} .*{'the rest' * in_length}"):
            ids(path)
        assert ids(path, on_error="skip") == ([7] if in_length else [7, 21])


@pytest.mark.parametrize("packing", PACKERS)
def test_a_cut_file_is_named(save, packing):
    data = PACKERS[packing](numbered(range(9)))
    for cut in (1, 3, 5, 20, 40):
        with pytest.raises(DataError, match=r"a\.tfrecord.*cut short"):
            ids(save(data[:-cut]))


def test_mistakes_are_named(save):
    path = save(framed(example({"id": np.array([1, 2]), "tags": [b"a", b"b"]})))
    for options, error, words in [
        ({"on_error": "skip"}, UsageError, r"2 values of 'tags'.*lists=\['tags'\]"),
        ({"lists": True, "scalars": ["id"]}, UsageError, "out of scalars"),
        ({"columns": ["ID"]}, DataError, "no feature 'ID'"),
        ({"columns": []}, UsageError, "empty"),
        ({"lists": 3}, UsageError, "names"),
        ({"raw": True, "lists": True}, UsageError, "no features"),
        ({"limits": sl.Limits(member_bytes=5)}, LimitError, "member_bytes"),
    ]:
        with pytest.raises(error, match=words):
            list(sl.tfrecords(path, **options))
    for data, words in [(framed(b"some text"), "raw=True"), (b"some text, and more", "no TFRecord")]:
        with pytest.raises(DataError, match=words):
            list(sl.tfrecords(save(data)))


def mutants(count):
    rng = random.Random(0)
    features = {"a": np.array([1, -1, 300]), "b": np.ones(2, np.float32), "c": [b"x", b""]}
    seeds = [example(features), example(features, False), sized(2, entry("s", sized(1, feature(features["a"])) * 2))]
    for _ in range(count):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 1, 2])] = [rng.choice([rng.randrange(256), rng.randrange(30)])]
        yield bytes(data)


def parsed(records):
    numpy = np.empty, np.float32, np.int64
    return _tfrecord.records(framed(*records), 0, 1 << 20, False, None, True, (), numpy)[0]


def test_fuzzed_examples_give_a_sample_or_a_fault():
    values = parsed(mutants(20_000))
    assert len(values) == 20_000 and all(isinstance(value, dict | ValueError) for value in values)
    assert 500 < sum(isinstance(value, dict) for value in values) < 19_000


def test_an_index_makes_it_countable(save, tmp_path):
    save(numbered(range(300)))
    sl.tools.index(tmp_path)
    source = sl.tfrecords(tmp_path, scalars=["id"]).shuffle(16)
    found = [sample["id"] for sample in source]
    assert len(source) == 300 and found != sorted(found) == list(range(300))


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_contract_over_http(save, tmp_path, shuffle):
    for n, pack in enumerate([*PACKERS.values()] * 2):
        save(pack(numbered(range(4 * n, 4 * n + 4))), f"{n}.tfrecord")
    expected = [{"id": n, "text": b"x" * (n % 7)} for n in range(24)]
    with serve(tmp_path) as server:
        url = server.url + "/{0..5}.tfrecord"

        def make(**options):
            source = sl.tfrecords(url, scalars=["id"], **options)
            return source.shuffle(8) if shuffle else source

        sl.testing.check(make, expected=expected)
