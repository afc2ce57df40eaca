"""A table with several rows for a sample makes a sample of each: exactly once, in any order, and after any resume."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
from scored_data import leg
from segmented_data import KINDS, captions, keys_in, name, save, source, write_recordings

import shardline as sl
from shardline.sources.joins import divided, store
from shardline.stages import columns
from shardline.testing import check

pytestmark = pytest.mark.filterwarnings("ignore:.*hangs DDP")
SIZES, ROWS = [4, 0, 1, 5], [3, 1, 12, 2, 30, 1, 1, 7, 4, 9]
TABLE = captions(ROWS)
ALL = sorted(row["text"] for row in TABLE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_recordings(tmp_path_factory.mktemp("recordings"), SIZES)
    save(root / "captions.parquet", TABLE)
    save(root / "durations.parquet", [{"key": name(n), "duration": 2.0 * rows} for n, rows in enumerate(ROWS)])
    return root


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Shards become several parts, whose edges lie within pages and chunks."""
    monkeypatch.setattr(divided, "_PART_SEGMENTS", 5)
    monkeypatch.setattr(divided, "_RUN_SEGMENTS", 4)
    monkeypatch.setattr(store, "_PAGE_BYTES", 56)
    monkeypatch.setattr(columns, "_ROWS_AT_ONCE", 20)


def captioned(root, kind="tar", table="captions.parquet", options=None, **ranks):
    return source(root, kind, **ranks).join(root / table, many=True, **options or {})


def wordy(columns):
    return columns["words"] > 3


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_a_sample_in_the_order_of_the_table(root, kind):
    pipeline, expected = captioned(root, kind), sorted(TABLE, key=lambda row: (row["key"], row["start"]))
    assert len(pipeline) == len(TABLE)
    assert [(each["__key__"], each["start"], each["words"], each["bin"]) for each in pipeline] == [
        (row["text"], row["start"], row["words"], row["key"].encode()) for row in expected
    ]
    assert pipeline.where(wordy).column("text").tolist() == [row["text"] for row in expected if wordy(row)]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(40)])
def test_every_segment_comes_once_whatever_the_world_sizes(tmp_path, seed):
    draw, kind = random.Random(seed), KINDS[seed % 4]
    sizes = [draw.randint(1, 3), *(draw.randint(0, 3) for _ in range(draw.randint(0, 2)))]
    rows = [draw.randint(20, 40), *(draw.choice([0, 1, 2, 9, 25]) for _ in range(sum(sizes) - 1))]
    write_recordings(tmp_path, sizes, [kind])
    cuts, filters, shuffles = seed // 4 % 2, draw.random() < 0.5, draw.random() < 0.7
    lengths = [{"key": name(n), "duration": 2.0 * count - 0.5} for n, count in enumerate(rows) if count]
    table = save(tmp_path / "table.parquet", lengths if cuts else captions(rows))

    def make(**ranks):
        pipeline = source(tmp_path, kind, seed=seed, **ranks).join(table, many=not cuts, missing="drop")
        pipeline = pipeline.segments(2) if cuts else pipeline
        pipeline = pipeline.where(lambda columns: columns["start"] % 6 != 2) if filters else pipeline
        return pipeline.shuffle(7) if shuffles else pipeline

    expected = sorted(row["text"] for row in captions(rows) if not filters or row["start"] % 6 != 2)
    with pytest.warns(sl.ShardlineWarning, match="no row") if 0 in rows else nullcontext():
        first, state = leg(make, draw.randint(1, 4), steps=draw.randint(0, 2))
        second, state = leg(make, draw.randint(1, 2), state, steps=draw.randint(0, 2))
        assert keys_in(first, second, leg(make, draw.randint(1, 5), state)[0]) == expected
        assert len(make()) == len(expected)


@pytest.mark.slow
def test_the_contract_holds_under_workers_and_in_processes(root):
    def make(**ranks):
        return captioned(root, **ranks).where(lambda c: c["words"] > 7).shuffle(5).batched(4, collate=list)

    check(make, expected=[row["text"] for row in TABLE if row["words"] > 7])


def draw_a_number(sample):
    return sample["__key__"], int(sl.rng().integers(1 << 62))


def test_a_segment_has_its_own_seed_in_any_order_and_world_size(root):
    plain = dict(iter(captioned(root).map(draw_a_number)))
    ranks, _ = leg(lambda **ranks: captioned(root, shuffle=True, **ranks).map(draw_a_number), 3)
    assert dict(pair for pairs in ranks for pair in pairs) == plain and len(set(plain.values())) == len(ALL)


def test_a_stage_may_change_a_segment_in_place(tmp_path):
    data = save(tmp_path / "data.parquet", [{"key": "a", "tags": [1]}])
    pipeline = sl.parquet(data).join(save(tmp_path / "rows.parquet", [{"key": "a", "n": 0}] * 3), many=True)
    assert list(pipeline.map(lambda sample: sample["tags"].append(2) or sample["tags"])) == [[1, 2]] * 3


