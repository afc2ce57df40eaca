"""The geometry and the pixels of the cropping decoders, against torchvision and Pillow."""

import hashlib
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from photos import FILES, difference, opened, photo, rendered, saved
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from shardline.sources import image
from shardline.sources.errors import LimitError, UsageError
from shardline.sources.hashing import spread, uniform
from shardline.sources.image import _resample, jpeg
from shardline.sources.image.geometry import Box, upright
from shardline.sources.limits import Limits


@pytest.mark.parametrize(
    ("size", "scale"),
    [((500, 375), (0.08, 1)), ((60, 400), (0.08, 1)), ((900, 90), (0.1, 1)), ((9, 7), (0.2, 1))],
)
def test_crops_are_distributed_as_torchvisions(size, scale):
    torch.manual_seed(0)
    blank, ratio = Image.new("L", size), (3 / 4, 4 / 3)
    theirs = np.array([transforms.RandomResizedCrop.get_params(blank, scale, ratio) for _ in range(2000)])
    crop = image.random_resized_crop(8, scale, ratio, flip=True)
    boxes = [crop.box(*size, seed) for seed in range(20_000)]
    ours = np.array([(box.top, box.left, box.height, box.width) for box in boxes])
    for measure in [lambda a: a.T, lambda a: [a[:, 2] * a[:, 3], a[:, 2] / a[:, 3]]]:
        for mine, other in zip(measure(ours), measure(theirs)):
            assert ks_2samp(mine, other, method="asymp").pvalue > 0.001
    assert (ours[:, :2] + ours[:, 2:] <= size[::-1]).all()
    assert abs(np.mean([box.flip for box in boxes]) - 0.5) < 0.015


@pytest.mark.parametrize("size", [(500, 375), (1001, 10), (10, 1001), (33, 32), (1, 1)])
def test_when_nothing_fits_the_crop_is_torchvisions_central_one(size):
    box = image.random_resized_crop(8, scale=(3, 4)).box(*size, 0)
    expected = transforms.RandomResizedCrop.get_params(Image.new("L", size), (3, 4), (3 / 4, 4 / 3))
    assert (box.top, box.left, box.height, box.width) == expected


def test_golden_crops():
    crop = image.random_resized_crop(224, flip=True)
    assert [crop.box(500, 375, seed)[:5] for seed in (0, 1, 2**64 - 1)] == [
        (233, 3, 261, 343, False),
        (29, 19, 434, 331, False),
        (152, 90, 316, 280, False),
    ]
    boxes = [tuple(crop.box(300 + seed, 700 - seed, seed)) for seed in range(600)]
    assert hashlib.sha256(repr(boxes).encode()).hexdigest()[:16] == "dbf2c05758da74c8"
    heads = uniform(spread(np.arange(600, dtype=np.uint64), 0)) < 0.5
    assert [box[4] for box in boxes] == heads.tolist()


def test_golden_pixels():
    pixels = (spread(0, np.arange(90 * 120 * 3)) & np.uint64(255)).astype(np.uint8).reshape(90, 120, 3)
    data, crop = saved(Image.fromarray(pixels), "PPM"), image.random_resized_crop((24, 61), flip=True)
    outputs = b"".join(crop(data, seed).numpy().tobytes() for seed in range(20))
    assert hashlib.sha256(outputs).hexdigest()[:16] == "b03a68970cbc93d4"


@pytest.mark.parametrize("name", FILES)
def test_the_mean_error_against_pillow_is_under_one_at_every_scale(name):
    data = saved(photo(name), quality=92)
    whole = opened(data)
    for side in (4, 12, 20, 32, 48, 64, 96, 128, 224, 600):
        for crop in (image.random_resized_crop(side, flip=True), image.resize(side)):
            for seed in range(3):
                error = difference(crop(data, seed), rendered(whole, crop.box(*whole.size, seed)))
                assert error.mean() < 1, (crop, seed)


