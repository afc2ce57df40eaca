"""What timm's `create_transform` and open_clip's `image_transform` return is fused whole."""

import importlib
import random

import pytest
import torch
from fusing_kit import SIDE, assert_same_distribution, mean_error, original, seed_globals, wholly_fused
from photos import photo, saved
from PIL import Image

import shardline as sl

pytestmark = pytest.mark.trainers
FILES = [saved(photo("china", (224, 160)), "PNG"), saved(photo("flower", (97, 140)))]


@pytest.fixture
def timm():
    return importlib.import_module("timm.data")


@pytest.fixture
def open_clip():
    return importlib.import_module("open_clip")


@pytest.mark.parametrize("magnitude", [3.3, 10])
@pytest.mark.parametrize("how", [Image.NEAREST, Image.BILINEAR, Image.BICUBIC])
def test_each_of_timms_operations(timm, magnitude, how):
    settings = {"translate_const": 40, "img_mean": (124, 116, 104), "interpolation": how}
    for name in timm.auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}:
        operation = timm.auto_augment.AugmentOp(name, 1.0, magnitude, settings)
        fused = wholly_fused(operation)
        for data in FILES:
            seed_globals(0)
            theirs = [original(operation, data) for _ in range(6)]  # Either sign.
            errors = torch.tensor([[mean_error(fused(data, seed), each) for each in theirs] for seed in range(6)])
            assert max(errors.min(0).values.max(), errors.min(1).values.max()) < 1, name


@pytest.mark.parametrize(
    "options",
    [
        {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"},
        {"auto_augment": "rand-m7-mstd101-n3-p0.8-tweights", "interpolation": "random", "use_prefetcher": True},
        {"auto_augment": "rand-m12-mmax15-mstd3", "vflip": 0.3, "normalize": False},
        {"auto_augment": "3a", "color_jitter": 0.3},
        {"auto_augment": "original-mstd0.5", "re_prob": 0.9, "re_mode": "rand", "re_count": 3},
        {"auto_augment": "v0", "re_prob": 0.5},
        {"train_crop_mode": "rkrc", "color_jitter_prob": 0.5, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.4},
        {"train_crop_mode": "rkrr", "color_jitter": None},
    ],
    ids=str,
)
def test_timms_training_transforms(timm, options):
    assert_same_distribution(timm.create_transform(SIDE, is_training=True, **options))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [64, (3, 48, 80)])
def test_timms_evaluation_transforms(timm, crop_mode, size):
    transform = timm.create_transform(size, crop_mode=crop_mode, interpolation="bicubic")
    assert all(mean_error(wholly_fused(transform)(data), original(transform, data)) * 0.225 * 255 < 1 for data in FILES)


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"color_jitter": (0.3, 0.3, 0.3, 0.1), "color_jitter_prob": 0.8, "gray_scale_prob": 0.2},
        {"use_timm": True},
    ],
)
def test_open_clips_training_transforms(open_clip, settings):
    assert_same_distribution(open_clip.image_transform(SIDE, True, aug_cfg=settings))


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("size", [64, (48, 80)])
def test_open_clips_evaluation_transforms(open_clip, mode, size):
    transform = open_clip.image_transform(size, False, resize_mode=mode, fill_color=99)
    assert all(mean_error(wholly_fused(transform)(data), original(transform, data)) * 0.27 * 255 < 1 for data in FILES)


def test_reading_a_transform_leaves_the_global_generator_alone(timm):
    transform, before = timm.create_transform(SIDE, is_training=True, auto_augment="rand-m9"), random.getstate()
    wholly_fused(transform)
    assert random.getstate() == before


def test_augmix_and_other_magnitudes_run_as_they_are(timm):
    with pytest.warns(sl.ShardlineWarning, match="AugMixAugment"):
        fused = sl.image.fuse(timm.create_transform(SIDE, is_training=True, auto_augment="augmix-m3"))
    assert fused(FILES[1], 0).shape == (3, SIDE, SIDE)
    operation = timm.auto_augment.AugmentOp("Rotate")
    operation.level_fn = lambda level, settings: (level * 4,)
    operation.level_fn.__module__, operation.level_fn.__qualname__ = "timm.data", "_rotate_level_to_arg"
    with pytest.warns(sl.ShardlineWarning, match="magnitudes are not those"):
        sl.image.fuse(operation)


def test_a_config_builds_theirs(timm, open_clip):
    own = {"input_size": [3, SIDE, SIDE], "is_training": True, "auto_augment": "rand-m9", "scale": [0.5, 1]}
    views = [{"timm": own}, {"open_clip": {"image_size": SIDE, "is_train": True, "aug_cfg": {"scale": [0.4, 1]}}}]
    config = {"dataset": "samples", "stages": [{"decode": {"png": {"image.fuse": views}}}]}
    (built,) = sl.from_config(config, allow={"samples": [{"png": FILES[0]}]})
    originals = [timm.create_transform(**own), open_clip.image_transform(SIDE, True, aug_cfg={"scale": (0.4, 1)})]
    (written,) = sl.dataset([{"png": FILES[0]}]).decode(png=wholly_fused(originals))
    assert all(map(torch.equal, built["png"], written["png"]))
