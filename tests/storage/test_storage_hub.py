import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from mock_hub import mock_hub
from storage_kit import put, report, small
from torch.utils.data import DataLoader

import shardline as sl
from shardline.engine.state import State, differences
from shardline.sources.errors import NotFoundError, ReadError, ShardlineWarning, StateError, UsageError
from shardline.sources.storage.backends.hub_names import find_token

REPO, TOKEN = "hf://datasets/org/set", "hf_SECRETSECRET"
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "hub") as hub:
        for name in TOKEN_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        publish(hub, "old")
        yield hub


def publish(hub, word):
    """A commit whose files differ from another's in nothing but `word`."""
    folder = hub.commit()
    with sl.ShardWriter(str(folder / "%d.tar"), max_count=4) as writer:
        for n in range(8):
            writer.write({"__key__": str(n), "txt": f"{word}{n}"})
    for part in range(2):
        rows = [f"{word}{n}" for n in range(4 * part, 4 * part + 4)]
        (folder / f"{part}.txt").write_text("\n".join(rows))
        (folder / f"{part}.rec").write_bytes(b"".join(b"\x04" + row.encode() for row in rows))


def text(item):
    item = item["txt"] if isinstance(item, dict) else item
    return item if isinstance(item, str) else bytes(item).decode()


def words(items):
    return {text(item)[:3] for item in items}


