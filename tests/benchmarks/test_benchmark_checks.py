"""The suites for replacing and for lanes accept shardline's real output, and reject wrong output."""

import io
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardline as sl

sys.path.append(str(Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks.data import photos
from benchmarks.harness.checks import WrongOutput
from benchmarks.suites import lanes, replacing


def test_one_photo_in_a_hundred_is_spoiled_in_one_of_two_ways():
    card = photos.calibration_card()
    bad = [content for number in range(400) if (content := photos.spoil(card, number)) != card]
    assert [card.startswith(content) for content in bad] == [True, False, True, False]
    for content in bad:
        with pytest.raises(OSError, match=r"truncated|cannot identify"):
            Image.open(io.BytesIO(content)).load()


def test_only_bad_samples_may_be_replaced():
    good = [number for number in range(100) if not photos.is_spoiled(number)]
    replacing.check([*good, 0], 100, spoiled=True)
    for wrong in (good, range(100), [*good[1:], 1, 1]):
        with pytest.raises(WrongOutput):
            replacing.check(wrong, 100, spoiled=True)


def packed(documents, weights):
    sources = {name: sl.dataset(rows) for name, rows in documents.items()}
    blocks = sl.mix(sources, weights, until="never").pack(lanes.LENGTH, eos=lanes.EOS).batched(lanes.BATCH)
    return np.array(next(iter(blocks))["input_ids"].tolist())[None]


def test_packed_blocks_must_hold_the_documents_by_their_weights():
    rng = random.Random(0)
    documents = {name: [list(rng.randbytes(rng.randint(20, 60))) for _ in range(50)] for name in lanes.WEIGHTS}
    right = packed(documents, lanes.WEIGHTS)
    lanes.check(right, documents)
    for place in (0, 1000, -1):
        wrong = right.copy()
        wrong[0, 3, place] = 999
        with pytest.raises(WrongOutput, match="kept document"):
            lanes.check(wrong, documents)
    with pytest.raises(WrongOutput, match="of the documents"):
        lanes.check(packed(documents, [1, 1]), documents)
