import random
from itertools import islice

import numpy as np
import pytest
from shardsets import flat, make_shards

import shardline as sl
from shardline.engine.ordering import spans
from shardline.engine.ordering.dealing import Portion, deal_parts, taken_in_turn
from shardline.engine.ordering.order import Blocks, Permutation, Runs
from shardline.sources.shards.catalog import ShardCatalog


@pytest.mark.parametrize("size", [0, 1, 2, 65_536, 65_537, 131_071, 131_072, 300_001])
@pytest.mark.parametrize("block", [1, 3, 1000])
def test_blocks_are_a_permutation(size, block):
    assert np.array_equal(np.sort(Blocks(size, block, seed=size).at(np.arange(size))), np.arange(size))


def test_a_large_permutation_mixes_as_a_uniform_one_does():
    size = 1_000_003
    numbers = Permutation(size, seed=1).at(np.arange(size))
    for first, second in [(np.arange(size), numbers), (numbers[:-1], numbers[1:]), (numbers[:-1024], numbers[1024:])]:
        cells = np.histogram2d(first, second, 32)[0]
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 1200  # Chi-square, with 961 degrees of freedom.


@pytest.mark.parametrize("seed", range(30))
def test_spans_and_runs_agree_with_sets_and_lists(seed):
    r = random.Random(seed)
    chosen = sorted(r.sample(range(40), r.randint(0, 40)))
    some = spans.singles(np.array(chosen, np.int64))
    assert spans.members(some).tolist() == chosen
    assert spans.members(spans.complement(some, 40)).tolist() == sorted(set(range(40)) - set(chosen))
    runs = Runs(np.array([[0, 7], [7, 7], [7, 30], [30, 40]])).permuted(seed)
    whole, selected = runs.at(np.arange(40)), runs.select(some)
    assert selected.at(np.arange(selected.size)).tolist() == whole[chosen].tolist()


@pytest.mark.parametrize("seed", range(30))
def test_taking_in_turn_agrees_with_doing_it(seed):
    r = random.Random(seed)
    counts = [r.randint(0, 6) for _ in range(r.randint(1, 5))]
    turns = [stream for level in range(6) for stream, count in enumerate(counts) if count > level]
    for drawn, taken in enumerate(taken_in_turn(counts, np.arange(len(turns) + 1)).tolist()):
        assert taken == [list(islice(turns, drawn)).count(stream) for stream in range(len(counts))]


@pytest.mark.parametrize(("parts", "ranks", "workers"), [(1, 3, 2), (7, 3, 2), (5, 8, 3), (8, 4, 2)])
def test_portions_cover_every_row_once(parts, ranks, workers):
    hands = [deal_parts([Portion(part) for part in range(parts)], rank, ranks) for rank in range(ranks)]
    portions = [portion for hand in hands for worker in range(workers) for portion in deal_parts(hand, worker, workers)]
    rows = sorted((portion.part, row) for portion in portions for row in portion.rows(0, 50).tolist())
    assert rows == [(part, row) for part in range(parts) for row in range(50)]


def test_one_shuffled_shard_is_read_a_block_at_a_time(tmp_path, monkeypatch):
    (path,) = make_shards(tmp_path, [320], filler=1000)
    requests, read = [], ShardCatalog.read
    monkeypatch.setattr(ShardCatalog, "read", lambda self, part, rows: requests.append(rows) or read(self, part, rows))
    assert sorted(flat(sl.shards(path).shuffle(4))) == list(range(320))
    assert len(requests) > 4 and all((np.diff(rows) > 0).all() for rows in requests)