def test_a_sample_without_rows_is_an_error_or_dropped_or_kept_once(root, tmp_path):
    table = save(tmp_path / "some.parquet", [row for row in TABLE if row["key"] != name(4)])
    others = [key for key in ALL if not key.startswith(name(4))]
    with pytest.raises(sl.DataError, match=r"no row for key 'r0004' of .*Of all 10 samples, 1 have none"):
        len(captioned(root, table=table))
    with pytest.warns(sl.ShardlineWarning, match="1 samples have no row"):
        assert keys_in([captioned(root, table=table, options={"missing": "drop"})]) == others
    kept = {each["__key__"]: each["text"] for each in captioned(root, table=table, options={"missing": "keep"})}
    assert kept == {key: key for key in others} | {"r0004#0": None}
    assert keys_in([captioned(root, table=table).subset(drop=[name(4)])]) == others


def test_a_split_keeps_the_segments_of_a_file_together(root):
    sides = [keys_in([side]) for side in captioned(root).split(0.5)]
    assert all(sides) and sorted(sides[0] + sides[1]) == ALL
    assert not {key[:5] for key in sides[0]} & {key[:5] for key in sides[1]}


@pytest.mark.parametrize("option", ["keep", "drop"])
def test_a_subset_refuses_the_key_of_a_segment(root, option):
    for pipeline in captioned(root), source(root).join(root / "durations.parquet").segments(2):
        with pytest.raises(sl.UsageError, match="'r0004#3' names a segment"):
            len(pipeline.subset(**{option: [name(0), "r0004#3"]}))


def test_filters_and_joins_go_before_and_after_it(root, tmp_path):
    scores = save(tmp_path / "scores.parquet", [{"key": key, "score": n} for n, key in enumerate(ALL)])
    classes = save(tmp_path / "classes.parquet", [{"n": n, "even": n % 2 == 0} for n in range(10)])
    for _ in "written", "opened":
        pipeline = source(root).join(root / "durations.parquet").where(lambda c: c["duration"] > 4)
        pipeline = pipeline.join(root / "captions.parquet", many=True).join(scores, stored=tmp_path / "scores.align")
        pipeline = pipeline.join(classes, on="n", match="words").where("even").where(lambda c: c["duration"] < 60)
        expected = [row for row in TABLE if 2 < ROWS[int(row["key"][1:])] < 30 and row["words"] % 2 == 0]
        assert {each["__key__"]: each["score"] for each in pipeline} == {
            row["text"]: ALL.index(row["text"]) for row in expected
        }


def test_samples_that_share_an_id_each_get_all_its_rows(root, tmp_path):
    speakers = save(tmp_path / "speakers.parquet", [{"key": name(n), "speaker": n % 2} for n in range(10)])
    voices = save(tmp_path / "voices.parquet", [{"id": n % 2, "voice": n} for n in range(5)])
    pipeline = source(root).join(speakers).join(voices, on="id", match="speaker", many=True)
    assert [(each["bin"].decode(), each["voice"]) for each in pipeline] == [
        (name(n), voice) for n in range(10) for voice in range(n % 2, 5, 2)
    ]


def test_rows_that_lie_in_the_file_of_another_shard_are_found(root, tmp_path):
    rows = sorted(TABLE, key=lambda row: (row["key"], row["start"]))
    # Each shard's own file has a row for each of its samples, but not all of them.
    for number, piece in (0, rows[:20]), (2, rows[20:40]), (3, rows[40:]):
        save(tmp_path / f"{number}.parquet", piece)
    assert keys_in([captioned(root, table=tmp_path)]) == ALL
    save(tmp_path / "4.parquet", [rows[-1]])
    with pytest.raises(sl.DataError, match=r"4\.parquet is named after no shard"):
        len(captioned(root, table=tmp_path))


def test_keys_may_repeat_from_shard_to_shard_if_each_has_its_file(tmp_path):
    for shard in range(2):
        with sl.ShardWriter(str(tmp_path / f"{shard}.tar")) as writer:
            writer.write({"__key__": "a", "cls": shard})
        save(tmp_path / f"{shard}.parquet", [{"key": key, "shard": shard} for key in "aab" + "a" * shard])
    pipeline = sl.shards([tmp_path / "0.tar", tmp_path / "1.tar"]).join(str(tmp_path / "*.parquet"), many=True)
    assert list(pipeline.decode().to_tuple("cls", "shard")) == [(0, 0)] * 2 + [(1, 1)] * 3


