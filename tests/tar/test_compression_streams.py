import bz2
import gzip
import lzma
import random
import zlib

import pytest
import zstandard
from tar_making import pack

import shardline as sl
from shardline.sources.compression import Decompressed, compressor, detect, from_suffix
from shardline.sources.errors import DataError

PEERS = {"gzip": gzip, "xz": lzma, "bzip2": bz2, "zstd": zstandard}
CONTENT = random.Random(0).randbytes(3000) + bytes(3000)
each_kind = pytest.mark.parametrize("kind", PEERS)


class Pieces:
    def __init__(self, data, step=1 << 20):
        self.data, self.buffer = data, memoryview(bytearray(step))

    def piece(self):
        part, self.data = self.data[: len(self.buffer)], self.data[len(self.buffer) :]
        self.buffer[: len(part)] = part
        return self.buffer[: len(part)]

    def close(self):
        self.data = b""


def squeeze(kind, *parts):
    packer = compressor(kind, 1)
    return b"".join(map(packer.compress, parts)) + packer.flush()


@each_kind
@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_several_members_are_one_stream(kind, step):
    data = PEERS[kind].compress(CONTENT) + squeeze(kind) + squeeze(kind, b"end")
    stream = Decompressed(Pieces(data, step), "f")
    assert stream.kind == detect(data) == kind
    stream.skip(10)
    assert stream.read() == CONTENT[10:] + b"end"


@each_kind
def test_output_is_repeatable_and_peers_read_it(kind):
    data = squeeze(kind, CONTENT[:99], CONTENT[99:])
    assert data == squeeze(kind, CONTENT[:99], CONTENT[99:])
    assert (zstandard.decompress(data, 10_000) if kind == "zstd" else PEERS[kind].decompress(data)) == CONTENT
    assert kind != "gzip" or data[4:8] == bytes(4)  # the time


@each_kind
def test_a_cut_a_flip_or_trailing_junk_is_an_error(kind):
    data = squeeze(kind, CONTENT)
    cuts = [data[:n] for n in [*range(10, 30), 1000, *range(len(data) - 20, len(data))]]
    flips = [data[:n] + bytes([data[n] ^ 16]) + data[n + 1 :] for n in (1000, len(data) - 3)]
    for bad in [*cuts, *flips, data + b"junk and more junk", data + data[:2]]:
        with pytest.raises(DataError, match=f"f.x: the {kind} data is"):
            Decompressed(Pieces(bad), "f.x").read()


@each_kind
def test_pieces_stay_small_however_well_the_data_compresses(kind):
    stream = Decompressed(Pieces(squeeze(kind, bytes(8 << 20))), "f")
    sizes = [len(piece) for piece in iter(stream.piece, b"")]
    assert sum(sizes) == 8 << 20 and max(sizes) <= 1 << 20


def test_padding_and_skippable_frames():
    assert Decompressed(Pieces(gzip.compress(b"a") + bytes(999), 100), "f").read() == b"a"
    skippable = b"\x50\x2a\x4d\x18\x03\0\0\0xyz"
    assert Decompressed(Pieces(skippable + zstandard.compress(b"a") + skippable), "f").read() == b"a"


@pytest.mark.parametrize("data", [b"", b"a", b"BZh9 is how this text starts", CONTENT])
def test_plain_data_passes_through(data):
    stream = Decompressed(Pieces(data, 3), "f")
    assert stream.kind is None and stream.read() == data


def test_a_writers_suffix():
    assert [from_suffix(name) for name in ("a.tar.GZ", "a.tzst", "a.tar", "gz")] == [
        "gzip",
        "zstd",
        None,
        None,
    ]


def long_zstd(data, window_log):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=window_log)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(data) + packer.flush()


@pytest.mark.parametrize(
    "source, data",
    [(sl.shards, pack([("a.txt", b"x")])), (sl.jsonl, b"1\n"), (sl.lines, b"a\n"), (sl.records, b"\1\0\0\0a")],
    ids=["shards", "jsonl", "lines", "records"],
)
def test_a_long_zstd_window_is_read_within_the_limit(tmp_path, source, data):
    (path := tmp_path / "a.zst").write_bytes(long_zstd(data, 31))
    assert len(list(source(path))) == 1
    with pytest.raises(sl.LimitError, match=r"a\.zst.*=134,217,728.*--long.*zstd_window_bytes=2147483648"):
        list(source(path, limits=sl.Limits(zstd_window_bytes=1 << 27)))


def test_a_frame_that_states_its_size_has_that_for_its_window():
    with pytest.raises(sl.LimitError, match="window of 6,000 bytes"):
        Decompressed(Pieces(zstandard.compress(CONTENT), 100), "f", limits=sl.Limits(zstd_window_bytes=2048)).read()


def test_a_large_xz_dictionary_is_read():
    data = lzma.compress(CONTENT, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 4096}])
    header = data[12:16] + bytes([37]) + data[17:20]  # 1.5 GiB, the most that xz writes
    data = data[:12] + header + zlib.crc32(header).to_bytes(4, "little") + data[24:]
    assert Decompressed(Pieces(data), "f").read() == CONTENT


@each_kind
@pytest.mark.parametrize("step", [3, 1 << 20])
def test_padding_with_zeros_is_passed_over(kind, step):
    data = squeeze(kind, CONTENT) + bytes(1000)
    assert Decompressed(Pieces(data * 2, step), "f").read() == CONTENT * 2


@pytest.mark.parametrize("source", [sl.shards, sl.lines, sl.jsonl])
def test_what_cannot_be_decompressed_is_named(tmp_path, source):
    words = zstandard.train_dictionary(1024, [b"sample number %d" % n * 5 for n in range(200)])
    kinds = {
        "with lzma": lzma.compress(CONTENT, lzma.FORMAT_ALONE, preset=0),
        "zstd dictionary": zstandard.ZstdCompressor(dict_data=words).compress(CONTENT),
    }
    for message, data in kinds.items():
        (tmp_path / message[:4]).write_bytes(data)
        with pytest.raises(DataError, match=message):
            list(source(tmp_path / message[:4]))
