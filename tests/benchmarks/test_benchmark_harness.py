"""The harness's own logic: wrong output is rejected, and figures mean what they say."""

import io
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from PIL import Image
from shardsets import make_shards
from sklearn.datasets import load_sample_image

sys.path.append(str(Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks import chart
from benchmarks.contenders import Job, crops
from benchmarks.data import photos
from benchmarks.data.dataset import Dataset, checksum, small_fields
from benchmarks.harness import checks, memory, results
from benchmarks.harness.environments import Environment
from benchmarks.harness.process import Failed, Process
from benchmarks.harness.race import require_ratio
from benchmarks.suites import discover, epochs, gpu, mixing

linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")
JOB = Job("train", Dataset(Path(), 1, 8, 0), batch=4)


def images(*labels, dtype=np.uint8, side=224):
    return np.zeros((len(labels), 3, side, side), dtype), labels


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([images(3, 1, 7, 5), images(2, 0, 6)], "7 samples came"),
        ([images(3, 1, 7, 5), images(2, 0, 6, 6)], "7 distinct"),
        ([images(0, 1, 2, 3), images(4, 5, 6, 7)], "not shuffled"),
        ([images(3, 1, 7, 5, 2, 0, 6, 4)], "batches hold"),
        ([images(3, 1, 7, 5, dtype=np.float32)], "float32"),
        ([images(3, 1, 7, 5, side=112)], "112"),
    ],
)
def test_wrong_batches_are_rejected(batches, message):
    assert checks.batches([images(3, 1, 7, 5), images(2, 0, 6, 4)], JOB) == {}
    with pytest.raises(checks.WrongOutput, match=message):
        checks.batches(batches, JOB)


@pytest.mark.slow
def test_a_loader_that_only_crops_does_not_pass_for_dino(tmp_path):
    files = [tmp_path / f"{name}.jpg" for name in ("china", "flower")]
    for file in files:
        Image.fromarray(load_sample_image(file.name)).resize((120, 90)).save(file)
    cropped, jittered, again = (
        {label: views[:1] for label, views in checks.augmented_by_pillow(recipe, files, 300).items()}
        for recipe in ("clip", "dino", "dino")
    )
    assert checks.augmentation(again, jittered, files) < 0.2
    with pytest.raises(checks.WrongOutput, match="not augmented"):
        checks.augmentation(cropped, jittered, files)


def test_small_samples_must_be_decoded():
    job = replace(JOB, recipe="small", batch=8)
    labels = [3, 1, 7, 5, 2, 0, 6, 4]
    metadata, texts = zip(*map(small_fields, labels))
    checks.batches([(metadata, texts, labels)], job)
    checks.batches([({name: [row[name] for row in metadata] for name in metadata[0]}, texts, labels)], job)
    with pytest.raises(checks.WrongOutput, match="json or txt"):
        checks.batches([(metadata, [text.encode() for text in texts], labels)], job)


def test_raw_samples_must_have_their_bytes():
    samples = [{"__key__": str(n), "txt": b"%d" % n} for n in range(3)]
    job = Job("raw", Dataset(Path(), 1, 3, sum(map(checksum, samples))))
    checks.raw_samples(samples[::-1], job)
    for wrong in (samples[:2], [*samples[:2], samples[0]], [*samples[:2], {"__key__": "2", "txt": b"3"}]):
        with pytest.raises(checks.WrongOutput):
            checks.raw_samples(wrong, job)


def test_pixels_are_compared_with_pillow(tmp_path):
    from benchmarks.contenders.transforms import by_pillow

    (file := tmp_path / "card.jpg").write_bytes(photos.calibration_card())
    right = by_pillow("evaluate", file.read_bytes()).numpy()
    assert checks.pixels({0: right}, [file]) == 0
    for wrong in (right[::-1], right[:, :, ::-1]):
        with pytest.raises(checks.WrongOutput, match="differ from Pillow"):
            checks.pixels({0: wrong}, [file])


def cards(box=crops.random_box, flips=0.5, resample=Image.Resampling.BILINEAR):
    card, rng = Image.open(io.BytesIO(photos.calibration_card())), random.Random(1)
    for _ in range(300):
        left, top, width, height = box(*card.size, rng)
        cut = np.asarray(card.crop((left, top, left + width, top + height)).resize((224, 224), resample))
        yield cut[None, :, :: -1 if rng.random() < flips else 1].transpose(0, 3, 1, 2), None


