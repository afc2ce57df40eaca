import pytest
from shardsets import flat, make_shards

import shardline as sl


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
