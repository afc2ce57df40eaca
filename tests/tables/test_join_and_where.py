"""Joining, filtering and drawing by a table, and what a state makes of a table that has changed."""

import warnings
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scored_data import COLUMNS, COUNT, KINDS, everything, joined, leg, numbers_in, row, write_data, write_table

import shardline as sl
from shardline.stages import columns
from shardline.testing import check

pytestmark = pytest.mark.filterwarnings("ignore:.*hangs DDP")
ALL = list(range(COUNT))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("joined"))


def good(columns):
    return (columns["score"] > 0.5) & (columns["kind"] != "b")


def first_of_each(values):
    return np.isin(np.arange(len(values)), np.unique(values, return_index=True)[1])


GOOD = [n for n in ALL if good(row(n))]


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_that_is_kept_comes_once_with_its_own_row(root, kind, monkeypatch):
    monkeypatch.setattr(columns, "_ROWS_AT_ONCE", 64)

    def make(**ranks):
        return joined(root, kind, **ranks).where(good).shuffle(10).decode()

    ranks, _ = leg(make, 3)
    assert everything(ranks) == GOOD and len(make()) == len(GOOD)
    for sample in (sample for samples in ranks for sample in samples):
        assert [sample[name] for name in COLUMNS] == [row(*numbers_in(sample))[name] for name in COLUMNS]
    assert make().column("score").tolist() == [row(n)["score"] for n in GOOD]


def test_the_contract_holds(root):
    def make(**ranks):
        return joined(root, **ranks).where(lambda c: c["score"] < 0.1).shuffle(5).batched(4, collate=list)

    check(make, expected=[row(n)["key"] for n in ALL if row(n)["score"] < 0.1], skip=["loader", "processes"])


def test_a_parquet_source_is_filtered_by_columns_that_it_does_not_give(root):
    pipeline = sl.parquet(root / "table.parquet", columns=["key"]).where(good)
    assert len(pipeline) == len(GOOD) and sorted(int(each["key"]) for each in pipeline) == GOOD
    assert len(sl.parquet(root / "table.parquet").column("score")) == COUNT


def test_where_goes_with_subsets_and_sees_only_what_is_left(root):
    train, held = joined(root).where(good).where(lambda c: c["kind"] != "a").split(0.3)
    assert everything([train.decode(), held.decode()]) == [n for n in GOOD if row(n)["kind"] != "a"]
    assert len(joined(root).where(lambda c: c["score"] > 0).where(lambda c: np.log(c["score"]) < 0)) == COUNT - 3


def test_a_sample_without_a_row_is_an_error_unless_the_user_chooses(root, tmp_path):
    table, source = write_table(tmp_path / "t.parquet", [*ALL[2:], 999]), sl.shards(root / "tar")
    with pytest.raises(sl.DataError, match=r"t.parquet has no row for key '000000' of .*0.tar.* 2 have none"):
        len(source.join(table))
    assert len(source.subset(drop=["000000", "000001"]).join(table)) == COUNT - 2
    with pytest.warns(sl.ShardlineWarning, match="2 samples have no row"):
        assert everything([source.join(table, missing="drop").decode()]) == ALL[2:]
    kept = source.join(table, columns={"quality": "score"}, missing="keep")
    assert [sample["quality"] for sample in kept] == [None, None, *(row(n)["score"] for n in ALL[2:])]
    assert len(kept.where(lambda c: np.isnan(c["quality"]))) == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.where(lambda c: c["score"] > np.median(c["score"])), "no mean, quantile"),
        (lambda p: p.where(lambda c: np.random.rand(len(c["score"])) < 0.5), "random number"),
        (lambda p: p.where(lambda c: c["score"] > c["score"].mean()), "no mean"),
        (lambda p: p.where(lambda c: first_of_each(c["tokens"] * c["score"])), "other row"),
        (lambda p: p.weighted(lambda c: c["score"] / c["score"].max()), "no mean"),
        (lambda p: p.where(lambda c: c["score"] > 0 and c["tokens"] > 0), r"failed on the columns \['score'\].*use &"),
        (lambda p: p.where("score > 0.3"), "a function, not text"),
        (lambda p: p.join(pa.table({"key": []})), "Save it as Parquet"),
        (lambda p: p.join("t.parquet", stored=True), "names a file"),
        (lambda p: p.where(lambda c: c["score"]), "must give True or False"),
        (lambda p: p.where(lambda c: True), "a value for each"),
        (lambda p: p.where(lambda c: c["scores"] > 0), "Did you mean 'score'"),
        (lambda p: p.weighted(lambda c: c["score"] - 0.5), "from 0 up"),
        (lambda p: p.weighted(lambda c: c["score"] * 0), "no sample a weight"),
        (lambda p: p.weighted("score").repeat_samples(2), "no weights"),
        (lambda p: p.resample_shards(), "Resampling"),
        (lambda p: sl.mix([p, p]).where(good), "each pipeline"),
        (lambda p: sl.dataset(range(3)).where(good), "needs shards with an index"),
        (lambda p: sl.shards(p.stages[0].urls, index=False).join("t.parquet"), "shardline index"),
    ],
)
def test_what_cannot_work_says_why(root, build, message):
    with pytest.raises(sl.UsageError, match=message):
        len(build(joined(root)))


