"""Whether a contender did the work that it is timed on."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.contenders import AUGMENTED, DINO_VIEWS, RESIZE, SIDE, Job, crops
from benchmarks.data.dataset import checksum, small_fields
from benchmarks.data.photos import SHAPE

KEPT_IMAGES = 24
# Decoders upsample chroma differently, and loaders round sizes differently. The table shows the error.
PIXEL_TOLERANCE = 4.0
COMPARED = 768
# Other libraries' operations only resemble the recipes'. The table shows the distance.
AUGMENTATION_TOLERANCE = 0.1


class WrongOutput(Exception):
    """The output is not what the recipe asks for."""


def raw_samples(samples: Iterable[Mapping[str, Any]], job: Job) -> None:
    """Every sample, with the bytes that were written. Of a pass cut short, only the count is known."""
    sums = [checksum(sample) for sample in samples]
    if len(sums) != (job.take or job.dataset.count):
        raise WrongOutput(f"{len(sums)} samples came, of {job.take or job.dataset.count}")
    if not job.take and sum(sums) != job.dataset.checksum:
        raise WrongOutput("the samples' bytes are not those that were written")


def batches(loader: Iterable[Any], job: Job) -> dict[int, Any]:
    """Check a pass of batches. Returns, by label, a few evaluation images, or the features of augmented ones."""
    seen: list[int] = []
    kept: dict[int, Any] = {}
    sizes = []
    for *fields, column in loader:
        labels = [int(label) for label in column]
        seen += labels
        sizes.append(len(labels))
        if job.recipe == "small":
            _small(labels, *fields)
            continue
        views = _views(fields[0], len(labels), job.recipe)
        if job.recipe == "evaluate":
            kept |= {label: image.copy() for label, image in zip(labels, views[0]) if label < KEPT_IMAGES}
        elif job.recipe in AUGMENTED:
            kept |= {label: list(map(features, own)) for label, *own in zip(labels, *views) if label < COMPARED}
    if sorted(seen) != list(range(job.dataset.count)):
        raise WrongOutput(f"{len(seen)} samples came, {len(set(seen))} distinct, of {job.dataset.count}")
    if max(sizes) > job.batch or len(sizes) > len(seen) // job.batch + max(1, job.workers):
        raise WrongOutput(f"the batches hold {min(sizes)} to {max(sizes)} samples, not {job.batch}")
    if job.recipe != "evaluate" and np.mean(np.diff(np.array(seen)) == 1) > 0.5:
        raise WrongOutput("the samples are not shuffled")
    return kept


def _views(images: Any, count: int, recipe: str) -> list[Any]:
    views = [np.asarray(view) for view in (images if recipe == "dino" else [images])]
    sides = [view[0] for view in DINO_VIEWS] if recipe == "dino" else [SIDE]
    dtype = np.float32 if recipe.endswith("floats") else np.uint8
    if [(view.dtype, view.shape) for view in views] != [(dtype, (count, 3, side, side)) for side in sides]:
        raise WrongOutput(f"the images are {', '.join(f'{view.dtype} {view.shape}' for view in views)}")
    if dtype == np.float32 and not (-2.2 < views[0].min() < -1 and 1.5 < views[0].max() < 2.7):
        raise WrongOutput("the images are not normalised")
    return views


def features(image: Any) -> list[float]:
    """The brightness, contrast and colourfulness of an image (3, height, width)."""
    pixels = np.asarray(image)[:, ::3, ::3].astype(np.float32)
    return [float(pixels.mean()), float(pixels.mean(0).std()), float(pixels.std(0).mean())]


def augmented_by_pillow(recipe: str, files: Sequence[Path], count: int = COMPARED) -> dict[int, Any]:
    """What `batches` returns for the recipe's own transform."""
    from benchmarks.contenders.transforms import by_pillow

    made = (by_pillow(recipe, files[label % len(files)].read_bytes()) for label in range(count))
    return {label: list(map(features, own if recipe == "dino" else [own])) for label, own in enumerate(made)}


def _lead(first: Any, second: Any) -> float:
    """By how much one sample's distribution function exceeds another's, give or take a grey level and a half."""
    behind = np.searchsorted(np.sort(second), np.sort(first) + 1.5) / len(second)
    return float((np.arange(1, len(first) + 1) / len(first) - behind).max())