def test_the_reference_crops_are_those_of_torchvision():
    import torch
    from torchvision.transforms import RandomResizedCrop

    def box(width, height, _):
        image = torch.empty(0, height, width)
        top, left, down, across = RandomResizedCrop.get_params(image, crops.AREA, crops.ASPECT)
        return left, top, across, down

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = checks.read_cards(cards(box))
    checks.crop_statistics(found)
    assert len(found) == 300


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"box": lambda w, h, rng: crops.random_box(w * 3 // 4, h * 3 // 4, rng)}, "area"),
        ({"box": lambda w, h, rng: (0, 0, *crops.random_box(w, h, rng)[2:])}, "place"),
        ({"flips": 0}, "flipped"),
        ({"resample": Image.Resampling.NEAREST}, "antialias"),
    ],
)
def test_cheaper_crops_are_rejected(fault, message):
    with pytest.raises(checks.WrongOutput, match=message):
        checks.crop_statistics(checks.read_cards(cards(**fault)))


def race_table():
    table = results.Table("train", "Crop & flip", "samples/s", "webdataset")
    for name, values in {
        "shardline": [900, 300, 400],
        "webdataset": [100],
        "dali": [200],
        "entropy": [999],
    }.items():
        table.add(name, values)
    table.skip("spdl", "no wheel")
    return table


def test_targets_are_met_missed_or_not_measured():
    table = race_table()
    require_ratio(table, "shardline", "webdataset", 4)
    require_ratio(table, "shardline", "the fastest rival", 2.1)
    require_ratio(table, "shardline", "spdl", 1)
    assert [(v.value, v.met) for v in table.verdicts] == [(4, True), (2, False), (None, None)]
    assert all(part in table.render() for part in ("300-900", "MISSED", "not run", "no wheel"))


def test_results_accumulate_and_make_a_chart(tmp_path):
    path, conditions = tmp_path / "results.json", {"rounds": 3, "cores": 2, "cpu": "a CPU"}
    results.save(path, race_table(), conditions)
    results.save(path, results.Table("other", "Other", "s"), conditions)
    assert list(results.load(path)) == ["train", "other"]
    svg = ElementTree.fromstring(chart.draw(results.load(path)["train"]))
    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")[1:]]
    assert [width / widths[-1] for width in widths] == pytest.approx([4, 2, 1], rel=0.01)


def test_formulas():
    assert epochs.pauses([[0, 1, 2], [5, 6, 7], [8, 9, 10]]) == [3, 1]
    assert mixing.perfect(1000) == pytest.approx(1000 * (1 - 0.999**256), rel=0.001)


def test_every_suite_is_found_and_described():
    suites = discover()
    assert {"raw", "train", "network"} <= suites.keys()
    assert all(suite.__doc__ and callable(suite.run) for suite in suites.values())


@linux
def test_a_process_is_pinned_frozen_whole_and_cleaned_up():
    core = min(os.sched_getaffinity(0))
    with Process(Environment(), [core]) as process:
        assert process.call("os:sched_getaffinity", 0) == {core}
        process.call("os:posix_spawnp", "sleep", ["sleep", "100"], {}, setsid=True)
        process.freeze()
        family = process.family()
        assert len(family) == 2
        while any(member.status() != psutil.STATUS_STOPPED for member in family):
            time.sleep(0.01)
        process.thaw()
        with pytest.raises(Failed, match="ValueError"):
            process.call("math:sqrt", -1)
    assert family[1].pid not in [p.pid for p in psutil.wait_procs(family, 0.5)[1] if p.status() != "zombie"]
    with Process(Environment(), [core]) as process, pytest.raises(Failed, match="status 3"):
        process.call("os:_exit", 3)


@linux
def test_pages_that_a_fork_shares_count_once():
    script = "import os; held = b'x' * 100_000_000; "
    script += "print(os.fork() or os._exit(len(os.read(0, 1))), flush=True); os.wait()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        total, files = memory.measure([parent.pid, int(parent.stdout.readline())])
    assert 100 < total - files < 130
    assert 0 < files < 50


@pytest.mark.parametrize("on_device", [False, True])
def test_the_gpu_benchmark_runs_on_the_cpu_too(tmp_path, on_device):
    (path,) = make_shards(tmp_path, [8], images=True, index=False)
    Path(path).rename(tmp_path / "shard-0000.tar")
    job = replace(JOB, dataset=Dataset(tmp_path, 1, 8, 0))
    assert gpu.one_pass(job, "cpu", on_device)[0] > 0
    with pytest.raises(checks.WrongOutput, match="8 images, not 9"):
        gpu.one_pass(replace(job, dataset=Dataset(tmp_path, 1, 9, 0)), "cpu", on_device)
