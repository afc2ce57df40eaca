"""Joins on the shards and tables that the real img2dataset writes."""

import json
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from faulty_http import serve
from PIL import Image
from pyarrow import parquet

import shardline as sl

PYTHON = Path(__file__).parents[2] / ".tools/img2dataset/bin/python"
OFFLINE = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
URLS, SIZES = 90, [(48, 32), (32, 48), (40, 40)]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="make test-slow installs img2dataset")]


def is_good(number):
    """Of the others, some URLs give 404, and some a page that is no image."""
    return number % 7 != 3 and number % 11 != 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three indexed shards with their tables in "out", and the table of URLs that they were made from."""
    folder, rng = tmp_path_factory.mktemp("img2dataset"), random.Random(0)
    (site := folder / "site").mkdir()
    for number in range(URLS):
        if is_good(number):
            Image.new("RGB", rng.choice(SIZES), (2 * number,) * 3).save(site / f"{number}.jpg")
        elif number % 7 != 3:
            (site / f"{number}.jpg").write_text("<html>Gone</html>")
    with serve(site) as server:
        rows = [
            {"url": f"{server.url}/{n}.jpg", "text": f"grey {n}", "uid": rng.randbytes(16).hex(), "score": rng.random()}
            for n in range(URLS)
        ]
        parquet.write_table(pa.Table.from_pylist(rows), folder / "urls.parquet")
        options = {"url_list": "urls.parquet", "input_format": "parquet", "caption_col": "text", "thread_count": 8}
        options |= {"output_folder": "out", "output_format": "webdataset", "number_sample_per_shard": URLS // 3}
        options |= {"resize_mode": "no", "save_additional_columns": '["uid","score"]', "enable_wandb": False}
        command = [PYTHON.with_name("img2dataset"), *(f"--{name}={value}" for name, value in options.items())]
        subprocess.run(command, cwd=folder, env=os.environ | OFFLINE | {"no_proxy": "127.0.0.1"}, check=True)
    sl.build_index(f"{folder}/out/{{00000..00002}}.tar")
    return folder


@pytest.fixture(scope="module")
def truth(folder):
    """Each sample's own JSON, by key, as the standard library reads it."""
    found = {}
    for path in sorted(folder.glob("out/*.tar")):
        with tarfile.open(path) as tar:
            found |= {m.name[:-5]: json.load(tar.extractfile(m)) for m in tar if m.name.endswith(".json")}
    assert sorted(row["caption"] for row in found.values()) == sorted(f"grey {n}" for n in range(URLS) if is_good(n))
    return found


def shards(folder, **options):
    return sl.shards(f"{folder}/out/{{00000..00002}}.tar", seed=0, **options)


def tables(folder):
    return f"{folder}/out/{{00000..00002}}.parquet"


def test_each_sample_gets_its_own_row_and_failed_downloads_are_passed_over(folder, truth):
    statuses = [row["status"] for path in folder.glob("out/*.parquet") for row in parquet.read_table(path).to_pylist()]
    assert len(statuses) == URLS and set(statuses) == {"success", "failed_to_download", "failed_to_resize"}
    columns = ["caption", "uid", "score", "width", "height", "sha256", "status"]
    pipeline = shards(folder).join(tables(folder), columns=columns).shuffle(20)
    assert len(pipeline) == len(truth)
    came = sorted((sample["__key__"], *map(sample.get, columns)) for sample in pipeline)
    assert came == sorted((key, *map(row.get, columns)) for key, row in truth.items())


def test_the_table_of_urls_is_matched_by_uid(folder, truth, tmp_path):
    kept = sorted((key, row["caption"], row["score"]) for key, row in truth.items() if row["score"] > 0.5)
    for _ in ("aligned and stored", "read back"):
        joined = shards(folder).join(
            folder / "urls.parquet", on="uid", match="json.uid", columns=["text", "score"], stored=tmp_path / "stored"
        )
        pipeline = joined.where(lambda columns: columns["score"] > 0.5)
        assert len(pipeline) == len(kept) and (tmp_path / "stored").exists()
        assert sorted((sample["__key__"], sample["text"], sample["score"]) for sample in pipeline) == kept


@pytest.mark.parametrize("world_size", [1, 2])
def test_filtered_batches_of_one_width_are_counted(folder, truth, world_size):
    came, steps = [], set()
    for rank in range(world_size):
        joined = shards(folder, rank=rank, world_size=world_size).join(tables(folder), columns=["score", "width"])
        kept = joined.where(lambda columns: columns["score"] > 0.3).shuffle(20)
        pipeline = kept.batched_by("width", 4, decode=lambda width: {"jpg": sl.image.center_crop((32, width))})
        batches = list(pipeline)
        steps |= {len(batches), len(pipeline)}
        for batch in batches:
            for key, image, row in zip(batch["__key__"], batch["jpg"], map(truth.get, batch["__key__"]), strict=True):
                assert image.shape == (3, 32, row["width"])
                assert image.float().mean() == pytest.approx(2 * int(row["caption"].split()[1]), abs=0.9)
                came.append(key)
    assert len(steps) == 1
    assert sorted(came) == sorted(key for key, row in truth.items() if row["score"] > 0.3)