def augmentation(kept: Mapping[int, Any], expected: Mapping[int, Any], files: Sequence[Path]) -> float:
    """The Kolmogorov-Smirnov distance between how two loaders change the photos' features. The worst feature counts."""
    plain = []
    for label in kept:
        with Image.open(files[label % len(files)]) as photo:
            plain.append([features(np.asarray(photo.convert("RGB")).transpose(2, 0, 1))])
    sides = [np.abs(np.array([side[label] for label in kept]) - plain).reshape(-1, 3).T for side in (kept, expected)]
    distance = max(max(_lead(ours, theirs), _lead(theirs, ours)) for ours, theirs in zip(*sides))
    if distance > AUGMENTATION_TOLERANCE + 2.5 / np.sqrt(len(kept)):
        raise WrongOutput(f"the images are not augmented as the recipe's are (distance {distance:.2f})")
    return float(distance)


def _small(labels: list[int], metadata: Any, texts: Sequence[str]) -> None:
    if isinstance(metadata, Mapping):
        metadata = [{name: column[row] for name, column in metadata.items()} for row in range(len(labels))]
    if list(zip(metadata, texts)) != [small_fields(label) for label in labels]:
        raise WrongOutput("the json or txt fields are not those that were written")


def pixels(kept: Mapping[int, Any], files: Sequence[Path]) -> float:
    """The mean error of the evaluation recipe's images against Pillow's, out of 255."""
    errors = []
    for label, image in kept.items():
        with Image.open(files[label % len(files)]) as photo:
            width, height = (RESIZE * side // min(photo.size) for side in photo.size)
            resized = photo.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
        whole = np.asarray(resized, dtype=np.int16).transpose(2, 0, 1)
        # The centre of an odd margin may be rounded either way.
        corners = [(top + down, left + across) for down in (-1, 0, 1) for across in (-1, 0, 1)]
        errors.append(min(np.abs(image - whole[:, y : y + SIDE, x : x + SIDE]).mean() for y, x in corners))
    error = float(np.mean(errors))
    if not error <= PIXEL_TOLERANCE:
        raise WrongOutput(f"the pixels differ from Pillow's by {error:.1f} of 255 on average")
    return error


def read_cards(loader: Iterable[Any]) -> Any:
    """For each crop of the calibration card: width (negative if flipped), height, centre, stripes left."""
    rows = []
    ramp = np.arange(SIDE) - (SIDE - 1) / 2
    slope = ramp / (ramp @ ramp) * SIDE / 255
    for images, _ in loader:
        pixels = np.asarray(images)
        red, green = pixels[:, 0, ::16].mean(1), pixels[:, 1, :, ::16].mean(2)
        stripes = pixels[:, 2, SIDE // 2].std(1) / 64
        width, height = red @ slope * SHAPE[0], green @ slope * SHAPE[1]
        rows.append(np.stack([width, height, red.mean(1) / 255, green.mean(1) / 255, stripes], 1))
    return np.concatenate(rows)


def crop_statistics(cards: Any) -> None:
    """Crops follow torchvision's distribution, half are flipped, and shrinking antialiases."""
    signed, height, x, y, stripes = cards.T
    width = np.abs(signed)
    rng = random.Random(0)
    left, top, across, down = np.array([crops.random_box(*SHAPE, rng) for _ in range(20_000)]).T
    pairs = {
        "area": (width * height, across * down),
        "aspect": (width / np.maximum(height, 1), across / down),
        "horizontal place": (x, (left + across / 2) / SHAPE[0]),
        "vertical place": (y, (top + down / 2) / SHAPE[1]),
    }
    # Kolmogorov-Smirnov, with room for the error of reading a crop from its pixels.
    chance = 2.3 / np.sqrt(len(cards))
    for name, (found, expected) in pairs.items():
        shares = np.searchsorted(np.sort(expected), np.sort(found)) / len(expected)
        if (gap := np.abs(shares - np.linspace(0, 1, len(found))).max()) > chance + 0.03:
            raise WrongOutput(f"the crops' {name} is not distributed as torchvision's (distance {gap:.2f})")
    if abs((flipped := np.mean(signed < 0)) - 0.5) > chance:
        raise WrongOutput(f"{flipped:.0%} of the crops are flipped")
    if (left_over := np.median(stripes[width > 1.7 * SIDE])) > 0.25:
        raise WrongOutput(f"the resize does not antialias: {left_over:.0%} of the finest stripes remain")
