"""The plan is a pure function, and what it promises is what a run does."""

import io
import random
import re
import socket
import sys
from pathlib import Path

import pytest

import shardline as sl
from shardline.engine.planning import promises
from shardline.engine.planning.explain import explain
from shardline.engine.planning.planner import Listing, make_plan
from shardline.pipeline import assembly_of
from shardline.stages.ranks import Layout

sys.path.insert(0, str(Path(__file__).parents[1] / "release"))
import recipes

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")

NOWHERE = "http://127.0.0.1:9/{0..9}.tar"
CROP = sl.image.center_crop(8)


def plan(pipeline, known="offsets", layout=(1, 1, 1), **options):
    return make_plan(assembly_of(pipeline).folded, Layout(*layout), dict.fromkeys(range(50), Listing(known)), **options)


def shape(plan):
    """Each node as "kind", or as (pool, the steps on each group's members, the other steps)."""

    def names(steps):
        return " ".join(repr(step.work).partition("(")[0] for step in steps)

    return [
        (node.pool, names(node.member_steps), names(node.steps)) if node.kind == "samples" else node.kind
        for node in plan.root.walk()
    ]


def test_planning_does_no_io(monkeypatch):
    for module, name in [(socket, "socket"), (io, "open"), (sys.modules["builtins"], "open")]:
        monkeypatch.setattr(module, name, None)
    pipeline = sl.mix([sl.shards(NOWHERE), sl.jsonl("missing")]).shuffle(9).tokenize("no/model").pack(8).parallel()
    assert shape(plan(pipeline, cores=3)) == shape(plan(pipeline, cores=3)) and "3 threads" in explain(
        plan(pipeline, cores=3), sl.stages.SplitByRank(), None
    )


def test_work_that_keeps_the_count_runs_on_the_members_of_its_batch():
    pipeline = sl.shards(NOWHERE).shuffle(9).decode(jpg=CROP).to_tuple("jpg").batched(4).parallel(2).to_device("cpu")
    assert shape(plan(pipeline)) == [
        "read",
        "shuffle",
        "lanes",
        "batch",
        ("threads", "Decode ToTuple", "Batch"),
        "device",
    ]


def test_work_that_can_drop_a_sample_comes_before_the_batch():
    pipeline = sl.shards(NOWHERE).decode().select(bool).rename().map(id, on_error="skip").batched(4).parallel(2)
    assert shape(plan(pipeline))[2:] == [
        ("processes", "", "Decode Select Rename"),
        ("processes", "", "Map"),
        "batch",
        ("threads", "", "Batch"),
    ]


def test_the_pool():
    def pools(pipeline, **options):
        return [node.pool for node in plan(pipeline, **options).root.walk() if node.steps]

    decoded = sl.shards(NOWHERE).decode()
    assert pools(decoded) == pools(decoded.parallel(0)) == ["caller"]
    assert pools(decoded.parallel().map(id), cores=16) == ["threads", "caller"]
    assert pools(decoded.parallel(), cores=17) == pools(decoded.map(id).parallel(2)) == ["processes"]
    assert pools(decoded.map(id).parallel(2, mode="threads")) == ["threads"]
    assert pools(sl.tensors([1, 2], 2).parallel(2)) == ["caller"]


def test_a_rank_splits_into_lanes_at_the_last_stage_that_works_by_lane():
    def in_lanes(pipeline):
        return [node.kind for node in plan(pipeline, layout=(2, 4, 1)).root.walk() if node.placement.in_lane]

    source = sl.shards(NOWHERE)
    assert in_lanes(source.select(bool).batched(2)) == ["read"]
    assert in_lanes(source.select(bool).shuffle(1).batched(2)) == ["read", "samples", "shuffle"]
    assert in_lanes(source.batched(2).shuffle(3)) == ["read"]


def test_a_stage_that_is_used_twice_has_two_identities():
    inner = sl.mix([sl.dataset(["ab"]), sl.dataset(["cd"])])
    mixtures = [node.number for node in plan(sl.mix([inner, inner])).root.walk() if node.kind == "mix"]
    assert len(set(mixtures)) == 3


class Sorted(sl.stages.WindowStage):
    window = 4

    def run(self, items):
        return sorted(items)


