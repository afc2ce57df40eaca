"""Cutting MCUs out of a JPEG changes no pixel, and declines what it cannot vouch for."""

import random

import imagecodecs
import numpy as np
import pytest
import simplejpeg
import torch
from photos import photo, saved
from PIL import Image

from shardline.sources import image
from shardline.sources.errors import DataError
from shardline.sources.image import jpeg, rendering
from shardline.sources.image.native import _transform

SIZE = (203, 157)


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SIZE[::-1], 3), np.uint8))


def ramp():
    """Its DC differences are all small, so an optimised table lacks the codes that a cut needs."""
    return Image.linear_gradient("L").resize(SIZE).convert("RGB")


KINDS = {
    "420": lambda: saved(photo("coffee", SIZE), quality=90),
    "422": lambda: saved(photo("china", SIZE), subsampling=1, optimize=True),
    "444": lambda: saved(photo("flower", SIZE), subsampling=0, quality=100),
    "440": lambda: simplejpeg.encode_jpeg(np.array(photo("china", SIZE)), colorsubsampling="440"),
    "411": lambda: simplejpeg.encode_jpeg(np.array(photo("china", SIZE)), colorsubsampling="411"),
    "rgb": lambda: imagecodecs.jpeg8_encode(np.array(photo("china", SIZE)), outcolorspace="rgb"),
    "grey": lambda: saved(photo("chelsea", SIZE).convert("L"), optimize=True),
    "coarse": lambda: saved(photo("coffee", SIZE), quality=3, optimize=True),
    "noise": lambda: saved(noise(), quality=100, optimize=True),
    "long codes": lambda: saved(noise(), quality=97),
    "ramp": lambda: saved(ramp(), optimize=True),
    "restart rows": lambda: saved(photo("coffee", SIZE), restart_marker_rows=1),
    "restart blocks": lambda: saved(photo("coffee", SIZE), restart_marker_blocks=5, optimize=True),
    "narrow": lambda: saved(photo("coffee", (17, 99))),
}


def cut(data, region, shrink=1):
    room = np.empty(4 * (len(data) + 4096), np.uint8).data
    result = _transform.cut(data, region, shrink, room)
    return result and (bytes(room[: result[0]]), *result[1:])


def decoded(data, shrink=1, strict=True):
    height, width, *_ = simplejpeg.decode_jpeg_header(data, strict=strict)
    rows, columns = -(-height // shrink), -(-width // shrink)
    return simplejpeg.decode_jpeg(data, min_height=rows, min_width=columns, strict=strict)


def random_region(rng, pixels):
    left, right = sorted(rng.sample(range(pixels.shape[1] + 1), 2))
    top, bottom = sorted(rng.sample(range(pixels.shape[0] + 1), 2))
    return left, top, right, bottom


def same_pixels(whole, result, region, shrink=1):
    left, top, right, bottom = region
    x, y = result[1] // shrink, result[2] // shrink
    part = decoded(result[0], shrink)[top - y : bottom - y, left - x : right - x]
    return np.array_equal(part, whole[top:bottom, left:right])


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_has_the_pixels_of_the_whole(kind, shrink):
    data, rng = KINDS[kind](), random.Random(shrink)
    whole = decoded(data, shrink)
    height, width, _ = whole.shape
    corners = [(0, 0, 1, 1), (width - 1, height - 1, width, height), (0, 0, width, height)]
    for region in corners + [random_region(rng, whole) for _ in range(40)]:
        result = cut(data, tuple(side * shrink for side in region), shrink)
        assert result is not None
        assert same_pixels(whole, result, region, shrink), region


def test_a_cut_holds_little_more_than_the_region():
    data = saved(photo(), quality=90)
    stream, *rectangle = cut(data, (200, 100, 300, 200))
    assert rectangle == [192, 96, 112, 112]
    assert len(stream) < len(data) / 8


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoders_give_the_same_pixels_with_and_without_cutting(orientation, monkeypatch):
    data = saved(photo("china"), orientation=orientation, subsampling=orientation % 3)
    crops = [image.random_resized_crop(side, flip=True) for side in (16, 40, 224)]
    crops += [image.center_crop(64, resize=100), image.center_crop((100, 700))]
    results = []
    for natively in (True, False):  # Without Pillow's libjpeg, simplejpeg decodes the whole.
        monkeypatch.setattr(jpeg, "decodes_natively", lambda natively=natively: natively)
        results.append([crop(data, seed) for crop in crops for seed in range(3)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_jpeg_never_comes_back_to_python(kind, monkeypatch):
    data, crop = KINDS[kind](), image.random_resized_crop(20)
    with monkeypatch.context() as patch:
        patch.setattr(jpeg, "decodes_natively", lambda: False)
        expected = [crop(data, seed) for seed in range(5)]
    monkeypatch.delattr(rendering, "_decoded")
    assert all(torch.equal(crop(data, seed), expected[seed]) for seed in range(5))


def test_unusual_input_is_declined():
    data, region = KINDS["420"](), (20, 20, 40, 40)
    assert cut(saved(photo(), progressive=True), region) is None
    assert cut(saved(photo().convert("CMYK")), region) is None
    assert cut(data[:-2], region) is None
    assert cut(data[: len(data) // 2] + b"\xff\xd9", region) is None
    assert cut(data, (-1, 0, 5, 5)) is None
    assert cut(data, (500, 0, 505, 5)) is None
    assert _transform.cut(data, region, 1, memoryview(bytearray(len(data)))) is None


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(700, len(data)) if rng.random() < 0.5 else len(data))
        data[at : at + rng.choice((1, 1, 1, 0, 9))] = rng.choice((rng.randbytes(1), rng.randbytes(1), b"\xff"))
    return bytes(data)


@pytest.mark.parametrize("kind", ["420", "422", "grey", "restart blocks"])
def test_a_mutated_jpeg_is_cut_exactly_or_not_at_all(kind):
    original, rng, compared = KINDS[kind](), random.Random(0), 0
    for _ in range(300):
        data = mutated(original, rng)
        try:
            whole = decoded(data)
        except (ValueError, KeyError):
            continue
        region = random_region(rng, whole)
        if result := cut(data, region):
            assert same_pixels(whole, result, region)
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("kind", ["420", "restart rows"])
def test_a_mutated_jpeg_decodes_or_is_a_data_error(kind):
    original, rng, crop, refused = KINDS[kind](), random.Random(1), image.random_resized_crop(16), 0
    for seed in range(400):
        try:
            assert crop(mutated(original, rng), seed).shape == (3, 16, 16)
        except DataError:
            refused += 1
    assert 0 < refused < 400
