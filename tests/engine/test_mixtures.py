from collections import Counter

import pytest
from shardsets import flat, make_shards, stop_after

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def letters(**sizes):
    return {name: sl.mock(name, size) for name, size in sizes.items()}


def on_ranks(world_size, pipeline):
    return [list(pipeline.split_by_rank(rank=rank, world_size=world_size)) for rank in range(world_size)]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    return make_shards(folder / "a", [700, 500]), make_shards(folder / "b", [900], first=10_000)


@pytest.mark.parametrize("countable", [True, False])
def test_fifty_and_five_samples_end_by_the_stated_rule(countable):
    sources = [source if countable else source.select(bool) for source in letters(a=50, b=5).values()]
    assert Counter(sl.mix(sources, [1, 1])) == {"a": 50, "b": 5}
    first = Counter(sl.mix(sources, [1, 1], until="first"))
    assert first["b"] == 5 and (first["a"] == 5 if countable else first["a"] < 25)
    assert Counter(sl.mix(sources, [1, 3], until="never").slice(1024)) == {"a": 256, "b": 768}


def test_a_mix_of_countable_sources_is_countable_with_repeats():
    mixed = sl.mix(letters(a=10, b=20, c=7), repeats={"a": 2.5, "c": 0})
    assert len(mixed) == 45 and Counter(mixed) == {"a": 25, "b": 20}
    ranks = on_ranks(4, mixed.batched(3))
    assert len(set(map(len, ranks))) == 1 and Counter(x for rank in ranks for b in rank for x in b)["a"] == 25


def test_exact_shares_in_every_batch():
    for until, steps in [("first", 8), ("never", 20)]:
        mixed = sl.mix(letters(a=100, b=71), [3, 1], until=until, exact=8).batched(8).slice(20)
        for batches in on_ranks(2, mixed):
            assert [Counter(batch) for batch in batches] == [{"a": 6, "b": 2}] * steps
            assert len(set(map(tuple, batches))) > 1
    with pytest.raises(sl.UsageError, match="whole numbers"):
        sl.mix(letters(a=1, b=1), [2, 1], exact=8)


def test_one_source_per_batch_and_the_same_on_all_ranks():
    first, second = on_ranks(2, sl.mix(letters(a=101, b=40), batched=4, tag="source"))
    assert all(set(batch) == {name} for batch, name in first + second)
    assert [name for _, name in first] == [name for _, name in second]
    assert Counter(x for batch, _ in first + second for x in batch) == {"a": 101, "b": 40}


def test_a_schedule_counts_the_items_of_all_ranks():
    mixed = sl.mix(letters(a=5, b=5), [1, 0], schedule={100: [0, 1], 160: [1, 1]}, until="never").slice(336)
    for items in on_ranks(2, mixed):
        assert items[:80] == ["a"] * 50 + ["b"] * 30 and Counter(items[80:]) == {"a": 128, "b": 128}


@pytest.mark.parametrize("index", [True, False])
def test_a_source_with_fewer_samples_than_readers(tmp_path, index):
    sources = [make_shards(tmp_path / "a", [40], index=index), make_shards(tmp_path / "b", [2], index=index, first=100)]
    once = on_ranks(5, sl.mix([sl.shards(urls) for urls in sources]))
    assert sorted(number for items in once for number in flat(items)) == [*range(40), 100, 101]
    for items in on_ranks(5, sl.mix([sl.shards(urls) for urls in sources], until="never").slice(40)):
        assert 10 < sum(number >= 100 for number in flat(items)) < 30


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("later", [lambda p: p, lambda p: p.shuffle(300).select(bool).batched(7)])
def test_weights_change_at_a_resume_and_each_source_keeps_its_place(two, index, later):
    def make(weights):
        return later(sl.mix([sl.shards(urls, index=index) for urls in two], weights))

    seen, state = [], None
    for weights, steps in [([9, 1], 20), ([1, 9], 9), ([1, 9], 9)]:
        pipeline = make(weights)
        if state:
            pipeline.load_state_dict(state)
        head, state = stop_after(pipeline, steps)
        seen += flat(head)
    pipeline.load_state_dict(state)
    rest = flat(pipeline)
    assert sorted(seen + rest) == [*range(1200), *range(10_000, 10_900)]
    assert sum(number >= 10_000 for number in rest[600:900]) > 200


def test_an_endless_countable_mix_goes_on_with_its_schedule_on_another_world_size(two):
    def make(rank, world_size):
        sources = [sl.shards(urls, rank=rank, world_size=world_size) for urls in two]
        return sl.mix(sources, [1, 0], schedule={120: [0, 1]}, until="never").batched(10)

    heads = [stop_after(make(rank, 2), 3) for rank in range(2)]
    seen = [number for head, _ in heads for number in flat(head)]
    for rank in range(3):
        pipeline = make(rank, 3)
        pipeline.load_state_dict(heads[0][1])
        rest = flat(stop_after(pipeline, 4)[0])
        assert [number >= 10_000 for number in rest] == [False] * 20 + [True] * 20
        seen += rest
    assert len(set(seen)) == 180


def test_samples_say_their_source_and_a_later_shuffle_reaches_the_sources(two):
    sources = {"a": sl.shards(two[0]), "b": sl.shards(two[1])}
    for combine in (sl.mix, sl.interleave, sl.concat):
        samples = list(combine(sources, tag="from").shuffle(2).slice(50))
        assert all((sample["from"] == "b") == (int(sample["__key__"]) >= 10_000) for sample in samples)
        assert max(number % 10_000 for number in flat(samples)) > 200


def test_misuse_is_refused():
    for build, words in [
        (lambda: sl.mix([]), "one or more"),
        (lambda: sl.mix(letters(a=1, b=1), [1]), "each of the 2"),
        (lambda: sl.mix(letters(a=1, b=1), {"a": 1, "c": 1}), "names"),
        (lambda: sl.mix(letters(a=1, b=1), [1, -1]), "negative"),
        (lambda: list(sl.mix(letters(a=1, b=0), until="never")), "'b' is empty"),
        (lambda: list(sl.concat([sl.mock(0, 1).repeat(), sl.mock(0, 1)])), "endless"),
        (lambda: sl.mix([sl.shards("a", lanes=2), sl.shards("b", lanes=4)]), "different ways"),
    ]:
        with pytest.raises(sl.UsageError, match=words):
            build()


def test_a_tag_never_overwrites_a_field():
    with pytest.raises(sl.UsageError, match="field 'source' already"):
        list(sl.mix([sl.mock({"source": "web"}, 3)], tag="source"))


def test_a_source_that_is_too_small_to_batch_for_every_rank_is_named():
    with pytest.warns(sl.ShardlineWarning) as said:
        ranks = on_ranks(3, sl.mix(letters(a=30, c=2), batched=4))
    assert any("source 'c'" in str(warning.message) for warning in said)
    assert Counter(letter for rank in ranks for batch in rank for letter in batch) == {"a": 30, "c": 2}
