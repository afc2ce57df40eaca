"""Every kind of image that datasets hold, through every decoder, and back through the encoder."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from photos import difference, opened, photo, rendered, saved
from PIL import Image

from shardline.sources import image
from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.image.encoding import encode_image, shrink
from shardline.sources.limits import Limits

DECODERS = [image.random_resized_crop(32, (0.05, 0.1)), image.center_crop(8), image.tensor(), image.pil()]


def small():
    return photo("coffee", (123, 85))


def before_scan(data, extra):
    at = data.index(b"\xff\xda")
    return data[:at] + extra + data[at:]


def with_sampling(factors):
    """A flat image is the same blocks in any order, so only its frame header has to change."""
    data = bytearray(saved(Image.new("RGB", (96, 96), (128, 128, 128)), subsampling=0, optimize=True))
    frame = data.index(b"\xff\xc0")
    data[frame + 11 : frame + 18 : 3] = factors
    return bytes(data)


KINDS = {
    "baseline": lambda: saved(small()),
    "grey": lambda: saved(small().convert("L")),
    "cmyk": lambda: saved(small().convert("CMYK"), orientation=6),
    "ycck": lambda: imagecodecs.jpeg8_encode(
        np.array(small().convert("CMYK")), colorspace="cmyk", outcolorspace="ycck"
    ),
    "progressive": lambda: saved(small(), progressive=True),
    "odd sampling": lambda: with_sampling(b"\x31\x11\x11"),
    "finer chroma": lambda: with_sampling(b"\x11\x22\x11"),
    "one pixel": lambda: saved(photo("coffee", (1, 1)), orientation=3),
    "trailing data": lambda: saved(small()) + b"\xff\xd8 more \xff" * 9,
    "stray bytes in the header": lambda: before_scan(saved(small()), b"\0\0stray"),
    "stray bytes at the end": lambda: saved(small())[:-2] + b"\0" * 40 + b"\xff\xd9",
    "fill bytes": lambda: before_scan(saved(small()), b"\xff\xff")[:-2] + b"\xff\xff\xd9",
    "orientation out of range": lambda: saved(small(), orientation=9),
    "several pictures": lambda: saved(small(), "MPO", save_all=True, append_images=[photo()]),
    "rgba png": lambda: saved(Image.merge("RGBA", [*small().split(), small().convert("L")]), "PNG"),
    "palette png": lambda: saved(small().convert("P"), "PNG", transparency=3),
    "bilevel png": lambda: saved(small().convert("1"), "PNG"),
    **{kind: lambda kind=kind: saved(small(), kind) for kind in ("WEBP", "TIFF", "BMP", "GIF", "PPM")},
    **{
        f"{kind} orientation {turn}": lambda kind=kind, turn=turn: saved(small(), kind, orientation=turn)
        for kind, turns in [("JPEG", range(1, 9)), ("PNG", range(1, 9)), ("WEBP", [6]), ("TIFF", [3, 6])]
        for turn in turns
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_decoder_agrees_with_pillow(kind):
    data = KINDS[kind]()
    whole = opened(data)
    assert image.size(data) == whole.size
    for mode in ("RGB", "L", "RGBA"):
        assert difference(image.tensor(mode)(data), opened(data, mode)).max() <= 1
        assert difference(image.tensor(mode)(data), image.pil(mode)(data)).max() == 0
    crop = image.random_resized_crop((40, 56), flip=True)
    for seed in range(4):
        assert difference(crop(data, seed), rendered(whole, crop.box(*whole.size, seed))).max() <= 2


@pytest.mark.parametrize("order", "<>")
def test_exif_is_read_in_both_byte_orders_and_broken_exif_is_ignored(order):
    start = b"Exif\0\0" + (b"II" if order == "<" else b"MM")
    exif = start + struct.pack(order + "HIH HHII HHIHH", 42, 8, 2, 256, 4, 1, 5, 0x0112, 3, 1, 6, 0)
    assert image.size(saved(small(), exif=exif)) == (85, 123)
    for length in range(6, len(exif)):
        assert image.tensor()(saved(small(), exif=exif[:length])).shape == (3, 85, 123)


def test_values_do_not_share_the_threads_buffer():
    first, second = saved(small()), saved(photo("china", (123, 85)))
    tensor, picture = image.tensor()(first), image.pil()(first)
    image.pil()(second)
    assert difference(tensor, picture).max() == 0
    assert difference(tensor, opened(first)).max() <= 1


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("kind", ["baseline", "progressive", "cmyk", "trailing data"])
def test_a_cut_jpeg_is_an_error_wherever_the_crop_lies(kind, decoder):
    data = KINDS[kind]()
    end = data.rindex(b"\xff\xd9")
    for length in (2, 30, end // 2, end - 20, end):
        with pytest.raises(DataError, match="cut short"):
            decoder(data[:length])
    for seed in range(5):
        with pytest.raises(DataError, match="premature end"):
            decoder(data[: end - 100] + b"\xff\xd9", seed)


@pytest.mark.parametrize("decoder", DECODERS)
def test_other_damage_is_an_error_with_its_cause(decoder):
    restarts = saved(small(), restart_marker_rows=1)
    lost_row = restarts[: restarts.index(b"\xff\xd2")] + restarts[restarts.index(b"\xff\xd3") :]
    for data, cause in [
        (lost_row, "instead of RST"),
        (saved(small(), "PNG")[:5000], "truncated"),
        (b"<html>Not found</html>", "start with b'<html>"),
        (b"", "0 bytes"),
        (saved(small(), "EPS"), "not a readable image"),
    ]:
        with pytest.raises(DataError, match=cause):
            decoder(data)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_the_pixel_limit_is_checked_before_decoding(kind, decoder):
    data = saved(small(), kind)
    decoder.decode(data, 0, Limits(image_pixels=123 * 85))
    with pytest.raises(LimitError, match="123 x 85"):
        decoder.decode(data[:1000], 0, Limits(image_pixels=123 * 85 - 1))


def test_no_mode_keeps_a_masks_numbers():
    labels = np.arange(60, dtype=np.uint8).reshape(6, 10)
    mask = Image.fromarray(labels)
    assert difference(image.tensor(None)(saved(mask, "PNG")), labels).max() == 0
    mask.putpalette(bytes(range(255, -1, -1)) * 3)
    assert difference(image.tensor(None)(saved(mask, "PNG")), labels).max() == 0
    assert image.pil(None)(saved(mask, "PNG")).mode == "P"
    assert image.tensor(None)(KINDS["grey"]()).shape == (1, 85, 123)
    assert image.tensor(None)(saved(Image.new("1", (2, 1), 1), "PNG")).tolist() == [[[1, 1]]]


def samples(channels, dtype):
    values = np.random.default_rng(0).uniform(0, 1, (9, 11, channels))
    if np.dtype(dtype).kind == "f":
        return (values * 1e6 - 5e5).astype(dtype)
    return (values * np.iinfo(dtype).max + np.iinfo(dtype).min // 2).astype(dtype)


@pytest.mark.parametrize(
    ("extension", "channels", "dtype"),
    [("png", channels, dtype) for channels in (1, 2, 3, 4) for dtype in ("u1", "u2")]
    + [("tif", channels, dtype) for channels in (1, 2, 3, 4, 13) for dtype in ("u1", "u2", "i2", "f4", "f8")]
    + [("webp", 3, "u1"), ("webp", 4, "u1"), ("bmp", 3, "u1"), ("ppm", 3, "u1"), ("pgm", 1, "u1")],
)
def test_lossless_formats_give_back_what_was_encoded(extension, channels, dtype):
    array = samples(channels, dtype)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    data = encode_image(array, extension)
    assert data == encode_image(tensor, extension)
    result = image.tensor(None)(data)
    assert result.dtype == tensor.dtype
    assert np.array_equal(result.numpy(), tensor.numpy())
    assert image.size(data) == (11, 9)
    for mode, count in [("RGB", 3), ("L", 1), ("RGBA", 4)]:
        result = image.tensor(mode)(data)
        assert (result.dtype, len(result)) == (tensor.dtype, count if channels <= 4 else channels)
    assert np.array_equal(image.tensor()(data)[0].numpy(), array[..., 0])


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_not_clipped_for_eight_bit_outputs(channels):
    array = samples(channels, "u2")
    data, expected = encode_image(array, "png"), np.broadcast_to(array >> 8, (9, 11, 3))
    assert difference(image.resize((9, 11))(data), expected).max() == 0
    assert np.array_equal(image.pil()(data), expected)
    with pytest.raises(DataError, match=r"sl\.image\.tensor"):
        image.resize(4)(encode_image(samples(1, "f4"), "tif"))


def test_a_planar_big_endian_compressed_turned_tiff():
    array, out = samples(3, "u2"), io.BytesIO()
    options = {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">", "compression": "lzw"}
    tifffile.imwrite(out, array.transpose(2, 0, 1), extratags=[(274, "H", 1, 6)], **options)
    assert difference(image.tensor()(out.getvalue()), np.rot90(array, -1)).max() == 0
    assert image.size(out.getvalue()) == (9, 11)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("extension", ["png", "tif"])
def test_deep_images_are_checked_too(extension):
    data = encode_image(samples(3, "u2"), extension)
    for length in (6, 40, len(data) - 100):
        with pytest.raises(DataError):
            image.tensor()(data[:length])
    with pytest.raises(LimitError):
        image.tensor().decode(data, 0, Limits(image_pixels=98))


def test_jpeg_is_encoded_alike_from_every_kind_of_value():
    data = encode_image(small(), "jpg")
    assert data == encode_image(np.asarray(small()), ".JPEG")
    assert difference(image.tensor()(data), small()).mean() < 4


@pytest.mark.parametrize(
    ("value", "extension"),
    [
        (samples(3, "f4"), "png"),
        (samples(1, "u2"), "jpg"),
        (samples(4, "u1"), "jpg"),
        (samples(11, "u1"), "png"),
        (np.zeros(5, np.uint8), "png"),
        ("text", "png"),
        (samples(3, "u1"), "svg"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(value, extension):
    with pytest.raises(UsageError):
        encode_image(value, extension)


@pytest.mark.parametrize("kind", ["JPEG orientation 6", "grey", "cmyk", "rgba png", "WEBP", "several pictures"])
def test_shrink_keeps_the_picture_and_its_format(kind):
    data = KINDS[kind]()
    assert shrink(data, 123, 90) is data
    smaller = shrink(data, 60, 95)
    assert smaller[:3] == data[:3]
    assert sorted(image.size(smaller)) == [41, 60]
    expected = opened(data).resize(image.size(smaller))
    assert difference(image.tensor()(smaller), expected).mean() < 6


@pytest.mark.parametrize(("extension", "channels"), [("png", 1), ("png", 3), ("tif", 5)])
def test_shrink_keeps_sixteen_bits(extension, channels):
    data = shrink(encode_image(np.full((20, 40, channels), 40_001, np.uint16), extension), 10, 90)
    assert np.array_equal(image.tensor(None)(data).numpy(), np.full((channels, 5, 10), 40_001))
