import bz2
import gzip
import lzma
import random

import pytest
import zstandard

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