@pytest.mark.parametrize(
    ("build", "known", "promise", "stage", "remedy"),
    [
        (lambda p: p, "nothing", promises.LENGTH, "ListShards", "shardline index"),
        (lambda p: p, "offsets", promises.EQUAL_STEPS, "ListShards", ".batched(n)"),
        (lambda p: p.batched(1), "offsets", promises.EQUAL_STEPS, "ListShards", "pad=True"),
        (lambda p: p.select(bool).batched(4), "offsets", promises.EQUAL_STEPS, "Select", ".subset()"),
        (lambda p: p.select(bool).shuffle(1).batched(4), "offsets", promises.SAME_BATCHES, "Select", "elastic=True"),
        (lambda p: p.decode(on_error="skip").select(bool), "counts", promises.POSITION, "Decode", "replace"),
        (lambda p: p.select(bool).compose(iter), "counts", promises.RESHARD, "Compose", "WindowStage"),
        (lambda p: p.pack(8).with_epoch(5), "offsets", promises.POSITION, "Pack", "write_shards"),
        (lambda p: p.compose(iter), "offsets", promises.RESUME, "Compose", "WindowStage"),
        (lambda p: p.compose(Sorted()), "offsets", promises.LENGTH, "Sorted", "write_shards"),
        (lambda p: p.batched(4, drop_last=True), "offsets", promises.ONCE, "Batch", "without"),
        (lambda p: p.slice(9).batched(4), "offsets", promises.SAME_BATCHES, "Slice", "count the steps"),
        (lambda p: sl.mix([p, p.flat_map(list)]), "offsets", promises.LENGTH, "FlatMap", "write_shards"),
    ],
)
def test_a_lost_promise_names_its_stage_and_its_remedy(build, known, promise, stage, remedy):
    made = plan(build(sl.shards(NOWHERE)), known)
    loss = made.root.promises.lost[promise][0]
    assert repr(loss.stage).startswith(f"{stage}(") and remedy in loss.remedy
    text = " ".join(explain(made, sl.stages.SplitByRank(lanes=1), None).split())
    number = re.search(rf"no {re.escape(promise)} \[(\d)", text)[1]
    assert f"[{number}] {loss}" in text


def test_the_tutorials_pipeline_keeps_every_promise(capsys):
    sl.shards(recipes.SHARDS, lanes=4).shuffle(9).decode().batched(4).parallel(2).explain()
    printed = capsys.readouterr().out
    assert printed.count("  yes  ") == len(promises.ALL) and "2 threads, on each group's members" in printed


def test_explain_knows_the_ranks_and_the_counts(capsys):
    def says(pipeline):
        pipeline.explain()
        return capsys.readouterr().out

    assert f"no   {promises.EQUAL_STEPS}" in says(sl.dataset(range(3), rank=0, world_size=4).batched(8))
    assert "Pass lanes=" in says(sl.dataset(range(9)).batched(3))
    assert f"no   {promises.ONCE}" in says(sl.dataset(range(9)).split_by_rank(False))
    assert f"no   {promises.LENGTH} [1, 2]" in says(sl.shards(recipes.SHARDS, index=False).select(bool))


def test_explain_shows_no_credential():
    made = plan(sl.shards("http://user:hunter2@127.0.0.1:9/a.tar?token=hunter2"), "nothing")
    assert "hunter2" not in (text := explain(made, sl.stages.SplitByRank(), None)) and "a.tar" in text


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_a_run_keeps_what_its_plan_promises(first, tmp_path):
    recipes.write_text(tmp_path)
    for seed in range(first, first + 20):
        tree = recipes.draw(seed)[0]
        tree[2] = [stage for stage in tree[2] if stage != "with_length"]
        try:
            ranks = [recipes.build(tree, tmp_path, rank=rank, world_size=2) for rank in range(2)]
            operators = [(driver := each._progress.driver).bind(driver.fresh(0)) for each in ranks]
        except sl.UsageError:
            continue
        promised, operator = operators[0].node.promises, operators[0]
        assert promised.holds(promises.POSITION) == operator.countable, tree
        assert promised.holds(promises.LENGTH) == (operator.count is not None), tree
        assert not operator.total or promised.endless == (operator.length is None), tree
        if promised.holds(promises.EQUAL_STEPS) and (operator.total or 0) > 2:
            assert operators[0].count == operators[1].count, tree


@pytest.mark.parametrize("seed", range(30))
def test_the_same_global_batches_where_the_plan_says_so(seed, tmp_path):
    r = random.Random(seed)
    tree = recipes.draw_tree(r, recipes.COUNTABLE - {"tensors", "batched", "padded"})

    def global_batches(world):
        ranks = [
            recipes.build(tree, tmp_path, rank=rank, world_size=world, lanes=4).batched(8 // world, collate=list)
            for rank in range(world)
        ]
        if not ranks[0]._progress.driver.plan([world, 4, 1]).root.promises.holds(promises.SAME_BATCHES):
            return None
        steps = zip(range(6), *ranks)
        return [sorted(recipes.number(item) for batch in batches for item in batch) for _, *batches in steps]

    promised = global_batches(1)
    assert promised == global_batches(4)
    assert promised or any(name in str(tree) for name in ("slice", "with_epoch", "exact"))
