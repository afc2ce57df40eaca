"""load_state_dict(strict=False) with other sources, more files and more dropped keys."""

import random
from collections import Counter
from functools import partial

import pytest
from shardsets import seeds
from token_pipelines import KINDS, SIZES, all_data, as_document, counted, document, leg, source, write

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
ENDINGS = {
    "countable": lambda p: p.batched(2, collate=list),
    "filtered": lambda p: p.select(bool).batched(2, collate=list),
    "packed": lambda p: p.select(bool).pack(9).batched(2),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return all_data(tmp_path_factory.mktemp("documents"))


def tokens_of(numbers):
    return {token for number in numbers for token in document(number)}


def all_of(kind):
    return tokens_of(range(first := 1000 * (KINDS.index(kind) + 1), first + sum(SIZES)))


def through(makes, rng, steps=(1, 2, 3)):
    """Some steps of each pipeline on a random world size, and the rest of the last."""
    state, legs = None, []
    for make in (*makes, makes[-1]):
        items, state = leg(
            make, rng.choice([1, 2, 3]), state, rng.choice(steps) if len(legs) < len(makes) else None, False
        )
        legs.append(items)
    return legs


@pytest.mark.parametrize("seed", seeds(42, quick=7))
def test_new_files_join_the_rest_of_the_epoch(tmp_path, seed):
    kind, ending, rng = KINDS[1 + seed % 7], ENDINGS[list(ENDINGS)[seed % 3]], random.Random(seed)
    urls = write(tmp_path / "data", kind, 0, [13, 31, 4, 22, 9, 6])

    def make(files, **ranks):
        return ending(source(kind, urls[:files], **ranks).shuffle(5).map(as_document))

    seen = counted(*through([partial(make, files) for files in (3, 5, 6)], rng))
    assert set(seen) == tokens_of(range(85)) and max(seen.values()) == 1


@pytest.mark.parametrize("seed", seeds(48, quick=6))
@pytest.mark.filterwarnings("always::shardline.ShardlineWarning")
def test_a_mixture_gains_and_loses_sources(data, seed, recwarn):
    rng, ending = random.Random(seed), ENDINGS[list(ENDINGS)[seed % 3]]
    a, b, c, d = rng.sample(KINDS if seed % 3 else ["dataset", "indexed", "counted gzip", "parquet"], 4)

    def make(kinds, **ranks):
        parts = {kind: source(kind, data[kind]).shuffle(4).map(as_document) for kind in kinds}
        return ending(sl.mix(parts, {kind: 1 + len(kind) % 3 for kind in kinds}).shuffle(6).split_by_rank(**ranks))

    legs = through([partial(make, kinds) for kinds in ([a, b, c], [d, c, a], [a, d, c])], rng)
    seen, later = counted(*legs), counted(*legs[1:])
    lost = {token // 100 for token in (all_of(a) | all_of(c) | all_of(d)) - set(seen)}
    # Where a source without a count ended within an open window, nothing says at which of its places.
    reported = sum("open window or document is left out" in str(warning.message) for warning in recwarn)
    assert max(seen.values()) == 1 and len(lost) <= 6 * reported * (b in ("plain", "gzip", "jsonl", "jsonl gzip"))
    assert not all_of(b) & set(later)


@pytest.mark.parametrize("way", ["set", "long list", "further subset"])
@pytest.mark.parametrize("ending", ["countable", "filtered"])
def test_keys_that_are_dropped_later_never_come(way, ending):
    first = list(range(0, 600, 2 if way == "long list" else 30))
    more = list(range(1, 600, 6))

    def make(later, **ranks):
        samples = sl.dataset(range(600), **ranks)
        if way == "further subset":
            samples = samples.subset(drop=first).subset(drop=later) if later else samples.subset(drop=first)
        else:
            samples = samples.subset(drop=set(first + later) if way == "set" else first + later)
        return ENDINGS[ending](samples.shuffle(50).map(as_document))

    head, *rest = through([partial(make, []), partial(make, more)], random.Random(1))
    head, rest = counted(head), counted(*rest)
    assert set(rest) == tokens_of(set(range(600)) - {*first, *more}) - set(head) and max(rest.values()) == 1


def test_it_says_what_changed_and_refuses_what_it_cannot_follow(data):
    def make(names, files=5, seed=0, **ranks):
        return sl.mix({name: sl.shards(data["plain"][:files], seed=seed) for name in names}).split_by_rank(**ranks)

    _, state = leg(partial(make, "ab", 4), 2, None, 3)
    with pytest.raises(sl.StateError, match="strict=False"):
        make("ac").load_state_dict(state)
    with pytest.warns(sl.ShardlineWarning, match="'b' is gone; source 'c' is new; source 'a' has 1 more files"):
        make("ac").load_state_dict(state, strict=False)
    with pytest.raises(sl.StateError, match="List new files after the old"):
        sl.mix({name: sl.shards(data["plain"][::-1]) for name in "ab"}).load_state_dict(state, strict=False)
    with pytest.raises(sl.StateError, match="the seed"):
        make("ac", seed=1).load_state_dict(state, strict=False)


def test_a_window_that_cannot_be_put_together_without_a_source_is_reported():
    def make(names, **ranks):
        parts = {name: sl.dataset([f"{name}{n}" for n in range(40)]) for name in names}
        return sl.mix(parts).select(lambda item: int(item[1:]) % 3).shuffle(10).split_by_rank(**ranks)

    (head,), state = leg(partial(make, "ab"), 1, None, 3)
    with pytest.warns(sl.ShardlineWarning, match="open window or document is left out.*weight 0"):
        (rest,), _ = leg(partial(make, "a"), 1, state, None, False)
    assert len(set(head + rest)) == len(head + rest) and len(rest) >= 26 - 10


def numbers_of(*legs):
    return Counter(item for ranks in legs for items in ranks for item in items)


def test_a_fraction_of_a_new_source_comes_and_a_grown_one_is_refused(data):
    def make(names, files=3, **ranks):
        parts = {"a": sl.shards(data["indexed"][:files]).to_tuple("cls"), "c": sl.dataset(range(20))}
        mixed = sl.mix({name: parts[name] for name in names}, repeats=dict.fromkeys(names, 1.5))
        return mixed.select(lambda _: True).split_by_rank(**ranks)

    _, state = leg(partial(make, "a"), 2, None, 2)
    assert sum(isinstance(n, int) for items in leg(partial(make, "ac"), 3, state, None, False)[0] for n in items) == 30
    with pytest.raises(sl.StateError, match="fixed by its old size"):
        make("a", 5).load_state_dict(state, strict=False)


@pytest.mark.parametrize("filtered", [False, True])
def test_a_name_that_comes_back_is_a_new_source(filtered):
    def make(starts, **ranks):
        parts = {name: sl.dataset(range(start, start + 20 + start // 100)) for name, start in starts.items()}
        mixed = sl.mix(parts).shuffle(8).split_by_rank(**ranks)
        return mixed.select(lambda _: True) if filtered else mixed

    stages = [{"a": 0, "c": 100}, {"a": 0}, {"a": 0, "c": 900}]
    seen = numbers_of(*through([partial(make, starts) for starts in stages], random.Random(0), steps=[2]))
    assert max(seen.values()) == 1 and {n for n in seen if not 100 <= n < 200} == {*range(20), *range(900, 929)}
