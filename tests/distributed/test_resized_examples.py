"""The examples of dirty shards and of a packed mixture: killed on two ranks, they go on with three."""

import gzip
import json
import math
import os
import random
import runpy
import signal
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
from launching import EXAMPLES, environment, reports, run, started, torchrun
from shardsets import jpeg, write_tar

import shardline as sl

pytestmark = pytest.mark.slow

WATCHED = Path(__file__).with_name("resized_watched.py")
SAVED_AT, KILLED_AT, END = 5, 7, 256


def killed_and_resumed(example, folder, before, after):
    """The batches of all ranks up to the checkpoint, and those after the resume."""
    command = [*torchrun(2), WATCHED, example, "killed", KILLED_AT, f"--save-every={SAVED_AT}", *before]
    with started(command, folder) as (launcher, output):
        while len(pids := reports(folder).get("pid", [])) < 2:
            assert launcher.poll() is None, output.read_text()[-6000:]
            time.sleep(0.1)
        for pid in (launcher.pid, *pids):
            os.kill(pid, signal.SIGKILL)
    run([*torchrun(3), WATCHED, example, "resumed", -1, *after], folder)
    killed, resumed = (reports(folder)[name] for name in ("killed", "resumed"))
    assert [batch["rank"] for batch in killed] == [0] * KILLED_AT + [1] * KILLED_AT
    assert [batch["rank"] for batch in resumed] == sorted([0, 1, 2] * (len(resumed) // 3))
    assert all(math.isfinite(batch["loss"]) for batch in killed + resumed)
    return killed[:SAVED_AT] + killed[KILLED_AT:][:SAVED_AT], resumed


def dirty_shards(folder):
    """Returns the keys of the good samples."""
    damaged = {3: b"no image", 8: jpeg(0)[:200], 9: b"", 15: jpeg(0)[:-300]}
    paths = []
    for shard, numbers in enumerate([range(40), range(40, 51), range(51, 113)]):
        members = []
        for number in numbers:
            members += [(f"{number}.jpg", damaged.get(number % 23, jpeg(number))), (f"{number}.txt", b"No %d" % number)]
        write_tar(path := folder / f"s-{shard}.tar", members)
        paths.append(str(path))
    sl.build_index(paths)
    return [str(number) for number in range(113) if number % 23 not in damaged]


def test_every_good_pair_is_trained_on_once(tmp_path):
    good, options = dirty_shards(tmp_path), ["s-{0..2}.tar", "--epochs=1", "--batch-size=4", "--image-size=16"]
    before, after = killed_and_resumed("train_dirty_clip", tmp_path, options, options)
    rows = [row for batch in before + after for row in zip(batch["__key__"], batch["__pad__"], strict=True)]
    assert sorted(key for key, repeat in rows if not repeat) == sorted(good)
    assert {len(batch["__key__"]) for batch in before + after} == {4}
    assert all(any(any(batch["__pad__"]) for batch in part) for part in (before, after))
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == SAVED_AT + len(after) // 3


def corpus(folder):
    """Two sources, one of them compressed. Returns the texts of each."""
    draw, texts = random.Random(0), {"web": [], "code": []}
    for name, letters, sizes in [("web", "abcdefgh ", [50, 9, 70]), ("code", "(){};=", [45, 20])]:
        for file, size in enumerate(sizes):
            some = ["".join(draw.choices(letters, k=draw.randint(5, 90))) for _ in range(size)]
            lines = "".join(json.dumps({"text": text}) + "\n" for text in some).encode()
            if name == "web":
                (folder / f"web-{file}.jsonl.gz").write_bytes(gzip.compress(lines))
            else:
                (folder / f"code-{file}.jsonl").write_bytes(lines)
            texts[name] += some
    return texts


def pieces(batches):
    """For each document, the runs of its tokens that the blocks hold."""
    found = {}
    for batch in (batch for batch in batches if not batch["__pad__"]):
        for ids, mask, names in zip(batch["input_ids"], batch["attention_mask"], batch["__documents__"], strict=True):
            text = "".join(chr(token) for token, real in zip(ids, mask) if real)
            runs = [run for run in text.replace(chr(END), chr(END) + "\n").split("\n") if run]
            for name, piece in zip(names, runs, strict=True):
                found.setdefault(tuple(name), []).append(piece)
    return found


def test_every_token_of_the_mixture_is_trained_on_once(tmp_path):
    kept = {name: [text + chr(END) for text in texts if len(text) >= 20] for name, texts in corpus(tmp_path).items()}
    options = ["--source", "web", "web-*.jsonl.gz", 3, "--source", "code", "code-*.jsonl", 1, "--length=32"]
    options += ["--lanes=6"]
    before, after = killed_and_resumed(
        "train_packed_mixture", tmp_path, [*options, "--batch-size=6"], [*options, "--batch-size=4"]
    )
    # A document stays in one lane, and so on one rank of each run: its pieces are in order.
    assert Counter(map("".join, pieces(before + after).values())) == Counter(kept["web"] + kept["code"])
    assert pieces(before).keys() & pieces(after).keys(), "The checkpoint should fall inside some document."
    for name, texts in kept.items():
        assert f"{name}: {sum(map(len, texts))} tokens" in (tmp_path / "output.txt").read_text()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{SAVED_AT + len(after) // 3:09}"]
    # An untrained model begins near log(257), which is 5.5.
    assert fmean(batch["loss"] for batch in after[:: len(after) // 3]) < 4.5 < before[0]["loss"]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", environment()["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    torch.manual_seed(0)
    yield
    dist.destroy_process_group()


def test_the_contrastive_loss_leaves_out_the_repeats(one_rank):
    script = runpy.run_path(str(EXAMPLES / "train_dirty_clip.py"))
    model, loss_of, repeats = script["Model"](), script["loss_of"], torch.tensor([False, True, False, False, True])
    batch = {"jpg": torch.randn(5, 3, 16, 16), "tokens": torch.randint(256, (5, 64)), "__pad__": repeats}
    without = loss_of(model, {name: rows[~repeats] for name, rows in batch.items()}).item()
    assert loss_of(model, batch).item() == pytest.approx(without, rel=1e-4)
    assert loss_of(model, batch | {"__pad__": repeats & False}).item() != pytest.approx(without, rel=1e-2)
    assert loss_of(model, batch | {"__pad__": repeats | True}).item() == 0


def test_a_repeated_batch_of_blocks_adds_no_loss(one_rank):
    script = runpy.run_path(str(EXAMPLES / "train_packed_mixture.py"))
    batch = next(iter(sl.mock([5, 6, 7], 4).pack(8, boundaries=True).batched(2)))
    losses = [script["loss_of"](script["Model"](8), batch | {"__pad__": repeat}).item() for repeat in (False, True)]
    assert losses[0] > losses[1] == 0
