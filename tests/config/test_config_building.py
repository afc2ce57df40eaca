import json
import os
import pickle
import sys
import traceback
from typing import Any

import numpy as np
import pytest
import torch

import shardline as sl
from shardline.config import signatures


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configured")
    for name, count in (("a", 48), ("b", 16)):
        with sl.ShardWriter(str(folder / f"{name}-%d.tar"), max_count=8) as writer:
            for n in range(count):
                pixels = np.random.default_rng(n).integers(0, 255, (24, 32, 3), np.uint8)
                writer.write({"__key__": f"{name}{n:03d}", "jpg": pixels, "cls": n})
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": "ab" * n}) + "\n" for n in range(1, 9)))
    return folder


@pytest.fixture
def urls(folder):
    return str(folder / "a-{0..5}.tar")


def keys(pipeline):
    return [sample["__key__"] for sample in pipeline]


def refused(config, *overrides, **keywords):
    with pytest.raises(sl.UsageError) as caught:
        sl.from_config(config, overrides, **keywords)
    return str(caught.value)


YAML = """
version: 1
shards: a-{0..5}.tar
seed: 3
global_batch_size: 16
stages:
  - shuffle: 1e1
  - decode:
      jpg: {image.random_resized_crop: {size: 8, flip: yes, antialias: off}}
  - to_tuple: [jpg, cls]
  - to_device: cpu
    normalize: imagenet
    dtype: float16
"""
TOML = """
shards = "a-{0..5}.tar"
seed = 3
global_batch_size = 16
[[stages]]
shuffle = 10
[[stages]]
decode.jpg."image.random_resized_crop" = {size = 8, flip = true, antialias = false}
[[stages]]
to_tuple = ["jpg", "cls"]
[[stages]]
to_device = {device = "cpu", normalize = "imagenet", dtype = "float16"}
"""
JSON = """{"shards": "a-{0..5}.tar", "seed": 3, "global_batch_size": 16, "stages": [{"shuffle": 10},
 {"decode": {"jpg": {"image.random_resized_crop": {"size": 8, "flip": true, "antialias": false}}}},
 {"to_tuple": ["jpg", "cls"]}, "batched", {"dtype": "float16", "normalize": "imagenet", "to_device": "cpu"}]}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("toml", TOML), ("json", JSON)])
def test_a_file_gives_the_batches_of_the_same_calls(folder, urls, suffix, text, encoding):
    (path := folder / f"recipe.{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    crop = sl.image.random_resized_crop(8, flip=True, antialias=False)
    written = sl.shards(urls, seed=3).shuffle(10).decode(jpg=crop).to_tuple("jpg", "cls").batched(16)
    expected = list(written.to_device("cpu", normalize="imagenet", dtype=torch.float16))
    assert len(expected) == 3
    torch.testing.assert_close(list(sl.from_config(path)), expected, rtol=0, atol=0)


def test_weighted_datasets_in_both_modes(folder, urls):
    other = str(folder / "b-{0..1}.tar")
    config = {
        "datasets": {"a": {"shards": urls, "weight": 1}, "b": {"shards": other, "weight": 3}},
        "seed": 5,
        "mix": {"until": "first", "tag": "source"},
    }
    sources = {"a": sl.shards(urls, seed=5).shuffle(5000), "b": sl.shards(other, seed=5).shuffle(5000)}
    expected = list(sl.mix(sources, [1, 3], until="first", tag="source", seed=5))
    assert list(sl.from_config(config, mode="train")) == expected
    assert keys(sl.from_config(config, ["mode=evaluate"])) == keys(sl.shards(urls)) + keys(sl.shards(other))


def test_a_mode_has_its_own_section_and_side(urls):
    config = {
        "shards": urls,
        "mode": "train",
        "stages": [{"split": 0.25}, {"shuffle": 9}, {"batched": 7, "drop_last": True}],
        "evaluate": {"fields": ["cls"]},
    }
    train, held = sl.shards(urls).split(0.25)
    assert keys(sl.from_config(config)) == keys(train.shuffle(9).batched(7, drop_last=True))
    batches = list(sl.from_config(config, ["mode=evaluate"]))
    assert keys(batches) == keys(held.batched(7))
    assert "jpg" not in batches[0]
    assert "mode=train or" in refused(config, "~mode")


def test_other_sources_and_stages_need_no_list_of_their_own(folder):
    (path := folder / "text.yml").write_text(
        "jsonl: text.jsonl\nseed: 1\nstages:\n- tokenize: letters\n- pack: 8\n  eos: 0\n- bucket: {max_tokens: 16}\n"
    )
    built = sl.from_config(path, allow={"letters": lambda text: list(text.encode())})
    tokens = torch.cat([batch["input_ids"].flatten() for batch in built])
    assert (tokens == ord("a")).sum() == 36
    shuffled = list(sl.from_config({"dataset": "mine", "mode": "train"}, allow={"mine": range(30)}))
    assert shuffled == list(sl.dataset(range(30), shuffle=True))


def test_no_path_or_function_escapes_its_checks_for_want_of_a_type():
    functions = [*map(signatures.builder, signatures.source_names()), *signatures.stages().values()]
    for function in functions:
        for name, parameter in signatures.parameters(function).items():
            written = str(function.__annotations__.get(name, "Any"))
            assert parameter.annotation is not Any or "Any" in written, f"{function.__name__}({name})"


def test_the_global_batch_is_divided(urls, monkeypatch):
    config = {"shards": urls, "global_batch_size": 12}
    early = sl.from_config(config)
    next(iter(early))
    state = early.state_dict()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    late = sl.from_config(config)
    assert [len(batch["cls"]) for batch in pickle.loads(pickle.dumps(late))] == [4] * 4
    late.load_state_dict(state)
    assert [len(batch["cls"]) for batch in late] == [4] * 3
    assert "does not divide among 3 ranks. Use 9 or 12" in refused(config, "global_batch_size=10")
    with pytest.raises(sl.UsageError, match="divided for a world size of 1, and now it is 3"):
        list(early)
    assert "sets the size" in refused(config, "stages=[{batched: 3}]")
    assert "batch the batches" in refused({"datasets": [urls, urls], "mix": {"batched": 2}, "global_batch_size": 3})


def test_overrides(urls):
    config = {"shards": urls, "stages": [{"shuffle": 5}, "decode", {"batched": 4}, {"parallel": {"workers": 2}}]}
    before = json.dumps(config)
    changes = ["seed=007", "stages.0.shuffle=1e2", "stages.batched.drop_last=on", "--stages[batched].size=5"]
    changes += ["stages.decode.jpg.[image.resize]=8", "stages.parallel.workers=1", "stages.+={slice: [1, 3]}"]
    changes += ["transport.timeout=2.5", "fields=[jpg, cls]"]
    source = sl.shards(urls, seed=7, fields=["jpg", "cls"]).shuffle(100).decode(jpg=sl.image.resize(8))
    built = sl.from_config(config, changes)
    assert repr(built) == repr(source.batched(5, drop_last=True).parallel(1).slice(1, 3))
    assert built.stages[0].transport.timeout == 2.5
    assert json.dumps(config) == before
    assert "Parallel" not in repr(sl.from_config(config, ["~stages.parallel"]))
    assert "Shuffle(9)" in repr(sl.from_config(config, {"stages.shuffle": 9}))
    assert "Did you mean 'shuffle'" in refused(config, "stages.shufle=1")
    assert "has 4 entries" in refused(config, "stages.4=decode")
    assert "has no =" in refused(config, "seed")


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"shard": "a"}, "shards"),
        ({"shards": "a", "global-batchsize": 1}, "global_batch_size"),
        ({"shards": "a", "Stages": []}, "stages"),
        ({"shards": "a", "mode": "trian"}, "train"),
        ({"shards": "a", "mode": "train", "evaluate": {"sede": 1}}, "seed"),
        ({"shards": "a", "transport": {"conections": 1}}, "connections"),
        ({"shards": "a", "on_error": "skipp"}, "skip"),
        ({"jsonl": "a", "cach": "b"}, "cache"),
        ({"datasets": ["a", "b"], "seeed": 1}, "seed"),
        ({"datasets": ["a", "b"], "mix": {"untill": "first"}}, "until"),
        ({"datasets": ["a", "b"], "mode": "evaluate", "mix": {"tagg": "x"}}, "tag"),
        ({"datasets": [{"shards": "a", "wieght": 1}]}, "weight"),
        ({"shards": "a", "stages": [{"batch": 1}]}, "batched"),
        ({"shards": "a", "stages": [{"batched": 1, "droplast": True}]}, "drop_last"),
        ({"shards": "a", "stages": [{"decode": {"alow_pickle": True}}]}, "allow_pickle"),
        ({"shards": "a", "stages": [{"decode": {"jpg": "image.tenser"}}]}, "image.tensor"),
        ({"shards": "a", "stages": [{"decode": {"jpg": {"image.resize": {"sise": 1}}}}]}, "size"),
        ({"shards": "a", "stages": [{"map": {"rounded": {"ndigit": 1}}}]}, "ndigits"),
    ],
)
def test_an_unknown_name_gets_the_nearest(config, meant):
    assert f"Did you mean {meant!r}?" in refused(config, allow={"rounded": round})


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("yaml", "shards: a\nseed: 1\nseed: 2", "Line 3 has the key 'seed' a second time"),
        ("json", '{"shards": "a", "seed": 1, "seed": 2}', "'seed' appears twice"),
        ("toml", 'shards = "a"\nseed = 1\nseed = 2', "appears twice"),
        ("yaml", "shards: a\nstages:\n\t- decode", "has a tab"),
        ("yaml", "shards: {000..003}.tar", "Quote the value"),
        ("yaml", "shards: [a-{000..003}.tar]", "Quote the value"),
        ("yaml", "shards: {a,b}", "needs quotes"),
        ("yaml", "shards: *.tar", "Quote it"),
        ("yaml", "shards: “a.tar”", "curly quotes"),
        ("yaml", "shards: a\nstorage_options: {anon: no}", "could be text or a truth"),
        ("yaml", "shards: a\nstages:\n- shuffle: 10,000", "without a unit or separators"),
        ("yaml", "shards: a\nstages:\n- shuffle: 1.5", "a whole number, not 1.5"),
        ("yaml", "shards: a\nstages:\n  shuffle: 5", "starts with a dash"),
        ("yaml", "shards: a\nstages:\n- shuffle: 5\n  batched: 5", "an entry of its own"),
        ("yaml", "shards: a\n---\nshards: b", "several YAML documents"),
        ("yaml", "shards: &a [*a]", "contains itself"),
        ("yaml", "version: 2\nshards: a", "reads version 1"),
        ("yaml", "# nothing\n", "holds nothing"),
        ("yaml", "datasets:\n- {shards: a, weight: 1}\n- b", "datasets.1 has no weight"),
        ("yaml", "shards: !!python/name:os.getcwd ''", "YAML tag"),
        ("json", '{"shards": "a",\n}', "comma too many" if sys.version_info < (3, 13) else "trailing comma"),
        ("toml", "shards = a.tar", "without quotes"),
        ("json", '```json\n{"shards": "a"}\n```', "Markdown fence"),
        ("yaml", "seed:\u00a01\nshards: a-{0..1}.tar", "non-breaking"),
        ("ini", "", "ends in one of"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, suffix, text, cause):
    (path := tmp_path / f"bad.{suffix}").write_text(text, "utf-8")
    message = refused(path)
    assert cause in message
    assert message.startswith(str(path))


def test_yaml_keeps_what_was_written(tmp_path):
    (folder := tmp_path / "a {b} [c]").mkdir()
    with sl.ShardWriter(str(folder / "s-%d.tar")) as writer:
        for n in range(12):
            writer.write({"__key__": f"{n:03d}", "no": b"x"})
    (path := folder / "c.yaml").write_text(
        "<<: &shared {seed: 010}\nshards:\ts-{0..0}.tar\t\nstages:\n- subset: {keep: [010, 009]}\n"
        "- rename: {on: no}\n- to_tuple: [__key__, on]\n"
    )
    built = sl.from_config(path)
    assert list(built) == [("009", b"x"), ("010", b"x")]
    assert built.stages[0].seed == 10


@pytest.mark.parametrize(
    ("config", "switch"),
    [
        ({"shards": "pipe:cat a.tar"}, "pipe:"),
        ({"shards": ["a.tar", "b.tar::pipe:cat a.tar"]}, "pipe:"),
        ({"shards": "pi{p,p}e:cat a.tar"}, "pipe:"),
        ({"shards": "${UNSET_IN_TESTS:-pipe:cat a.tar}"}, "pipe:"),
        ({"shards": "a.tar", "counts": "pipe:cat counts.json"}, "pipe:"),
        ({"datasets": [{"lines": "-"}]}, "pipe:"),
        ({"shards": "reference://a.tar"}, "reference://"),
        ({"shards": "filecache::file:///a.tar"}, "filecache://"),
        ({"shards": "a.tar", "storage_options": {"target_protocol": "reference"}}, "storage_options"),
        ({"jsonl": "a.jsonl", "storage_options": {"zip": {"target_protocol": "reference"}}}, "storage_options"),
        ({"shards": "a.tar", "stages": [{"decode": {"allow_pickle": "yes"}}]}, "allow_pickle"),
    ],
)
def test_code_runs_only_if_allowed(config, switch):
    assert f"--allow {switch}" in refused(config)
    assert f"--allow {switch}" in refused(config, allow={switch: False})
    assert isinstance(sl.from_config(config, allow=[switch]), sl.Pipeline)


def test_functions_come_from_allow_alone():
    config = {"mock": 1.26, "length": 1, "stages": [{"map": {"rounded": {"ndigits": 1}}}, {"map": "text"}]}
    assert list(sl.from_config(config, allow={"rounded": round, "text": str})) == ["1.3"]
    for stage in ({"map": "os.getcwd"}, {"compose": "os:getcwd"}, {"batched": 1, "collate": "eval"}):
        assert "was not allowed" in refused({"mock": 1, "length": 1, "stages": [stage]})
    for name in ("write_shards", "close", "__init__"):
        assert "has no stage" in refused({"mock": 1, "length": 1, "stages": [name]})


def test_credentials_come_from_the_environment_and_stay_out_of_messages(tmp_path, monkeypatch):
    secret = os.urandom(8).hex() + "x"
    config = {"shards": "s3://b/a.tar", "storage_options": {"secret": "${KEY_IN_TESTS}", "key": "$${KEPT}"}}
    assert "environment variable KEY_IN_TESTS" in refused(config)
    monkeypatch.setenv("KEY_IN_TESTS", secret)
    built = sl.from_config(config)
    assert built.stages[0].storage_options == {"secret": secret, "key": "${KEPT}"}
    assert secret not in repr(built)
    cases = [(config, [f"{key}=${{KEY_IN_TESTS}}"]) for key in ("seed", "on_error", "mode", "stages.+", "key")]
    cases += [(config, [f"storage_options={secret}"]), (config, [secret])]
    for number, text in enumerate(["secret: *{}", 'secret: "{}', "secret: !{} a", "secret: {}: b"]):
        (path := tmp_path / f"{number}.yaml").write_text(text.format(secret))
        cases.append((path, []))
    for case in cases:
        with pytest.raises(sl.UsageError) as caught:
            sl.from_config(*case)
        assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("path", ["stages.pack", "stages.0.pack", "stages.pack.length"])
@pytest.mark.parametrize(
    "stage", [{"pack": {"length": 8, "eos": 2}}, {"pack": 8, "eos": 2}, {"pack": None, "length": 8, "eos": 2}]
)
def test_an_override_of_a_stage_keeps_its_other_keywords(stage, path):
    (block,) = sl.from_config({"mock": [5, 6], "length": 1, "stages": [stage]}, [f"{path}=4"])
    assert block["input_ids"].tolist() == [5, 6, 2, 0]


def test_overrides_of_what_is_not_there(urls):
    assert len(sl.from_config({"shards": urls}, ["stages.+={batched: 8}"])) == 6
    assert "stages.+= adds one" in refused({"shards": urls}, "stages.shuffle=5")
    config = {"datasets": {name: {"shards": urls, "weight": 1} for name in ("books", "code")}}
    assert "Did you mean 'books'" in refused(config, "datasets.boks.weight=2")


def test_evaluation_gives_everything_once(folder, urls):
    def evaluated(**config):
        return list(sl.from_config(config, mode="evaluate"))

    (block,) = evaluated(mock=[5, 6], length=1, stages=[{"pack": 3, "last": "drop"}])
    assert block["input_ids"].tolist() == [5, 6, 0]
    assert evaluated(dataset=range(3), weights=[0, 0, 1], draws=5) == [0, 1, 2]
    batches = evaluated(datasets={"a": urls, "b": str(folder / "b-0.tar")}, mix={"batched": 20, "tag": "from"})
    assert [(batch["from"], len(batch["cls"])) for batch in batches] == [("a", 20), ("a", 20), ("a", 8), ("b", 8)]


def test_a_mode_may_have_data_of_its_own(folder, urls):
    held = str(folder / "b-0.tar")
    config = {"datasets": {"a": urls, "b": urls}, "mix": {"until": "first"}, "evaluate": {"shards": held}}
    assert keys(sl.from_config(config, mode="evaluate")) == keys(sl.shards(held))
    assert len(sl.from_config(config, mode="train")) == 96
    assert len(sl.from_config({"shards": urls, "evaluate": {"datasets": [held, held]}}, mode="evaluate")) == 16
    config["evaluate"] = {"datasets": {"held": held}}
    assert "would be added to a, b" in refused(config, mode="evaluate")
    assert len(sl.from_config(config, mode="train")) == 96
