import pickle
import random
import tracemalloc

import numpy as np
import pytest
from shardsets import flat, make_shards

import shardline as sl
from shardline.stages import Subset, key_sets


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return sl.shards(make_shards(tmp_path_factory.mktemp("subsets"), [100, 100, 200]))


def test_a_part_divides_again(samples):
    for half in (*samples.split(0.5), samples.subset(fraction=0.5)):
        for quarter in (*half.split(0.5), *half.fold(0, of=2), half.subset(fraction=0.5)):
            assert 70 < len(quarter) < 130


def test_keys_to_drop_that_match_nothing_get_a_warning(samples):
    with pytest.warns(sl.ShardlineWarning, match="None of the keys to drop.*as a string"):
        assert len(samples.subset(drop=[1, 2])) == 400


def test_a_later_shuffle_does_not_change_what_a_slice_keeps(samples):
    head = samples.slice(10).shuffle(5)
    first, second = flat(head), flat(head)
    assert first != second and sorted(first) == sorted(second) == list(range(10))
    assert sorted(flat(samples.slice(10, None).shuffle(5))) == list(range(10, 400))


@pytest.mark.filterwarnings("error::shardline.ShardlineWarning")
def test_an_endless_source_that_a_filter_empties_gets_a_warning(samples):
    with pytest.raises(sl.ShardlineWarning, match="nothing for 10,000 samples"):
        next(iter(samples.repeat().select(lambda _: False)))


MANY = 20_000  # more than one block of packed keys
KINDS = {
    "numbered": lambda number: f"{number:09}",
    "uids": lambda number: f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}",
    "odd text": lambda number: ["", "é\n", "\udcff", "\udcc3\udca9", "図"][number % 5] + str(number // 5 or ""),
    "integers": lambda number: (number - 50) * 2**40 - 1,
    "with NUL": lambda number: f"a\0{number}",
    "huge integers": lambda number: number * 2**60,
    "mixed": lambda number: number if number % 2 else str(number),
}


@pytest.mark.parametrize("kind", KINDS)
def test_many_keys_match_as_a_set_does(kind):
    everything = list(map(KINDS[kind], range(2 * MANY)))
    given = random.Random(0).choices(everything, k=2 * MANY)
    members, kept = set(given), pickle.loads(pickle.dumps(key_sets.key_set(iter(given))))
    assert len(kept) == len(members) and set(kept) == members and given[-1] in kept and "absent" not in kept
    asked = [*everything[:MANY], None, 0.5, float("nan"), 2**70, -1.0, np.int64(-1), "-1", (1,)]
    matcher = key_sets.matcher(kept)
    assert matcher.match(asked).tolist() == [key in members for key in asked]
    assert matcher.match([]).tolist() == []
    assert set(matcher.unmatched()) == members.difference(asked)


def test_keys_that_share_half_their_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr(key_sets, "hash", lambda key: hash(key) if key[-1] == "\0" else int(key) // 8, raising=False)
    matcher = key_sets.matcher(key_sets.key_set(map(str, range(0, MANY, 2))))
    assert np.flatnonzero(matcher.match(list(map(str, range(MANY + 9))))).tolist() == list(range(0, MANY, 2))


@pytest.mark.parametrize("kind", ["numbered", "uids", "integers"])
@pytest.mark.parametrize("option", ["keep", "drop"])
def test_many_keys_take_under_20_bytes_each(kind, option):
    numbers = random.Random(0).sample(range(10**6), MANY)
    tracemalloc.start()
    try:
        subset = Subset(**{option: list(map(KINDS[kind], numbers))})
        assert tracemalloc.get_traced_memory()[0] < 20 * len(getattr(subset, option))
    finally:
        tracemalloc.stop()


def test_many_keys_choose_samples_and_report_those_that_are_absent(samples):
    absent = [f"x{number:05}" for number in range(MANY)]
    assert flat(samples.subset(drop=[*absent, *(f"{number:06}" for number in range(3, 400))])) == [0, 1, 2]
    assert list(sl.dataset(range(2 * MANY)).subset(keep=np.arange(5, MANY)).subset(drop=range(8, MANY))) == [5, 6, 7]
    with pytest.raises(sl.UsageError, match=f"{MANY} of the keys to keep are not in the data, such as 'x00000'"):
        len(samples.subset(keep=["000001", *absent[::-1]]))
    with pytest.warns(sl.ShardlineWarning, match="None of the keys to drop is in the data, such as 'x00000'"):
        assert len(samples.subset(drop=absent[::-1])) == 400


@pytest.mark.parametrize("count", [3, 150, MANY - 1])
def test_a_long_list_to_drop_tells_what_it_began_with(count):
    keys = list(map(KINDS["uids"], range(MANY)))
    now = pickle.loads(pickle.dumps(Subset(drop=keys[:2] + keys)))
    assert now.summary() == [MANY, ""]
    assert set(now.as_it_was(Subset(drop=keys[:count]).summary()).drop) == set(keys[:count])
