"""The rarer formats, deep AVIF and JPEG 2000, a PNG's large metadata, and orientation that is not plain EXIF."""

import io
import pickle
import random
import struct
import subprocess
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from photos import chunk, difference, opened, photo, rendered, saved
from PIL import Image, ImageFile, PngImagePlugin, features

from shardline.sources import image
from shardline.sources.errors import DataError, LimitError
from shardline.sources.image.encoding import shrink
from shardline.sources.limits import Limits

DECODERS = [image.center_crop(8), image.tensor(), image.pil()]
pytestmark = pytest.mark.filterwarnings("ignore:IM image format is deprecated")
avif = pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")


def small(mode="RGB"):
    return photo("coffee", (32, 24)).convert(mode)


def assert_reads_as(data, whole):
    assert image.size(data) == whole.size
    assert difference(image.tensor()(data), whole).max() <= 1
    picture = pickle.loads(pickle.dumps(image.pil()(data)))
    assert difference(image.tensor()(data), picture).max() == 0
    assert picture.getexif().get(0x0112) not in range(2, 9)  # or the user's own transform would turn it again
    crop = image.random_resized_crop((10, 14), flip=True)
    assert difference(crop(data, 1), rendered(whole, crop.box(*whole.size, 1))).max() <= 2


@pytest.mark.parametrize(
    ("kind", "mode"),
    [pytest.param("AVIF", mode, marks=avif) for mode in ("RGB", "RGBA", "L")]
    + [(kind, "RGB") for kind in ("JPEG2000", "TGA", "PCX", "SGI", "DDS", "DIB", "IM", "ICO")]
    + [("JPEG2000", "LA"), ("TGA", "P"), ("BLP", "P"), ("XBM", "1"), ("MSP", "1")],
)
def test_the_other_formats_decode_within_limits(kind, mode):
    data = saved(small(mode), kind)
    whole = opened(data)
    assert_reads_as(data, whole)
    for decoder in DECODERS:
        with pytest.raises(LimitError):
            decoder.decode(data, 0, Limits(image_pixels=whole.width * whole.height - 1))
        with pytest.raises(DataError):
            decoder(data[: len(data) * 3 // 4 if kind != "BLP" else 1200])
    with pytest.raises(DataError, match="not written"):
        shrink(data, 4)


@avif
@pytest.mark.parametrize("turn", range(1, 9))
def test_an_avif_is_turned_and_mirrored(turn):
    data = saved(small(), "AVIF", orientation=turn, speed=10)
    assert_reads_as(data, opened(data))
    assert difference(image.tensor()(data), opened(saved(small(), "PNG", orientation=turn))).mean() < 10


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("codec", "bits"),
    [pytest.param("avif", 10, marks=avif), pytest.param("avif", 12, marks=avif), ("jpeg2k", 12), ("jpeg2k", 16)],
)
def test_deep_samples_are_kept_or_reduced_from_their_own_range(codec, bits, channels):
    array = np.random.default_rng(0).integers(0, 1 << bits, (9, 11, channels), np.uint16)
    array[0] = (1 << bits) - 1
    options = {"level": 100, "speed": 10} if codec == "avif" else {"level": 0}
    data = getattr(imagecodecs, f"{codec}_encode")(array.squeeze(), bitspersample=bits, **options)
    assert difference(image.tensor(None)(data), array).max() == 0
    assert image.tensor("RGBA")(data)[3, 0, 0] == (1 << bits) - 1
    expected = np.broadcast_to(array[..., : 3 if channels >= 3 else 1] >> bits - 8, (9, 11, 3))
    assert difference(image.resize((9, 11))(data), expected).max() <= 2
    assert difference(image.resize((9, 11))(data), image.pil()(data)).max() == 0
    with pytest.raises(LimitError):
        image.tensor().decode(data, 0, Limits(image_pixels=98))
    with pytest.raises(DataError):
        image.tensor()(data[:-60])


@avif
def test_a_deep_animation_gives_its_first_frame():
    frames = np.stack([np.full((16, 16, 3), value, np.uint16) for value in (400, 800)])
    data = imagecodecs.avif_encode(frames, level=100, speed=10, bitspersample=10)
    assert difference(image.tensor()(data), np.full((16, 16, 3), 100)).max() <= 1


def test_signed_and_wide_samples_are_kept_or_refused():
    values = np.arange(-30, 30).reshape(6, 10) * 1000
    for data in (
        imagecodecs.jpeg2k_encode(values.astype("i2"), level=0),
        saved(Image.fromarray(values.astype("i4")), "IM"),
    ):
        assert np.array_equal(image.tensor(None)(data)[0], values)
        with pytest.raises(DataError, match="no 8-bit form"):
            image.resize(4)(data)
    cards = ["SIMPLE  = T", "BITPIX  = 16", "NAXIS   = 2", "NAXIS1  = 10", "NAXIS2  = 6", "END"]
    fits = "".join(card.ljust(80) for card in cards).ljust(2880).encode() + values.astype(">i2").tobytes()
    with pytest.raises(DataError, match="astropy"):
        image.tensor()(fits)


def test_a_deep_cmyk_tiff_becomes_rgb():
    inks, out = np.asarray(small("RGBA").rotate(20)), io.BytesIO()
    tifffile.imwrite(out, inks.astype("u2") * 257, photometric="separated")
    expected = Image.frombytes("CMYK", (32, 24), inks.tobytes()).convert("RGB")
    assert difference(image.tensor()(out.getvalue()).float() / 257, expected).max() <= 1


def test_an_icon_that_hides_a_large_picture_is_not_decoded():
    inner = saved(Image.new("L", (300, 300)), "PNG")[:60]
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner
    with pytest.raises(LimitError, match="300 x 300"):
        image.tensor().decode(icon, 0, Limits(image_pixels=1000))


@pytest.mark.parametrize("read", [*DECODERS, image.size])
def test_a_file_that_cannot_be_read_is_named_and_no_program_runs(read, monkeypatch):
    Image.init()
    for name in ("AVIF", "HEIF", "JXL"):
        monkeypatch.delitem(Image.OPEN, name, raising=False)
    monkeypatch.setattr(features, "check", lambda codec: False)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was run"))
    for data, words in [
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "AVIF.*pillow>=11.3"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*pillow-heif"),
        (imagecodecs.jpegxl_encode(np.asarray(small())), "JPEG XL.*pillow-jxl-plugin"),
        (saved(small(), "EPS"), "PostScript"),
    ]:
        with pytest.raises(DataError, match=words):
            read(data)


def test_a_registered_plugin_is_used(monkeypatch):
    class Jxl(ImageFile.ImageFile):
        format = "JXL"

        def _open(self):
            pixels = imagecodecs.jpegxl_decode(self.fp.read())
            self.fp, self._mode, self._size = io.BytesIO(pixels.tobytes()), "RGB", pixels.shape[1::-1]
            self.tile = [("raw", (0, 0, *self.size), 0, "RGB")]

    monkeypatch.setitem(Image.OPEN, "JXL", (Jxl, lambda start: start[:2] == b"\xff\x0a"))
    data = imagecodecs.jpegxl_encode(np.asarray(small()), lossless=True)
    assert image.size(data) == (32, 24)
    for decoder in image.tensor(), image.resize((24, 32)):
        assert difference(decoder(data), small()).max() == 0


def with_chunks(data, chunks, late=False):
    at = len(data) - 12 if late else 33
    return data[:at] + chunks + data[at:]


def xmp(turn, element=False):
    value = f"><tiff:Orientation>{turn}</tiff:Orientation" if element else f' tiff:Orientation="{turn}"/'
    return f'<x:xmpmeta O="O"><rdf:Description{value}></x:xmpmeta>'.encode()


def xmp_chunk(packet):
    return chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(packet))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("kind", "start"), [(b"iCCP", b"p\0\0"), (b"zTXt", b"k\0\0"), (b"iTXt", b"k\0\1\0\0\0")])