def test_a_stored_alignment_serves_some_shards_and_refuses_another_table(root, tmp_path):
    table, options = save(tmp_path / "table.parquet", TABLE), {"stored": tmp_path / "align"}
    assert keys_in([captioned(root, table=table, options=options)]) == ALL
    last = sl.shards(root / "tar/3.tar").join(table, many=True, **options)
    assert keys_in([last]) == last.column("text").tolist() == [key for key in ALL if key >= name(5)]
    with pytest.raises(sl.StaleIndexError, match="made with many=True"):
        len(source(root).join(table, duplicates="first", **options))
    save(table, TABLE[:-1])
    with pytest.raises(sl.StaleIndexError, match="has changed"):
        len(captioned(root, table=table, options=options))


def test_a_state_is_refused_if_the_rows_are_others(root, tmp_path):
    _, state = leg(partial(captioned, root), 1, steps=9)
    moved = [row | {"key": name(1)} if row["text"] == "r0000#2" else row for row in TABLE]
    for rows, message in (moved, "other samples"), ([row | {"start": 1.0} for row in TABLE], "other values"):
        with pytest.raises(sl.StateError, match=message):
            captioned(root, table=save(tmp_path / "table.parquet", rows)).load_state_dict(state)


@pytest.mark.parametrize("kind", ["tar", "gzip", "files"])
def test_files_are_not_divided_in_the_middle_of_an_epoch(root, kind):
    whole = source(root, kind).join(root / "durations.parquet")
    state = leg(lambda **ranks: whole, 1, steps=3)[1]
    for pipeline in whole.join(root / "captions.parquet", many=True), whole.segments(2):
        with pytest.raises(sl.StateError):
            pipeline.load_state_dict(state)


@pytest.mark.parametrize("kind", ["tar", "gzip"])
def test_a_further_filter_a_dropped_file_and_more_shards_lose_nothing(root, kind):
    urls = [root / kind / f"{shard}.tar{'.gz' * (kind == 'gzip')}" for shard in range(4)]

    def make(files=None, **ranks):
        return sl.shards(urls[:files], **ranks).join(root / "captions.parquet", many=True).shuffle_shards()

    first, state = leg(partial(make, 3), 2, steps=8)
    with pytest.warns(sl.ShardlineWarning, match="The rest keeps its place"):
        rest, _ = leg(lambda **ranks: make(**ranks).where(wordy).subset(drop=[name(2)]), 3, state, strict=False)
    wanted = {row["text"] for row in TABLE if wordy(row) and row["key"] != name(2)}
    assert keys_in(rest) == sorted(wanted - set(keys_in(first)))


def with_words(sample):
    return sample | {"ids": [1] * sample["words"]}


@pytest.mark.parametrize("kind", ["tar", "gzip"])
def test_batches_are_planned_from_the_rows(root, kind):
    def make(**ranks):
        return captioned(root, kind, **ranks).shuffle(30).map(with_words).bucket(24, field="ids", length="words")

    first, state = leg(make, 2, steps=2)
    rest, _ = leg(make, 3, state)
    assert sorted(key for batches in first + rest for batch in batches for key in batch["__key__"]) == ALL
    assert len({len(batches) for batches in rest}) == 1 and len(make()) == sum(1 for _ in make())


def test_rows_are_drawn_by_weight_and_mixed_with_other_sources(root):
    drawn = keys_in([captioned(root).weighted(lambda c: c["words"] == 9, draws=200)])
    assert len(drawn) == 200 and set(drawn) == {row["text"] for row in TABLE if row["words"] == 9}

    def make(**ranks):
        cut = source(root, "files", shuffle=True, **ranks).join(root / "durations.parquet").segments(2)
        return sl.mix([captioned(root, shuffle=True, **ranks), cut])

    first, state = leg(make, 2, steps=11)
    assert keys_in(first, leg(make, 3, state)[0]) == sorted(ALL * 2)


def test_a_lost_file_costs_its_own_segments_and_no_others(tmp_path):
    write_recordings(tmp_path, SIZES, ["files"])
    save(tmp_path / "captions.parquet", TABLE)
    pipelines = {
        how: captioned(tmp_path, "files", shuffle=True, on_error=how).batched(7, collate=list)
        for how in ("raise", "skip", "replace")
    }
    assert all(len(pipeline.column("words")) == 70 for pipeline in pipelines.values())
    (tmp_path / "files" / f"{name(2)}.bin").unlink()
    others = [key for key in ALL if not key.startswith(name(2))]
    with pytest.raises(sl.DataError, match=name(2)):
        list(pipelines["raise"])
    assert keys_in([pipelines["skip"]]) == others
    replaced = keys_in([pipelines["replace"]])
    assert len(replaced) == 70 and sorted(set(replaced)) == others


def test_options_that_contradict_it_are_refused(root):
    with pytest.raises(sl.UsageError, match="cannot choose"):
        captioned(root, options={"duplicates": "first"})
    with pytest.raises(sl.DataError, match="pass many=True"):
        len(source(root).join(root / "captions.parquet"))