@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_drawn_by_their_weights(root, kind):
    def make(**ranks):
        return joined(root, kind, **ranks).weighted("kind", balance=True, draws=2000).shuffle(50).decode()

    head, state = leg(make, 2, None, 300)
    rest, _ = leg(make, 3, state)
    assert everything(head, rest) == everything(leg(make, 2)[0]) and len(make()) == 2000
    drawn = Counter(row(number)["kind"] for number in everything(head, rest))
    assert len(drawn) == 4 and all(420 < count < 580 for count in drawn.values())
    sparse = joined(root, kind).weighted(lambda c: good(c) * c["tokens"], draws=500).decode()
    first, second = everything([sparse]), everything([sparse])
    assert first != second and set(first + second) <= set(GOOD)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_two_draws_of_a_sample_share_neither_seed_nor_memory(root, kind):
    def spoil(sample):
        return sample.pop("tokens"), sl.rng().random()

    pipeline = joined(root, kind).weighted(lambda c: c["kind"] == "rare", draws=60).map(spoil)
    assert len({noise for _, noise in pipeline}) == 60


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_drawn_samples_can_be_bucketed(root, kind):
    pipeline = joined(root, kind).weighted("score").decode().bucket(128, field="npy", length="tokens", window=100)
    epochs = [list(pipeline) for _ in range(4)]
    assert {len(epoch) for epoch in epochs} == {len(pipeline)}
    assert {len(everything([epoch])) for epoch in epochs} == {COUNT}
    assert len({tuple(everything([epoch])) for epoch in epochs}) == 4


def test_large_ids_beside_a_null_stay_exact(tmp_path):
    pq.write_table(pa.table({"id": [2**60 + 1, 2**60 + 2, None]}), tmp_path / "t.parquet")
    assert list(sl.parquet(tmp_path / "t.parquet").where(lambda c: c["id"] == 2**60 + 1)) == [{"id": 2**60 + 1}]


def test_a_heavy_row_group_is_spread_over_the_epoch(tmp_path):
    pq.write_table(pa.table({"rare": np.arange(4000) < 100}), tmp_path / "t.parquet", row_group_size=100)
    pipeline = sl.parquet(tmp_path / "t.parquet").weighted("rare", balance=True).shuffle(1000).batched(32)
    assert all(0 < batch["rare"].sum() < 32 for batch in pipeline)


def test_evaluating_gives_each_sample_once_whatever_the_weights(root):
    config = {"parquet": str(root / "table.parquet"), "stages": [{"weighted": "score"}]}
    assert sorted(int(sample["key"]) for sample in sl.from_config(config, mode="evaluate")) == ALL


def filtered(root, table, countable=True, more=False, **ranks):
    pipeline = joined(root, table=table, **ranks).where(good)
    pipeline = (pipeline.where(lambda c: c["tokens"] > 9) if more else pipeline).shuffle(10).decode()
    return pipeline if countable else pipeline.select(bool)


