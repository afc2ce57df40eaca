"""Each operation is held to its original, with the same parameters, on Pillow's images and on tensors."""

import pytest
import torch
from fusing_kit import mean_error, original, wholly_fused
from photos import photo, saved
from torchvision import transforms as v1
from torchvision.models import ResNet50_Weights
from torchvision.transforms import InterpolationMode, v2

NEAREST, EXACT = InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT
BILINEAR, BICUBIC = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
FILES = [
    saved(photo("china", (224, 160)), "PNG"),
    saved(photo("astronaut", (33, 32)), "PNG"),
    saved(photo("flower", (97, 140))),
]
EITHER_API = pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
EITHER_INPUT = pytest.mark.parametrize("takes", ["pil", "tensor"])


def jitter(name, *values):
    return [("ColorJitter", {name: (value, value)}) for value in values]


EXACT_STEPS = [
    ("CenterCrop", {"size": (21, 30)}),
    ("CenterCrop", {"size": (151, 121)}),
    ("RandomHorizontalFlip", {"p": 1}),
    ("RandomVerticalFlip", {"p": 1}),
    ("RandomHorizontalFlip", {"p": 0}),
    ("Pad", {"padding": 3, "fill": 9}),
    ("Pad", {"padding": (3, 5), "fill": 200}),
    *[("Pad", {"padding": (1, 9, 20, 4), "padding_mode": mode}) for mode in ("edge", "reflect", "symmetric")],
    *[("Resize", {"size": size, "interpolation": how}) for how in (NEAREST, EXACT) for size in ((48, 70), 300)],
    ("RandomInvert", {"p": 1}),
    ("RandomEqualize", {"p": 1}),
    *[("RandomPosterize", {"bits": bits, "p": 1}) for bits in (1, 4, 8)],
    *[("RandomSolarize", {"threshold": threshold, "p": 1}) for threshold in (0, 128, 200.5)],
]
CLOSE_STEPS = [
    *[
        ("Resize", {"size": size, "interpolation": how, "antialias": antialias})
        for how in (BILINEAR, BICUBIC)
        for size, antialias in (((48, 70), True), (300, True), (24, False), ([60], False))
    ],
    ("Resize", {"size": 40, "max_size": 50}),
    ("RandomResizedCrop", {"size": (40, 50), "scale": (2, 3), "ratio": (1.1, 1.2), "interpolation": BICUBIC}),
    *jitter("brightness", 0, 0.63, 1.41),
    *jitter("contrast", 0.2, 1.37),
    *jitter("saturation", 0, 0.61, 1.9),
    *jitter("hue", -0.5, -0.07, 0.001, 0.1, 0.33),
    ("Grayscale", {}),
    ("Grayscale", {"num_output_channels": 3}),
    ("RandomGrayscale", {"p": 1}),
    ("RandomAutocontrast", {"p": 1}),
    *[("RandomAdjustSharpness", {"sharpness_factor": factor, "p": 1}) for factor in (0, 0.4, 1.9)],
    *[("GaussianBlur", {"kernel_size": size, "sigma": sigma}) for size, sigma in ((23, 0.1), (23, 2), ((3, 9), 1.3))],
    *[
        step
        for how in (NEAREST, BILINEAR, BICUBIC)
        for step in [
            ("RandomRotation", {"degrees": (17, 17), "interpolation": how, "fill": (120, 50, 200)}),
            ("RandomRotation", {"degrees": (-100, -100), "interpolation": how, "expand": True}),
            ("RandomRotation", {"degrees": (90, 90), "interpolation": how, "expand": True}),
            ("RandomRotation", {"degrees": (33, 33), "interpolation": how, "center": (5, 20), "fill": 255}),
            (
                "RandomAffine",
                {"degrees": (-21, -21), "scale": (0.7, 0.7), "shear": (9, 9, -14, -14), "interpolation": how},
            ),
            ("RandomAffine", {"degrees": 0, "scale": (1.31, 1.31), "center": (3, 9), "interpolation": how, "fill": 77}),
        ]
    ],
]


def errors(transform, takes="pil"):
    fused = wholly_fused(transform, takes=takes)
    return [mean_error(fused(data, 0), original(transform, data, takes)) for data in FILES]


@EITHER_API
@EITHER_INPUT
@pytest.mark.parametrize(("name", "options"), EXACT_STEPS, ids=str)
def test_a_step_without_arithmetic_gives_the_same_bytes(api, takes, name, options):
    assert max(errors(getattr(api, name)(**options), takes)) == 0


@pytest.mark.filterwarnings("ignore:Anti-alias")
@EITHER_API
@pytest.mark.parametrize(
    ("takes", "name", "options"),
    [
        (takes, name, options)
        for name, options in CLOSE_STEPS
        for takes in ("pil", "tensor")
        if not (
            takes == "tensor" and "degrees" in options and options["interpolation"] == BICUBIC
        )  # torchvision refuses
    ],
    ids=str,
)
def test_a_step_is_within_one_of_255(api, takes, name, options):
    if (api, takes, options.get("degrees")) == (v1, "tensor", (90, 90)):
        api = v2  # The first API adds an empty row and column to some quarter turns. Pillow and the second do not.
    assert max(errors(getattr(api, name)(**options), takes)) < 1


