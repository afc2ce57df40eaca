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
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import LimitError, UsageError
from shardline.sources.hashing import spread, uniform
from shardline.sources.image import crops, operations, rendering
from shardline.sources.image.geometry import Box, upright
from shardline.sources.image.native import _transform
from shardline.sources.image.operations import Filter, Operation
from shardline.sources.image.options import ImageDecoder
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
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_big_photo_is_shrunk_by_libjpeg_within_the_error_budget(options, interpolation):
    big = Image.new("RGB", (2401, 1603))
    for number in range(25):
        big.paste(photo(list(FILES)[number % 4]), (number % 5 * 450, number // 5 * 300))
    data, shrinks = saved(big, quality=90, **options), set()
    whole = opened(data)
    for side in (24, 64, 224):
        crop = image.random_resized_crop(side, interpolation=interpolation)
        for seed in range(4):
            box = crop.box(*whole.size, seed)
            shrinks.add(rendering._draw([crops._view_of(crop)], *whole.size, seed)[0])
            assert difference(crop(data, seed), rendered(whole, box, interpolation)).mean() < 1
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
    (x, beyond), (y, below) = (sorted(rng.sample(range(side + 1), 2)) for side in resized)
    return Box(left, top, right - left, bottom - top, rng.random() < 0.5, *resized, x, y, beyond - x, below - y)


def cutting(left, top, width, height, whole):
    """A crop at a given place: the middle of an image that was padded to put it there."""
    right, below = whole[0] - left - width, whole[1] - top - height
    sides = max(right - left, 0), max(below - top, 0), max(left - right, 0), max(top - below, 0)
    return operations.sequence(operations.pad(*sides, operations.Border()), operations.window((height, width), None))


@pytest.mark.parametrize(("interpolation", "most"), [("nearest", 0), ("bilinear", 2), ("bicubic", 3)])
def test_any_box_in_any_orientation_matches_pillow(interpolation, most):
    rng = random.Random(0)
    for seed in range(400):
        # Mid greys: Pillow's passes come in the other order, and each clips what overshoots.
        stored = np.random.default_rng(seed).integers(50, 200, (rng.randint(1, 99), rng.randint(1, 99), 3), np.uint8)
        orientation = rng.randint(1, 8)
        whole = Image.fromarray(upright(stored, orientation))
        box = random_box(rng, *whole.size)
        first = cutting(*box[:4], whole.size)
        if seed % 2:  # Only so is the resize done on the stored pixels, in their orientation.
            first, box = operations.sequence(), box._replace(left=0, top=0, width=whole.width, height=whole.height)
        resize = operations.resize((box.resized_height, box.resized_width), Filter.named(interpolation))
        steps = [first, resize, cutting(*box[7:], box[5:7]), *[Operation("flip_x")] * box.flip]
        view, source = (
            rendering.View.of(operations.sequence(*steps)),
            rendering.Decoded(stored, *whole.size, orientation),
        )
        (ours,) = rendering.render_one(ImageDecoder(), [view], source, 0, Limits())
        assert difference(ours, rendered(whole, box, interpolation)).max() <= most, seed


def test_the_c_code_refuses_to_leave_its_buffers():
    program = operations.resize((4, 4), Filter.LINEAR).program()
    pixels, out = np.zeros((10, 10, 3), np.uint8), np.zeros((1, 4, 4, 3), np.uint8)

    def undone(source=pixels, target=out, seeds=bytes(8), program=program):
        return _transform.run(((program, 0, target, None),), ((source, 10, 10, 1, 1),), seeds, 1000, False)[0]

    assert not undone() and undone(source=pixels[:9]) and undone(target=np.zeros((1, 3, 4, 3), np.uint8))
    for wrong in [{"source": pixels[0]}, {"target": out[0]}, {"seeds": b""}, {"program": program[:-8]}]:
        with pytest.raises(ValueError):
            undone(**wrong)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("size", [(50, 70), (500, 700)])
def test_bicubic_is_torchs_with_and_without_antialiasing(size, antialias):
    data = saved(photo("china"))
    expected = torch.nn.functional.interpolate(
        image.tensor()(data)[None].float(), size, mode="bicubic", antialias=antialias
    )
    ours = image.resize(size, antialias, interpolation="bicubic")(data)
    assert (ours - expected[0].clamp(0, 255)).abs().mean() < 0.5


@pytest.mark.parametrize(
    "crop", [image.random_resized_crop((20, 30), flip=True), image.center_crop(40, 32), image.resize((9, 7))]
)
def test_a_chunk_is_decoded_in_place_to_the_same_values(crop):
    fields = [saved(photo(name, (90, 70)), kind) for name in FILES for kind in ("JPEG", "PNG")]
    seeds = spread(0, np.arange(len(fields)))
    values = crop.decode_all(fields, seeds, Limits(), Room())
    for row, (value, data, seed) in enumerate(zip(values, fields, seeds.tolist(), strict=True)):
        assert value.data_ptr() == values[0].data_ptr() + row * value.numel()
        assert value.stride() == crop(data, seed).stride() == (1, crop.size[1] * 3, 3)
        assert torch.equal(value, crop(data, seed))


def test_a_shorter_side_needs_no_room_in_the_batch():
    fields = [saved(photo("coffee", size)) for size in [(60, 40), (40, 80)]]
    values = image.resize(20).decode_all(fields, spread(0, np.arange(2)), Limits(), Room())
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
