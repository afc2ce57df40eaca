"""What the release b23dcc2 gave, stored and exported still holds. Never regenerate golden/."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import recipes
import surface
from shardsets import seeds

import shardline as sl
from shardline.engine.running.chunks import bare
from shardline.engine.state import State

HERE = Path(__file__).parent
RELEASED = HERE.parents[1] / ".tools/released-b23dcc2"
SEEDS = range(int(os.environ.get("SHARDLINE_TEST_SEEDS", 140)))

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    recipes.write_text(folder := tmp_path_factory.mktemp("text"))
    return folder


def in_the_release(*script):
    if not RELEASED.is_dir():
        pytest.skip("`make test` builds the release from git, if this clone has its commit")
    return subprocess.check_output([sys.executable, *script], env=os.environ | {"PYTHONPATH": str(RELEASED)})


def released(folder, some):
    return json.loads(in_the_release(recipes.__file__, folder, str(some.start), str(some.stop)))


@pytest.mark.slow
def test_the_image_decoders_keep_their_bytes():
    theirs = in_the_release(HERE / "decoded.py").splitlines()
    assert subprocess.check_output([sys.executable, HERE / "decoded.py"]).splitlines() == theirs
    assert len(theirs) == 2400


def comparable(state):
    """A state in today's format, less its checks. Notes are left out too: they depend on how far it read ahead."""

    state = state and State.from_json(state).unchecked().to_json()
    return state and state | {"notes": None, "position": bare(state["position"])}


def ran_on_in_the_release(tree, folder):
    """Whether it has a mixture that should have ended with its one counted source, and was corrected to."""
    kind, sources, _ = tree
    if kind not in recipes.COMBINATIONS:
        return False

    def has_length(tree):
        with suppress(TypeError, sl.UsageError):
            return len(recipes.build(tree, folder)) >= 0
        return False

    lopsided = kind == "first" and len(set(map(has_length, sources.values()))) > 1
    return lopsided or any(ran_on_in_the_release(inner, folder) for inner in sources.values())


def hold_to(records, tree, legs, folder):
    """Each leg gives the release's items and state, from the release's state and from today's."""
    theirs_before = ours_before = None
    for leg, theirs in zip(legs, records):
        for start in [theirs_before, ours_before] if theirs_before else [None]:
            ours = recipes.run(tree, leg, folder, start)
            # What was corrected: the release ended such a source in silence, and it had crashes.
            if "stays empty" in ours.get("message", "") or (theirs.get("error") == "crash" and "error" not in ours):
                return
            if "each rank must load its own state" in theirs.get("message", "") and "error" not in ours:
                return  # One rank's state is that of all, and is now dealt to more.
            assert ours.get("error") == theirs.get("error"), (tree, leg, ours.get("message"), theirs.get("message"))
            if "error" not in ours:
                assert (ours["length"], ours["items"]) == (theirs["length"], theirs["items"]), (tree, leg)
                assert comparable(ours["state"]) == comparable(theirs["state"]), (tree, leg)
        theirs_before, ours_before = theirs["state"], ours["state"]


@pytest.mark.parametrize("name", recipes.NAMED)
def test_stored_orders_and_states(name, folder):
    records = json.loads((HERE / "golden/version-1.json").read_text())[name]
    assert all(record["items"] and "error" not in record for record in records)
    hold_to(records, *recipes.NAMED[name], folder)


@pytest.mark.parametrize("number", seeds(len(SEEDS) // 20, quick=1))
def test_random_pipelines_give_what_the_released_engine_gives(number, folder):
    records = released(folder, some := SEEDS[20 * number : 20 * number + 20])
    assert sum(bool(legs[1]["items"]) and "error" not in legs[1] for legs in records.values()) > 5, "mostly refused"
    for seed in some:
        tree, legs = recipes.draw(seed)
        if not ran_on_in_the_release(tree, folder):
            hold_to(records[str(seed)], tree, legs, folder)


def test_an_open_epoch_ends_by_the_rule_that_it_began_with():
    def build():
        sources = [sl.dataset(range(300)), sl.dataset(range(300, 600)).select(bool)]
        return sl.mix(sources, [3, 1], until="first").shuffle(1000)

    stored, pipeline = json.loads((HERE / "golden/until-first.json").read_text()), build()
    pipeline.load_state_dict(stored["state"])
    assert list(pipeline) == stored["rest"]
    assert len(list(pipeline)) < 450


def accepts_every_call(now, then):
    """Whether the parameters `now` keep those of `then`, in their places and with their defaults."""
    positional = [[each for each in side if each[1].startswith("POSITIONAL")] for side in (now, then)]
    optional = [each for each in now if len(each) == 3 or each[1].startswith("VAR")]
    return (
        all(each in now or (len(each) == 2 and each in [other[:2] for other in now]) for each in then)
        and [each[0] for each in positional[0][: len(positional[1])]] == [each[0] for each in positional[1]]
        and all(each in then or each in optional for each in now)
    )


def test_exported_names_signatures_and_flags():
    then, now, flags = json.loads((HERE / "golden/exported.json").read_text()), surface.surface(), surface.flags()
    had_flags = {(command, flag) for command, had in then.pop("flags").items() for flag in had}
    assert (
        len(had_flags) > 100 and {(command, flag) for command, flag in had_flags if flag not in flags[command]} == set()
    )
    assert [name for name in then if name not in now] == []
    # The first argument of `pack` can be given by position or as length=, so both released calls work.
    size, length = now["sl.Pipeline.pack"][1:3]
    assert (size[:2], length[:2]) == (["size", "POSITIONAL_OR_KEYWORD"], ["length", "KEYWORD_ONLY"])
    assert len(list(sl.mock([1], 6).pack(3))) == len(list(sl.mock([1], 6).pack(length=3))) == 2
    now["sl.Pipeline.pack"][1:3] = [["length", "POSITIONAL_OR_KEYWORD"]]
    assert [name for name, had in then.items() if had and not accepts_every_call(now[name] or [], had)] == []


def test_the_comparison_of_signatures_can_fail():
    size, pad = ["size", "POSITIONAL_OR_KEYWORD"], ["pad", "POSITIONAL_OR_KEYWORD", "False"]
    assert accepts_every_call([size, pad], [size])
    for now in ([size], [pad, size], [size, [*pad[:2], "True"]], [size, pad, ["new", "KEYWORD_ONLY"]]):
        assert not accepts_every_call(now, [size, pad])


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_torchs_checkpoint_of_a_released_state_loads(tmp_path):
    """It refuses a checkpoint that lacks any key of today's state."""
    import torch.distributed.checkpoint as dcp

    pipeline = sl.dataset(range(9))
    released = {"version": 1, "epoch": 0, "seed": 0, "layout": [1, 1, 1], "rank": 0, "worker": [0, 1], "salt": 0}
    released |= {"steps": 7, "position": 7, "countable": True, "portable": True, "history": [], "notes": []}
    released |= {name: pipeline.state_dict()[name] for name in ("stages", "sources", "settings")}
    dcp.save({"data": released}, checkpoint_id=tmp_path)
    dcp.load({"data": pipeline}, checkpoint_id=tmp_path)
    assert list(pipeline) == [7, 8]