def nearest_errors(transform, takes, draws):
    """For a step with a few outcomes: how far each of ours is from one of theirs, and the reverse."""
    fused, data = wholly_fused(transform, takes=takes), FILES[2]
    torch.manual_seed(0)
    ours = torch.stack([fused(data, seed) for seed in range(draws)]).flatten(1).float()
    theirs = torch.stack([original(transform, data, takes) for _ in range(draws)]).flatten(1).float()
    distances = torch.cdist(ours, theirs, p=1) / ours.shape[1]
    return max(distances.min(0).values.max(), distances.min(1).values.max())


@pytest.mark.slow
@EITHER_API
@EITHER_INPUT
@pytest.mark.parametrize(
    ("magnitude", "how", "fill"), [(9, NEAREST, None), (23, BILINEAR, None), (17, BILINEAR, [9, 200, 99])]
)
def test_each_operation_of_rand_augment(api, takes, magnitude, how, fill):
    assert nearest_errors(api.RandAugment(1, magnitude, interpolation=how, fill=fill), takes, 220) < 1


@pytest.mark.slow
@EITHER_API
@EITHER_INPUT
def test_each_operation_of_trivial_augment(api, takes):
    assert nearest_errors(api.TrivialAugmentWide(num_magnitude_bins=2, interpolation=BILINEAR), takes, 450) < 1


@pytest.mark.slow
@EITHER_API
@pytest.mark.parametrize("policy", list(v1.AutoAugmentPolicy))
def test_each_operation_of_auto_augment(api, policy):
    transform = api.AutoAugment(policy, interpolation=BILINEAR)
    attribute = "_policies" if api is v2 else "policies"
    levels = {name: level for pair in getattr(transform, attribute) for name, _, level in pair}
    setattr(transform, attribute, [((name, 1.0, level), ("Invert", 0.0, None)) for name, level in levels.items()])
    assert nearest_errors(transform, "pil", 220) < 1


@EITHER_API
def test_each_place_of_a_padded_random_crop(api):
    small = api.Resize((5, 6), NEAREST)
    for options in ({"padding": (1, 0, 0, 2), "fill": 7}, {"pad_if_needed": True, "padding_mode": "edge"}):
        assert nearest_errors(api.Compose([small, api.RandomCrop((6, 5), **options)]), "pil", 100) == 0


@EITHER_API
def test_successive_changes_of_value_compose_exactly(api):
    steps = [api.RandomSolarize(99, 1), api.RandomPosterize(5, 1), api.RandomEqualize(1), api.RandomInvert(1)]
    steps += [api.ColorJitter(brightness=(0.5, 0.5)), api.RandomAutocontrast(1), api.ColorJitter(contrast=(1.5, 1.5))]
    assert max(errors(api.Compose([*steps, api.Pad(2, 50), api.RandomInvert(1), api.CenterCrop(30)]))) == 0


NORMALIZE = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
CLOSINGS = [
    [v1.ToTensor()],
    [v1.PILToTensor()],
    [v1.ToTensor(), v1.Normalize(**NORMALIZE), v1.Normalize(0.5, 2)],
    [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(**NORMALIZE, inplace=True)],
    [v1.Grayscale(), v1.ToTensor(), v1.Normalize((0.13,), (0.3,))],
    [v1.ToTensor(), v1.Pad(2), v1.Normalize(**NORMALIZE), v1.RandomHorizontalFlip(1), v1.Resize(50, NEAREST)],
    [v2.ToImage()],
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORMALIZE)],
    [v2.RGB(), v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.ToDtype(torch.float32), v2.ToPureTensor()],
    [v2.PILToTensor(), v2.ToPILImage(), v2.Identity()],
]


@pytest.mark.parametrize("steps", CLOSINGS, ids=lambda steps: "-".join(type(step).__name__ for step in steps))
def test_the_closing_steps_give_the_same_type_and_values(steps):
    transform = v2.Compose(steps)
    ours, theirs = wholly_fused(transform)(FILES[0], 0), original(transform, FILES[0])
    assert type(ours) is type(theirs) and mean_error(ours, theirs) < 1e-6
    assert ours.is_contiguous() or ours.dtype == torch.uint8


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(40, antialias=False), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORMALIZE)],
        [v1.ToPILImage(), v1.Resize(40), v1.ToTensor()],
        [v1.Resize(40, antialias=False), v1.ConvertImageDtype(torch.float32)],
    ],
)
def test_a_transform_that_makes_no_tensor_is_given_one(steps):
    transform = v1.Compose(steps)
    assert mean_error(wholly_fused(transform)(FILES[0], 0), original(transform, FILES[0], "tensor")) < 1 / 255 / 0.25


def test_the_preset_of_a_pretrained_classifier():
    assert max(errors(ResNet50_Weights.DEFAULT.transforms())) * 0.225 * 255 < 1
