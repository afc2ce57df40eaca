"""What the tests of `fuse` share."""

import io
import random
import warnings

import numpy as np
import scipy.stats
import torch
from photos import opened, photo, saved
from PIL import Image

import shardline as sl


def wholly_fused(transform, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", sl.ShardlineWarning)
        return sl.image.fuse(transform, **options)


def explained(pipeline):
    pipeline.explain(text := io.StringIO())
    return " ".join(text.getvalue().split())


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def as_tensor(value):
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value)).transpose(2, 0, 1))
    return torch.as_tensor(value)


def original(transform, data, takes="pil"):
    """What the transform itself makes of a file."""
    picture = opened(data)
    return as_tensor(transform(picture if takes == "pil" else as_tensor(picture).contiguous()))


def mean_error(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return (ours.double() - theirs.double()).abs().mean().item()


SIDE = 32
_DRAWS = 1000


def _features(images):
    """Means by channel and by quadrant, spread, colourfulness and roughness, each with a little noise.

    The noise, of a grey level and a half, keeps a rounding difference in an outcome that recurs from counting.
    """
    images = torch.stack(images)
    level = 1 if images.dtype == torch.uint8 else float(images.float().std()) / 60
    x = images.float()
    quadrants = torch.nn.functional.adaptive_avg_pool2d(x.mean(1), 2).flatten(1)
    others = [
        x.std((1, 2, 3)),
        x.std(1).mean((1, 2)),
        x.diff(dim=2).abs().mean((1, 2, 3)),
        x.diff(dim=3).abs().mean((1, 2, 3)),
    ]
    others += [(x[:, a] - x[:, b]).mean((1, 2)) for a, b in ((0, 1), (1, 2))]
    features = torch.cat([x.mean((2, 3)), quadrants, torch.stack(others, 1)], 1)
    return features + 1.5 * level * torch.randn(features.shape)


def least_p_value(to_fuse, transform):
    data, fused = saved(photo("astronaut", (72, 56)), "PNG"), wholly_fused(to_fuse)
    picture = opened(data)
    seed_globals(0)
    theirs = [as_tensor(transform(picture)) for _ in range(_DRAWS)]
    ours = [fused(data, seed) for seed in range(_DRAWS)]
    assert (ours[0].shape, ours[0].dtype) == (theirs[0].shape, theirs[0].dtype)
    return scipy.stats.ks_2samp(_features(ours), _features(theirs)).pvalue.min()


def assert_same_distribution(transform):
    assert least_p_value(transform, transform) > 1e-4