@pytest.mark.parametrize("options", [{}, {"orientation": 7, "subsampling": 1}, {"progressive": True}])
def test_a_big_photo_is_shrunk_by_libjpeg_within_the_error_budget(options):
    big = Image.new("RGB", (2401, 1603))
    for number in range(25):
        big.paste(photo(list(FILES)[number % 4]), (number % 5 * 450, number // 5 * 300))
    data, shrinks = saved(big, quality=90, **options), set()
    whole = opened(data)
    for side in (24, 64, 224):
        crop = image.random_resized_crop(side)
        for seed in range(4):
            box = crop.box(*whole.size, seed)
            shrinks.add(jpeg._shrink((box, *whole.size, 1, True)))
            assert difference(crop(data, seed), rendered(whole, box)).mean() < 1
    assert shrinks >= {2, 4, 8}


@pytest.mark.parametrize("source", [(500, 375), (375, 500), (333, 334), (101, 300), (20, 31)])
@pytest.mark.parametrize(("size", "resize"), [(224, 256), (224, None), ((99, 180), 120), (95, (80, 111))])
def test_center_crop_is_torchvisions(source, size, resize):
    data = saved(photo("china", source))
    steps = [*([transforms.Resize(resize)] if resize else []), transforms.CenterCrop(size)]
    error = difference(image.center_crop(size, resize=resize)(data), transforms.Compose(steps)(opened(data)))
    assert error.max() <= (0 if resize is None else 2)


@pytest.mark.parametrize("size", [200, [200], (250, 130)])
@pytest.mark.parametrize("source", [(500, 333), (97, 143)])
def test_resize_is_torchvisions(source, size):
    data = saved(photo("china", source))
    assert difference(image.resize(size)(data), transforms.Resize(size)(opened(data))).max() <= 2


def test_without_antialiasing_it_is_plain_bilinear():
    data = saved(photo("china"))
    whole = image.tensor()(data)[None].float()
    expected = torch.nn.functional.interpolate(whole, (50, 70), mode="bilinear", antialias=False)[0]
    assert (image.resize((50, 70), antialias=False)(data) - expected).abs().max() <= 1.1


def random_box(rng, width, height):
    (left, right), (top, bottom) = (sorted(rng.sample(range(side + 1), 2)) for side in (width, height))
    resized = [rng.choice((1, 3, rng.randint(1, 90))) for _ in "xy"]
    window = [rng.randint(-5, side) for side in resized] + [rng.randint(1, 70) for _ in "xy"]
    return Box(left, top, right - left, bottom - top, rng.random() < 0.5, *resized, *window)


def test_any_box_in_any_orientation_matches_pillow_and_is_the_same_on_every_cpu():
    rng = random.Random(0)
    for seed in range(600):
        stored = np.random.default_rng(seed).integers(0, 256, (rng.randint(1, 99), rng.randint(1, 99), 3), np.uint8)
        orientation = rng.randint(1, 8)
        whole = Image.fromarray(upright(stored, orientation))
        box = random_box(rng, *whole.size)
        best, portable = np.full((2, box.out_height, box.out_width, 3), 7, np.uint8)
        _resample.resample((box, *whole.size, orientation, True), 1, stored, 0, 0, best)
        _resample.resample((box, *whole.size, orientation, True), 1, stored, 0, 0, portable, True)
        assert np.array_equal(best, portable)
        assert np.abs(best.astype(int) - np.asarray(rendered(whole, box))).max() <= 2


def test_the_resampler_refuses_to_leave_its_buffers():
    box = Box(0, 0, 10, 10, False, 4, 4, 0, 0, 4, 4)
    pixels, out = np.zeros((10, 10, 3), np.uint8), np.zeros((4, 4, 3), np.uint8)
    for wrong, source, left, target, message in [
        (box._replace(left=1), pixels, 0, out, "does not fit"),
        (box._replace(resized_width=0), pixels, 0, out, "does not fit"),
        (box, pixels[:9], 0, out, "do not cover"),
        (box, pixels, 1, out, "do not cover"),
        (box, pixels[0], 0, out, "shape"),
        (box, pixels, 0, out[:3], "size"),
    ]:
        with pytest.raises(ValueError, match=message):
            _resample.resample((wrong, 10, 10, 1, True), 1, source, left, 0, target)


@pytest.mark.parametrize(
    "crop", [image.random_resized_crop((20, 30), flip=True), image.center_crop(40, 32), image.resize((9, 7))]
)
def test_a_chunk_is_decoded_in_place_to_the_same_values(crop):
    fields = [saved(photo(name, (90, 70)), kind) for name in FILES for kind in ("JPEG", "PNG")]
    seeds, room = spread(0, np.arange(len(fields))), np.full((len(fields), *crop.size, 3), 7, np.uint8)
    values = crop.decode_all(fields, seeds, Limits(), lambda shape: room if shape == room.shape[1:] else None)
    for value, out, data, seed in zip(values, room, fields, seeds.tolist(), strict=True):
        assert value.data_ptr() == out.ctypes.data
        assert value.stride() == crop(data, seed).stride() == (1, crop.size[1] * 3, 3)
        assert torch.equal(value, crop(data, seed))


def test_a_shorter_side_needs_no_room_in_the_batch():
    fields = [saved(photo("coffee", size)) for size in [(60, 40), (40, 80)]]
    values = image.resize(20).decode_all(fields, spread(0, np.arange(2)), Limits(), None)
    assert [value.shape for value in values] == [(3, 20, 30), (3, 40, 20)]


def test_threads_do_not_share_buffers():
    fields, crop = [saved(photo(name)) for name in FILES] * 10, image.random_resized_crop(160)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(crop, fields, range(50)))
    assert all(map(torch.equal, together, map(crop, fields, range(50))))


def test_a_thin_strip_cannot_grow_past_the_pixel_limit():
    with pytest.raises(LimitError, match="image_pixels"):
        image.resize(256)(saved(Image.new("RGB", (60_000, 1))))


def test_decoders_are_values():
    crop = image.random_resized_crop(224, scale=[0.5, 1], flip=True)
    assert repr(crop) == (
        "RandomResizedCrop(size=(224, 224), scale=(0.5, 1.0), ratio=(0.75, 1.3333333333333333), "
        "flip=True, antialias=True)"
    )
    for decoder in (crop, image.center_crop(8), image.resize(8), image.tensor(), image.pil(None)):
        assert {pickle.loads(pickle.dumps(decoder))} == {decoder}


@pytest.mark.parametrize(
    "build",
    [
        lambda: image.resize(0),
        lambda: image.resize(2.5),
        lambda: image.resize((1, 2, 3)),
        lambda: image.center_crop("224"),
        lambda: image.center_crop(8, resize=-1),
        lambda: image.random_resized_crop(8, scale=0.5),
        lambda: image.random_resized_crop(8, scale=(1, 0.5)),
        lambda: image.random_resized_crop(8, ratio=(0, 1)),
        lambda: image.tensor("rgb8"),
    ],
)
def test_bad_arguments_fail_at_once(build):
    with pytest.raises(UsageError, match="must be"):
        build()


def test_building_a_decoder_imports_nothing_heavy():
    code = (
        "import sys, shardline.sources.image.encoding; from shardline.sources import image; image.resize(8);"
        "print([name for name in ('torch', 'PIL', 'simplejpeg') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