def test_a_pngs_large_metadata_is_passed_over_and_not_inflated(kind, start, late):
    bomb, limit = chunk(kind, start + zlib.compress(bytes(20 << 20), 1)), PngImagePlugin.MAX_TEXT_CHUNK
    data = with_chunks(saved(small(), "PNG", orientation=6), bomb, late)
    assert_reads_as(data, small().rotate(-90, expand=True))
    tracemalloc.start()
    image.tensor()(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    deep = np.asarray(small(), np.uint16) * 200
    assert difference(image.tensor()(with_chunks(imagecodecs.png_encode(deep), bomb, late)), deep).max() == 0


def test_large_xmp_still_turns_a_png_up_to_a_limit():
    data = with_chunks(saved(small(), "PNG"), xmp_chunk(b" " * (2 << 20) + xmp(8)))
    assert_reads_as(data, small().rotate(90, expand=True))
    with pytest.raises(LimitError, match="header_bytes"):
        image.tensor().decode(data, 0, Limits(header_bytes=1 << 20))
    assert image.pil()(saved(small(), "PNG", icc_profile=b"small")).info["icc_profile"] == b"small"


def with_xmp(kind, packet, orientation=None):
    if kind == "TIFF":
        return saved(small(), kind, tiffinfo={700: packet, **({274: orientation} if orientation else {})})
    if kind in ("WEBP", "AVIF"):
        return saved(small(), kind, orientation, xmp=packet)
    if kind.endswith("PNG"):
        return with_chunks(saved(small(), "PNG", orientation), xmp_chunk(packet), late=kind != "PNG")
    data, body = saved(small(kind), "JPEG", orientation), b"http://ns.adobe.com/xap/1.0/\0" + packet
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body + data[2:]


@pytest.mark.parametrize("kind", ["RGB", "CMYK", "PNG", "late PNG", "WEBP", "TIFF", pytest.param("AVIF", marks=avif)])
def test_xmp_turns_an_image_unless_exif_does(kind):
    plain = opened(with_xmp(kind, b"<x/>"))
    for turn in range(10) if kind == "RGB" else (3, 6):
        expected = opened(saved(plain, "PNG", orientation=turn))
        assert_reads_as(with_xmp(kind, xmp(turn, element=turn % 2)), expected)
    assert_reads_as(with_xmp(kind, xmp(6), orientation=3), plain.rotate(180))
    if kind != "AVIF":  # which stores no orientation for 1
        assert_reads_as(with_xmp(kind, xmp(6), orientation=1), plain)


def test_other_places_for_an_orientation():
    exif, turned = Image.Exif(), small().rotate(-90, expand=True)
    exif[0x0112] = 6
    in_hex = b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + exif.tobytes().hex().encode())
    assert_reads_as(with_chunks(saved(small(), "PNG"), chunk(b"eXIf", exif.tobytes()[6:]), late=True), turned)
    assert_reads_as(with_chunks(saved(small(), "PNG"), chunk(b"zTXt", in_hex)), turned)
    out = io.BytesIO()
    tifffile.imwrite(out, np.asarray(small(), np.uint16), extratags=[(700, "B", len(xmp(6)), xmp(6))])
    assert image.size(out.getvalue()) == turned.size
    assert difference(image.tensor()(out.getvalue()), turned).max() == 0


@pytest.mark.skipif(int(Image.__version__[:2]) < 12, reason="needs Pillow 12")
def test_broken_xmp_in_a_jpeg_is_read_as_pillow_reads_it():
    rng, turned = random.Random(0), 0
    pieces = [b"tiff:Orientation"] * 4 + [b'="', b">", b">", b"6", b"6", b"3", b"9", b"O", b"tiff:", b"=", b"\0"]
    for _ in range(1000):
        data = with_xmp("L", b"".join(rng.choices(pieces, k=rng.randrange(12))))
        assert image.size(data) == opened(data).size
        turned += image.size(data) == (24, 32)
    assert turned > 10
