"""A whole recipe gives its original's distribution, by Kolmogorov-Smirnov tests on features of the outputs."""

import pytest
import torch
from fusing_kit import SIDE, assert_same_distribution, least_p_value
from torchvision import transforms as v1
from torchvision.transforms import v2

pytestmark = pytest.mark.slow
BICUBIC = v1.InterpolationMode.BICUBIC
NORMALIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def dino(api, scale=(0.4, 1), jitter=0.8, grey=0.2, solarize=0.2, hue=0.1):
    return api.Compose(
        [
            api.RandomResizedCrop(SIDE, scale, interpolation=BICUBIC),
            api.RandomHorizontalFlip(),
            api.RandomApply([api.ColorJitter(0.4, 0.4, 0.2, hue)], jitter),
            api.RandomGrayscale(grey),
            api.RandomApply([api.GaussianBlur(9)], 0.5),
            api.RandomSolarize(128, solarize),
            v1.ToTensor(),
            api.Normalize(*NORMALIZE),
        ]
    )


RECIPES = {
    "dino": dino,
    "rand augment": lambda api: api.Compose([api.RandomResizedCrop(SIDE), api.RandAugment(3, 15)]),
    "trivial augment": lambda api: api.Compose([api.Resize((SIDE, SIDE)), api.TrivialAugmentWide()]),
    "auto augment": lambda api: api.Compose([api.Resize(SIDE + 5), api.RandomCrop(SIDE, 4), api.AutoAugment()]),
    "affine": lambda api: api.Compose(
        [
            api.CenterCrop((SIDE, SIDE + 9)),
            api.RandomAffine(30, (0.1, 0.3), (0.6, 1.2), (-9, 20, -5, 5)),
            api.RandomVerticalFlip(0.2),
        ]
    ),
    "choice": lambda api: api.Compose(
        [
            api.RandomChoice([api.RandomCrop(SIDE), api.Resize((SIDE, SIDE))], p=[1, 3]),
            api.RandomOrder([api.RandomInvert(0.7), api.RandomRotation(40), api.ColorJitter(brightness=(0.2, 0.6))]),
        ]
    ),
    "erasing bytes": lambda api: api.Compose(
        [api.CenterCrop(SIDE), api.PILToTensor(), api.RandomErasing(0.7, value=(250, 0, 9))]
    ),
    "erasing before normalising": lambda api: api.Compose(
        [
            api.CenterCrop(SIDE),
            v1.ToTensor(),
            api.RandomErasing(0.8, ratio=(0.2, 1), value="random"),
            api.Normalize(*NORMALIZE),
        ]
    ),
    "on tensors": lambda api: api.Compose(
        [
            api.PILToTensor(),
            api.RandomResizedCrop(SIDE),
            api.ColorJitter(0.3, 0.3, 0.3, 0.2),
            api.ConvertImageDtype(torch.float32),
        ]
    ),
}


@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_has_its_originals_distribution(recipe, api):
    assert_same_distribution(RECIPES[recipe](api))


@pytest.mark.parametrize(
    "change", [{"scale": (0.2, 1)}, {"jitter": 0.3}, {"grey": 0.35}, {"solarize": 0.05}, {"hue": 0.2}], ids=str
)
def test_the_test_notices_another_parameter(change):
    assert least_p_value(dino(v1, **change), dino(v1)) < 1e-4
