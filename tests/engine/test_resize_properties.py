"""Any pipeline resumes on any world size, and an elastic one gives the same global batches."""

import random
from collections import Counter
from functools import partial
from itertools import zip_longest

import pytest
from shardsets import seeds
from token_pipelines import KINDS, all_data, as_document, build, counted, document, draw, leg, source, tokens

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return all_data(tmp_path_factory.mktemp("documents"))


@pytest.mark.parametrize("seed", seeds(120, quick=24))
def test_every_token_comes_once_over_several_resizes(data, seed):
    recipe, rng = draw(seed), random.Random(seed)
    make = partial(build, recipe, data, **rng.choice([{}, {}, {"lanes": 12}, {"lanes": 4, "elastic": True}]))
    alone = make(rank=0, world_size=1)
    is_countable, expected = _is_countable(make), counted([list(alone)])
    state, legs = None, []
    for number in range(4):
        world_size = rng.choice([1, 2, 3, 4])
        steps = None if number == 3 else rng.randrange(7) if is_countable else rng.choices(range(7), k=world_size)
        items, state = leg(make, world_size, state, steps)
        legs.append(items)
        if state["epoch"]:
            break
    assert counted(*legs) == expected, recipe
    if recipe[1][0] not in ("nothing", "batch"):
        assert sum(each.tokens for each in alone.consumed(state).values()) == expected.total(), recipe


def _is_countable(make):
    pipeline = make(rank=0, world_size=1)
    next(iter(pipeline), None)
    return pipeline.state_dict()["countable"]


@pytest.mark.parametrize("seed", seeds(40, quick=6))
def test_a_rank_resumes_its_own_state_after_a_resize_with_the_same_items(data, seed):
    recipe, rng = draw(seed), random.Random(seed)
    make = partial(build, recipe, data)
    _, state = leg(make, 3, None, 2)
    whole, _ = leg(make, 2, state, None)
    steps = rng.randrange(1, 8)
    for rank in range(2):
        first, second = make(rank=rank, world_size=2), make(rank=rank, world_size=2)
        first.load_state_dict(state)
        head = [item for _, item in zip(range(min(steps, len(whole[rank]))), first)]
        second.load_state_dict(first.state_dict())
        assert list(map(tokens, head + list(second))) == list(map(tokens, whole[rank])), recipe


@pytest.mark.parametrize("seed", seeds(12, quick=1))
def test_an_endless_mixture_finishes_every_cycle(data, seed):
    rng = random.Random(seed)
    kinds = [KINDS[seed % len(KINDS)], rng.choice(KINDS[: seed % len(KINDS)] + KINDS[seed % len(KINDS) + 1 :])]
    options = rng.choice([{}, {"lanes": 4, "elastic": True}])

    def make(**ranks):
        # Each copy of a document is told from the others by the seed of its cycle.
        parts = [source(kind, data[kind]).shuffle(3 + seed % 5).map(as_document) for kind in kinds]
        parts = [part.map(lambda s: s | {"cycle": int(sl.rng().integers(1 << 60))}) for part in parts]
        mixed = sl.mix(parts, [3, 1], until="never").select(lambda s: s["input_ids"][0] // 100 % 5).shuffle(6)
        return mixed.split_by_rank(**ranks, **options)

    def copies(*legs):
        return Counter((item["input_ids"][0], item["cycle"]) for ranks in legs for items in ranks for item in items)

    state, legs = None, []
    for number in range(5):
        world_size = rng.choice([1, 2, 3, 5])
        steps = 1800 // world_size if number == 4 else rng.choices([1, 5, 30, 90], k=world_size)
        items, state = leg(make, world_size, state, steps)
        legs.append(items)
    seen, early = copies(*legs), copies(leg(make, 1, None, 700)[0])
    assert max(seen.values()) == 1 and not early - seen


def global_steps(ranks, per_step):
    """The sorted tokens of each step, in which a rank takes so many items."""
    steps = [[items[at : at + per_step] for at in range(0, len(items), per_step)] for items in ranks]
    return [sorted(tokens(list(step))) for step in zip_longest(*steps, fillvalue=[])]


@pytest.mark.parametrize("seed", seeds(48, quick=12))
def test_an_elastic_pipeline_has_the_same_global_batches_on_any_divisor_and_across_a_resume(data, seed):
    (tree, (ending, number)), rng = draw(seed), random.Random(seed)
    ending = {"batch": "nothing", "pack, shuffle, batch": "pack", "whole": "pack"}.get(ending, ending)
    length = rng.choice([None, 12])

    def make(rank, world_size):
        pipeline = build((tree, (ending, number)), data, rank=rank, world_size=world_size, lanes=4, elastic=True)
        pipeline = pipeline.select(bool).batched(8 // world_size, collate=list)
        return pipeline.with_epoch(length) if length else pipeline

    whole, steps = global_steps(leg(make, 1, None, None)[0], 1), rng.randrange(1, 4)
    for world_size in (2, 4):
        head, state = leg(make, world_size, None, min(steps, len(whole) - 1))
        rest, _ = leg(make, rng.choice([size for size in (1, 2, 4) if size != world_size]), state, None)
        assert global_steps(head, 1) + global_steps(rest, 1) == whole, (tree, ending)


def test_the_helpers_follow_tokens():
    assert tokens([{"input_ids": [[0, 5]], "__pad__": False}, {"input_ids": [7], "__pad__": True}]) == [5]
    assert not set(document(3)) & set(document(4))


def everything(*legs):
    return Counter(item for ranks in legs for items in ranks for item in items)


@pytest.mark.parametrize("finished", [0, 1])
def test_a_rank_that_has_left_its_loop_has_nothing_left(finished):
    def make(**ranks):
        return sl.dataset(range(10), **ranks).repeat(5).select(lambda _: True)

    steps = [None if rank == finished else 1 for rank in range(2)]
    first, state = leg(make, 3, None, [1, 4, 2])
    second, state = leg(make, 2, state, steps)
    assert everything(first, second, leg(make, 3, state, None)[0]) == dict.fromkeys(range(10), 5)
    countable = partial(sl.dataset, range(20))
    head, state = leg(countable, 2, None, steps)
    assert everything(head, leg(countable, 2, state, None)[0]) == dict.fromkeys(range(20), 1)
    with pytest.raises(sl.StateError, match="saved at one step"):
        countable().load_state_dict(state)


def test_weights_that_changed_within_an_open_window_survive_a_resize():
    def make(weights, **ranks):
        a, b, c = (sl.dataset(range(start, start + 600)) for start in (0, 1000, 2000))
        return sl.mix([sl.mix([a, b], weights), c], [1, 1]).select(lambda _: True).shuffle(20).split_by_rank(**ranks)

    first, state = leg(partial(make, [1, 1]), 2, None, 3)
    second, state = leg(partial(make, [1, 9]), 2, state, 2)
    assert list(everything(first, second, leg(partial(make, [1, 9]), 3, state, None)[0]).values()) == [1] * 1800