def test_a_table_with_the_same_values_in_another_file_is_the_same(root, tmp_path):
    table = write_table(tmp_path / "t.parquet", reversed(range(COUNT + 9)), lambda each: each | {"unused": 1})
    head, state = leg(partial(filtered, root, None), 2, None, 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has changed")
        assert everything(head, leg(partial(filtered, root, table), 3, state)[0]) == GOOD


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("countable", [True, False])
def test_other_values_are_refused_or_accepted_with_nothing_lost(root, tmp_path, countable, world_size):
    table = write_table(tmp_path / "t.parquet", change=lambda each: each | {"tokens": -1})
    head, state = leg(partial(filtered, root, None, countable), 2, None, 5)
    with pytest.raises(sl.StateError, match="a table that is joined to the data has other values"):
        leg(partial(filtered, root, table, countable), 3, state)
    with pytest.warns(sl.ShardlineWarning, match="The rest keeps its place"):
        middle, state = leg(partial(filtered, root, table, countable), world_size, state, 3, strict=False)
    rest, _ = leg(partial(filtered, root, table, countable), 2, state)
    assert everything(head, middle, rest) == GOOD and {sample["tokens"] for sample in rest[0]} == {-1}


@pytest.mark.parametrize(("countable", "steps"), [(True, 5), (True, 30), (False, 5), (False, 30)])
def test_another_choice_is_refused_or_accepted_with_a_warning(root, tmp_path, countable, steps):
    table = write_table(tmp_path / "t.parquet", change=lambda each: each | {"score": each["score"] - 0.3})
    _, state = leg(partial(filtered, root, None, countable), 2, None, steps)
    with pytest.raises(sl.StateError, match="keeps, weighs or groups other samples"):
        leg(partial(filtered, root, table, countable), 2, state)
    with pytest.warns(sl.ShardlineWarning, match="may repeat or go unseen"):
        rest, after = leg(partial(filtered, root, table, countable), 2, state, strict=False)
    assert after["epoch"] == 1 and bool(everything(rest)) == (steps == 5)
    assert all(row(number)["score"] > 0.79 for number in everything(rest))


@pytest.mark.parametrize("countable", [True, False])
def test_a_further_where_loses_nothing(root, countable):
    head, state = leg(partial(filtered, root, None, countable), 2, None, 5)
    with pytest.warns(sl.ShardlineWarning, match="The rest keeps its place"):
        rest, _ = leg(partial(filtered, root, None, countable, True), 3, state, strict=False)
    assert everything(rest) == [n for n in GOOD if n not in everything(head) and row(n)["tokens"] > 9]


def test_a_table_can_be_joined_and_filtered_by_in_the_middle_of_an_epoch(root):
    def make(joins, **ranks):
        pipeline = sl.shards(root / "tar", **ranks).shuffle(10)
        return (pipeline.join(root / "table.parquet").where(good) if joins else pipeline).decode()

    head, state = leg(partial(make, False), 2, None, 15)
    with pytest.warns(sl.ShardlineWarning, match="The rest keeps its place"):
        rest, _ = leg(partial(make, True), 2, state, strict=False)
    assert everything(rest) == [n for n in GOOD if n not in everything(head)] and all(map(good, rest[0]))


def above(root, *leasts, countable=True, **ranks):
    pipeline = joined(root, **ranks)
    for least in leasts:
        pipeline = pipeline.where(lambda columns, least=least: columns["score"] >= least)
    pipeline = pipeline.shuffle(10).decode()
    return pipeline if countable else pipeline.select(bool)


@pytest.mark.filterwarnings("ignore:The data has changed")
@pytest.mark.parametrize("later", [(0.5,), (0.5, 0.2), (0.4, 0.5)])
def test_the_filters_that_an_epoch_began_with_must_stay(root, later):
    head, state = leg(partial(above, root, 0.2), 2, None, 9)
    middle, state = leg(partial(above, root, 0.2, 0.5), 2, state, 5, strict=False)
    with pytest.raises(sl.StateError, match="Earlier in this epoch"):
        leg(partial(above, root, *later), 2, state)
    rest, _ = leg(partial(above, root, 0.2, 0.5), 3, state)
    assert everything(middle, rest) == [n for n in ALL if row(n)["score"] >= 0.5 and n not in everything(head)]


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
@pytest.mark.parametrize("countable", [True, False])
def test_a_further_join_may_stand_before_the_filters(root, tmp_path, countable):
    table = write_table(tmp_path / "t.parquet", ALL[::2])

    def make(joins, **ranks):
        pipeline = joined(root, **ranks)
        pipeline = pipeline.join(table, columns={"more": "score"}, missing="drop") if joins else pipeline
        pipeline = pipeline.where(good).shuffle(10).decode()
        return pipeline if countable else pipeline.select(bool)

    head, state = leg(partial(make, False), 2, None, 4)
    middle, state = leg(partial(make, False), 3, state, 2)
    rest, _ = leg(partial(make, True), 2, state, strict=False)
    assert everything(rest) == [n for n in GOOD if n % 2 == 0 and n not in everything(head, middle)]


@pytest.mark.parametrize(("key", "other"), [("Node", "Node.js"), ("AC_DC", "AC/DC"), ("7", "007")])
@pytest.mark.parametrize("paired", [False, True])
def test_a_near_miss_among_exact_ids_is_another_id(tmp_path, key, other, paired):
    for folder, last in (("samples", key), ("rows", other)):
        (tmp_path / folder).mkdir()
        files = [["page1", "page22"], ["page333", last][key != "7" :]] if paired else [["page1", "page22", last]]
        for number, keys in enumerate(files):
            columns = {"key": keys} | ({"of": keys} if folder == "rows" else {})
            pq.write_table(pa.table(columns), tmp_path / folder / f"{number}.parquet")
    samples = list(sl.parquet(tmp_path / "samples").join(tmp_path / "rows", missing="keep"))
    assert [sample["key"] for sample in samples if sample["of"] != sample["key"]] == [key]
    assert samples[-1]["of"] is None


def test_numbers_match_keys_that_outgrow_their_padding(tmp_path):
    pq.write_table(pa.table({"key": [f"{n:02d}" for n in range(120)]}), tmp_path / "samples.parquet")
    pq.write_table(pa.table({"key": range(120), "of": range(120)}), tmp_path / "rows.parquet")
    assert sl.parquet(tmp_path / "samples.parquet").join(tmp_path / "rows.parquet").column("of").tolist() == ALL[:120]


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_a_join_may_gain_the_column_that_a_further_filter_needs(root, tmp_path):
    table = write_table(tmp_path / "t.parquet", ALL[::2])

    def make(columns, **ranks):
        pipeline = sl.shards(root / "tar", **ranks).join(table, columns=columns, missing="drop").shuffle(9).decode()
        return pipeline.where(good) if len(columns) > 1 else pipeline

    head, state = leg(partial(make, ["score"]), 2, None, 12)
    rest, _ = leg(partial(make, ["kind", "score"]), 2, state, strict=False)
    assert everything(rest) == [n for n in GOOD if n % 2 == 0 and n not in everything(head)]


def test_a_stored_match_notices_other_ids_in_a_shard_of_the_same_shape(tmp_path):
    def write(ids):
        with sl.ShardWriter(tmp_path / "data/%d.tar", overwrite=True) as writer:
            for number, own in enumerate(ids):
                writer.write({"__key__": str(number), "json": {"uid": own}})
        return sl.shards(tmp_path / "data").join(tmp_path / "t.parquet", match="json.uid", stored=tmp_path / "a")

    pq.write_table(pa.table({"key": ["a", "b"], "of": ["a", "b"]}), tmp_path / "t.parquet")
    assert [sample["of"] for sample in write("ab")] == [sample["of"] for sample in write("ab")] == ["a", "b"]
    with pytest.raises(sl.StaleIndexError, match="other samples now"):
        len(write("ba"))


def test_times_can_be_the_key_of_batches(tmp_path):
    pq.write_table(pa.table({"day": pa.array([1, 2, 1], pa.timestamp("ms"))}), tmp_path / "t.parquet")
    assert sorted(map(len, sl.parquet(tmp_path / "t.parquet").batched_by("day", 4, planned=True, collate=list))) == [
        1,
        2,
    ]


def test_a_config_joins_and_may_not_run_a_command(root):
    def config(table):
        stages = [{"join": table, "columns": ["kind"]}, {"where": "not_b"}]
        return {"shards": str(root / "tar"), "stages": stages}

    allow = {"not_b": lambda columns: columns["kind"] != "b"}
    assert len(sl.from_config(config(str(root / "table.parquet")), allow=allow)) == sum(
        row(n)["kind"] != "b" for n in ALL
    )
    with pytest.raises(sl.UsageError, match="names a command"):
        sl.from_config(config("pipe:cat table.parquet"), allow=allow)