SOURCES = {
    "indexed": lambda **more: sl.shards(f"{REPO}/*.tar", **more),
    "scanned": lambda **more: sl.shards(REPO + "/{0..1}.tar", index=False, **more),
    "records": lambda **more: sl.records(f"{REPO}@main/*.rec", prefix="<B", **more),
    "mixed": lambda **more: sl.mix([sl.lines(f"{REPO}/*.txt", **more), sl.shards(REPO, **more)], until="last"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_run_and_its_resume_keep_one_commit(hub, tmp_path, kind):
    def build():
        return SOURCES[kind](cache=tmp_path / "cache").map(text)

    first = build()
    assert not hub.paths
    hub.after_resolving = lambda: publish(hub, "new")
    whole = list(first)
    hub.after_resolving = lambda: None
    first.close()
    first.set_epoch(0)
    items = iter(first)
    head = [next(items) for _ in range(3)]
    state = json.loads(json.dumps(first.state_dict()))
    assert words(whole) == {"old"} and head + list(items) == whole and "org" not in json.dumps(state)
    assert words(pickle.loads(pickle.dumps(first))) == {"old"}
    for has_read in (False, True):
        resumed = build()
        assert not has_read or words(resumed) == {"new"}
        resumed.load_state_dict(state)
        assert list(resumed) == whole[3:] and words(resumed) == words(resumed.map(str)) == {"old"}


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_agree_though_their_parent_never_listed(hub, method):
    hub.after_resolving = lambda: publish(hub, f"n{len(hub.paths) % 100:02}")
    pipeline = SOURCES["scanned"]()
    loader = DataLoader(pipeline, None, num_workers=2, multiprocessing_context=method)
    assert len(seen := words(loader) | words(loader)) == 1 and words(pipeline) == seen


@pytest.mark.slow
def test_random_access_in_workers(hub):
    hub.after_resolving = lambda: publish(hub, f"n{len(hub.paths) % 100:02}")
    loader = DataLoader(sl.random_access(REPO), None, sampler=range(8), num_workers=2, multiprocessing_context="fork")
    assert len(words(loader) | words(loader)) == 1


def test_a_state_reaches_workers_that_are_already_running(hub):
    state = SOURCES["indexed"]().state_dict()
    publish(hub, "new")
    pipeline = SOURCES["indexed"]()
    loader = DataLoader(pipeline, None, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    assert words(loader) == {"new"}
    pipeline.load_state_dict(state)
    assert words(loader) == {"old"}


@pytest.mark.slow
def test_a_state_loaded_in_workers_holds_for_the_next_epochs_workers(hub):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        return stateful.StatefulDataLoader(SOURCES["indexed"](), None, num_workers=2, multiprocessing_context="fork")

    first = build()
    next(iter(first))
    state = first.state_dict()
    publish(hub, "new")
    resumed = build()
    resumed.load_state_dict(state)
    assert len(rest := list(resumed)) == 7 and words(rest) | words(resumed) == {"old"}


def test_ranks_with_other_commits_differ(hub):
    def plan():  # listing these touches only three of the repositories
        return State.from_json(sl.shards("hf://datasets/org/set{0..4}/0.tar", index=False).state_dict())

    old, ours = hub.main, plan()
    assert len(ours.commits) == 5 and not differences(ours, plan(), "there", "here")
    publish(hub, "new")
    found = differences(ours, theirs := plan(), "there", "here")
    assert f"{old} there and {hub.main} here" in found[0] and replace(theirs, commits=ours.commits) == ours


def test_states_that_cannot_be_kept(hub):
    state, old = SOURCES["indexed"]().state_dict(), hub.main
    publish(hub, "new")
    pipeline = SOURCES["indexed"](on_error="skip")
    with pytest.raises(StateError, match="seed"):
        pipeline.load_state_dict(state | {"seed": 1})
    with pytest.raises(StateError, match="damaged"):
        pipeline.load_state_dict(state | {"notes": [["@commits", [["branch", "../main"]]]]})
    shutil.rmtree(hub.root / old)
    with pytest.raises(ReadError, match=f"does not have commit {old}.*set_epoch"):
        pipeline.load_state_dict(state)
    assert words(pipeline) == {"new"}


def test_a_state_of_version_1_gains_the_commit(hub):
    state = SOURCES["indexed"]().state_dict()
    pipeline = SOURCES["indexed"]()
    pipeline.load_state_dict(state | {"version": 1, "notes": []})
    assert hub.main in str(pipeline.state_dict()) and pipeline.state_dict() == state


def test_a_named_commit_a_missing_branch_and_mirrors(hub):
    old = hub.main
    with small() as storage:
        assert storage.read(f"{REPO}@{old}/0.txt", 0, 3) == b"old" and len(hub.paths) == 1
        with pytest.raises(NotFoundError, match="Invalid rev id"):
            storage.read(f"{REPO}@none/0.txt")
        hub.has_api = False
        assert storage.read(f"{REPO}/0.txt", 0, 3) == b"old"
        publish(hub, "new")
        assert storage.read(f"{REPO}/1.txt", 0, 3) == b"old"
    hub.tells_commits = False
    with small() as storage, pytest.warns(ShardlineWarning, match="@COMMIT"):
        assert storage.read(f"{REPO}/0.txt", 0, 3) == b"new"


@pytest.mark.parametrize("top", ["buckets/org/set", "kernels/org/set", "spaces/org/set", "org/set", "models/org/set"])
def test_urls_are_those_of_huggingface_hub(hub, monkeypatch, top):
    library = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # or it calls the real Hub
    folder = hub.root / ("bucket" if top.startswith("buckets") else hub.main)
    data = put(folder / "d/e/a b@1.tar", 1000)
    put(folder / "d/e-old/z.tar", 10)
    with small() as storage:
        assert storage.expand(f"hf://{top}/d/e", (".tar",)) == [url := f"hf://{top}/d/e/a b@1.tar"]
        assert storage.read(url) == data
        ours = hub.url + hub.paths[-1]
        with pytest.raises(NotFoundError):
            storage.listdir(f"hf://{top}/none")
    if top.startswith("buckets"):
        assert ours == library.HfFileSystem(endpoint=hub.url, token=False, skip_instance_cache=True).url(url)
    else:
        kind = top.partition("s/")[0] if top.count("/") == 2 else "model"
        expected = library.hf_hub_url("org/set", "d/e/a b@1.tar", repo_type=kind, revision=hub.main, endpoint=hub.url)
        assert ours == expected


@pytest.mark.parametrize("url", ["hf://buckets/org", "hf://buckets/org/set@main/a", "hf://datasets/set", "hf://set"])
def test_malformed_urls(hub, url):
    with small() as storage, pytest.raises(UsageError, match=r"should read|bucket does not have"):
        storage.read(url)


@pytest.mark.parametrize("in_body", [False, True])
def test_a_gated_repository_is_explained(hub, monkeypatch, in_body):
    said = f"Access to dataset org/set is restricted for {TOKEN}."
    headers = {"X-Error-Code": "GatedRepo"} | ({} if in_body else {"X-Error-Message": said})
    hub.refusal = 403, headers, json.dumps({"error": said} if in_body else {}).encode()
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", TOKEN)
    with small() as storage, pytest.raises(ReadError, match=r"403.*is restricted.*terms") as caught:
        storage.read(f"{REPO}/0.txt")
    assert caught.value.status == 403 and TOKEN not in report(caught.value) and hub.tokens == {f"Bearer {TOKEN}"}


ORACLE = """
import importlib, json, os, sys
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send
for variables, option in json.loads(sys.argv[1]):
    os.environ.update(variables)
    importlib.reload(constants)
    print(get_token_to_send(option))
    for name in variables:
        del os.environ[name]
"""


@pytest.mark.slow
def test_tokens_are_those_of_huggingface_hub(hub, tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    with pytest.raises(UsageError, match="HF_TOKEN"):
        find_token(True)
    Path(os.environ["HF_HOME"]).mkdir()
    Path(os.environ["HF_HOME"], "token").write_text("saved\n")
    (tmp_path / "other").write_text("elsewhere")
    forbidden = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "on"}
    cases = [
        ({}, None),
        ({}, False),
        ({"HUGGING_FACE_HUB_TOKEN": "legacy"}, None),
        ({"HUGGING_FACE_HUB_TOKEN": "legacy", "HF_TOKEN": " a\r\nb "}, None),
        ({"HF_TOKEN": "set"}, "given"),
        ({"HF_TOKEN_PATH": "$PLACE/other", "PLACE": str(tmp_path)}, None),
        (forbidden, None),
        (forbidden, True),
    ]
    theirs = subprocess.run([sys.executable, "-c", ORACLE, json.dumps(cases)], capture_output=True, text=True)
    for (variables, option), token in zip(cases, theirs.stdout.split(), strict=True):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            assert str(find_token(option)) == token
