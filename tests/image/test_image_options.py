"""`truncated` and `background`, through every decoder."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from photos import chunk, difference, opened, photo, saved
from PIL import Image, ImageFile

from shardline.sources import image
from shardline.sources.errors import DataError, UsageError

BACKGROUND = (255, 128, 0)


def results(data, **options):
    """The whole picture, as each decoder gives it."""
    shape = image.size(data)[::-1]
    ratio = shape[1] / shape[0]
    crop = image.random_resized_crop(shape, (1, 1), (ratio, ratio), **options)
    later = image.on_device(crop)(data)
    yield later.decode_together([later], torch.device("cpu"))[0]
    yield torch.from_numpy(np.array(image.pil(**options)(data))).permute(2, 0, 1)
    for decoder in crop, image.center_crop(shape, **options), image.resize(shape, **options), image.tensor(**options):
        yield decoder(data)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {"orientation": 6}), ("RGB", {"restart_marker_rows": 1}), ("CMYK", {}), ("L", {})],
)
def test_a_cut_jpeg_gives_what_pillow_makes_of_it(mode, options, monkeypatch):
    whole = saved(photo("coffee", (64, 48)).convert(mode), **options)
    for length in -1, -2, -3, -200, whole.rfind(b"\xff\xd1") if "restart_marker_rows" in options else -90:
        with monkeypatch.context() as patch:
            patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
            expected = opened(whole[:length])
        for data in whole[:length], whole[:length] + b"\xff\xd9":
            for result in results(data, truncated=True):
                assert difference(result, expected).max() <= 1
        with pytest.raises(DataError, match="truncated=True"):
            image.tensor()(whole[:length])
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_progressive_jpeg_may_be_cut_anywhere_after_its_first_scan():
    data = saved(photo("coffee", (32, 24)), progressive=True)
    for length in range(data.index(b"\xff\xc4", data.index(b"\xff\xda")), len(data)):
        assert difference(image.tensor(truncated=True)(data[:length]), opened(data)).mean() < 30


def test_truncated_lets_no_other_damage_pass():
    data = saved(photo("coffee", (64, 64)), restart_marker_rows=1)
    lost_row = data[: data.index(b"\xff\xd1")] + data[data.index(b"\xff\xd2") : -50]
    for broken in data[:100], lost_row, saved(photo("coffee", (64, 64)), "PNG")[:-200]:
        for decoder in image.tensor(truncated=True), image.center_crop(8, truncated=True):
            with pytest.raises(DataError) as caught:
                decoder(broken)
            assert "truncated=True" not in str(caught.value)


def layer():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 4), np.uint8))


TRANSPARENT = {
    **{kind: lambda kind=kind: saved(layer(), kind) for kind in ("PNG", "WEBP", "TIFF", "TGA")},
    "grey": lambda: saved(layer().convert("LA"), "PNG", orientation=6),
    "palette with alphas": lambda: saved(layer().quantize(16), "PNG"),
    "palette index": lambda: saved(layer().convert("RGB").quantize(4), "GIF", transparency=2),
    "one colour": lambda: saved(layer().convert("RGB"), "PNG", transparency=layer().getpixel((1, 1))[:3]),
    "one grey": lambda: saved(layer().getchannel(0), "PNG", transparency=layer().getpixel((1, 1))[0]),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_the_background_shows_through(kind):
    data = TRANSPARENT[kind]()
    top = opened(data, "RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", top.size, BACKGROUND), top).convert("RGB")
    assert difference(image.tensor()(data), expected).max() > 50
    for result in results(data, background=BACKGROUND):
        assert difference(result, expected).max() <= 1
    assert difference(image.tensor("L", background=BACKGROUND)(data), expected.convert("L")).max() <= 1


@pytest.mark.parametrize(
    ("bits", "kind", "row", "key", "other"),
    [
        (2, 0, b"\x90", b"\0\2", 85),
        (4, 0, b"\x35", b"\0\3", 85),
        (16, 0, b"UTUU", b"UT", 85),
        (16, 2, b"UTUTUTUUUUUU", b"UTUTUT", 85),
    ],
)
def test_a_transparent_value_is_found_at_every_depth(bits, kind, row, key, other):
    head = chunk(b"IHDR", struct.pack(">2I5B", 2, 1, bits, kind, 0, 0, 0)) + chunk(b"tRNS", key)
    data = b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")
    for result in results(data, background=BACKGROUND):
        scale = 257 if result.dtype == torch.uint16 else 1
        assert (result.numpy()[:, 0].T / scale).tolist() == [list(BACKGROUND), [other] * 3]
    assert (image.tensor("RGBA")(data).numpy()[3, 0] > 0).tolist() == [False, True]
    assert np.asarray(image.pil("RGBA")(data))[0, :, 3].tolist() == [0, 255]


def test_deep_images_get_a_background_on_their_own_scale():
    def tiff(array, extra):
        out = io.BytesIO()
        tifffile.imwrite(out, array, photometric="rgb", extrasamples=[extra])
        return out.getvalue()

    shares, decoder = np.asarray(layer()) / 255, image.tensor(background=BACKGROUND)
    expected = Image.alpha_composite(Image.new("RGBA", layer().size, BACKGROUND), layer()).convert("RGB")
    premultiplied = np.dstack([shares[..., :3] * shares[..., 3:], shares[..., 3]])
    for data, full in [
        (imagecodecs.png_encode((shares * 65535).astype("u2")), 65535),
        (imagecodecs.jpeg2k_encode((shares * 4095).astype("u2"), level=0, bitspersample=12), 4095),
        (tiff(shares, "unassalpha"), 1),
        (tiff(premultiplied, "assocalpha"), 1),
    ]:
        assert difference((decoder(data).double() * 255 / full).round(), expected).max() <= 1
    assert np.array_equal(decoder(tiff(shares, "unspecified")).permute(1, 2, 0), shares[..., :3])  # infrared, say


def test_the_options_change_neither_a_sound_opaque_image_nor_a_default_description():
    for data in saved(photo("coffee", (32, 24))), saved(photo("coffee", (32, 24)).convert("P"), "PNG"):
        assert all(map(torch.equal, results(data), results(data, truncated=True, background=BACKGROUND)))
    assert repr(image.on_device(image.resize((2, 3)))) == "OnDevice(crop=Resize(size=(2, 3), antialias=True))"
    assert repr(image.tensor(None)) == "ImageTensor(mode=None)"
    assert repr(image.pil(background=[1, 2, 3])) == "PilImage(mode='RGB', background=(1, 2, 3))"
    assert image.tensor() == image.tensor() != image.tensor(truncated=True)


@pytest.mark.parametrize(
    ("mode", "background"),
    [
        (None, BACKGROUND),
        ("RGBA", BACKGROUND),
        *(("RGB", bad) for bad in ("red", 255, (1.0,) * 3, (0, 0, 256), (0, 0))),
    ],
)
def test_a_background_that_cannot_apply_is_refused(mode, background):
    with pytest.raises(UsageError, match="background"):
        image.tensor(mode, background=background)
