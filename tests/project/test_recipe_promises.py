"""The README's table of recipes says of each what its `explain()` does."""

import io
import json
import re
import runpy
from pathlib import Path

import pytest
from shardsets import jpeg

import shardline as sl

ROOT = Path(__file__).resolve().parents[2]
COLUMNS = ["comes exactly once", "length is known", "take the same steps", "dealt to another world size"]
RECIPES = (ROOT / "README.md").read_text().split("### Recipes")[1].split("###")[0]
ROWS = {
    name: (ROOT / path, rest) for name, path, rest in re.findall(r"^\| \[(.+?)\]\((.+?)\).*? \| (.*)", RECIPES, re.M)
}


def from_page(page):
    with sl.ShardWriter("data/train-%04d.tar", max_count=65) as writer:
        for number in range(259):
            writer.write({"__key__": str(number), "jpg": jpeg(number), "cls": 0, "txt": "a photo"})
    names = {}
    exec(re.search(r"```python\n(.*?^train = \(.*?^\))", page.read_text(), re.DOTALL | re.MULTILINE)[1], names)
    return names["train"]


def pretraining(example):
    Path("web.jsonl").write_text('{"text": "A document that is long enough."}\n' * 100)
    return example["make_pipeline"](example["parse"](["--source", "web", "web.jsonl", "1"]), "cpu")


def fine_tuning(example):
    tokenizer = example["train_tokenizer"](chats := example["make_chats"](100))
    return example["make_batches"](*example["write_shards"](".", chats, tokenizer), tokenizer, 128, 4)


def robotics(example):
    kit = runpy.run_path(str(ROOT / "tests/inputs/test_input_lerobot.py"))
    data, video = kit["write_v2"](Path("robot"))
    info = {"codebase_version": "v2.1", "fps": kit["FPS"], "total_episodes": 5, "chunks_size": kit["CHUNK"]}
    info |= {"data_path": data, "video_path": video, "features": {name: {"dtype": "video"} for name in kit["CAMERAS"]}}
    Path("robot/meta").mkdir()
    Path("robot/meta/info.json").write_text(json.dumps(info))
    return example["make_windows"]("robot").batched(64).parallel()


EXAMPLES = {
    "Pretraining": pretraining,
    "Fine-tuning": fine_tuning,
    "Speech": lambda example: example["make_batches"](*example["make_shards"](".", 30), 400),
    "Video": lambda example: example["make_batches"](example["make_shards"](".", 8), 16, 2),
    "Robotics": robotics,
}


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.trainers) for name in ["Classification", "Image-text"]),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ["Self-supervised", *EXAMPLES]),
    ],
)
def test_a_recipe_keeps_the_promises_of_its_row(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, cells = ROWS[name]
    pipeline = EXAMPLES[name](runpy.run_path(str(path))) if name in EXAMPLES else from_page(path)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    pipeline.explain(plan := io.StringIO())
    assert plan.getvalue().startswith("World size 3")
    kept = [re.search(rf"^  (yes|no) .*{promise}", plan.getvalue(), re.MULTILINE)[1] for promise in COLUMNS]
    assert [re.match(r"\w+", cell)[0] for cell in cells.split(" | ")[:4]] == kept
