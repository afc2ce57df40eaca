import copy
import json
import shutil

import pytest
from faulty_http import serve
from shardsets import flat, make_shards, stop_after, through_json

import shardline as sl


@pytest.fixture
def urls(tmp_path):
    return make_shards(tmp_path / "data", [10, 10, 10])


def test_the_epoch_advances_with_the_last_item_and_never_on_iter(urls):
    pipeline = sl.shards(urls).shuffle(8).batched(10)
    first = next(iter(pipeline))
    iter(pipeline), iter(pipeline)
    assert pipeline.epoch == 0
    iterator = iter(pipeline)
    assert next(iterator)["__key__"] == first["__key__"]
    next(iterator)
    assert pipeline.epoch == 0
    next(iterator)
    assert pipeline.epoch == 1
    assert next(iter(pipeline))["__key__"] != first["__key__"]
    assert list(iterator) == [] and pipeline.epoch == 1


@pytest.mark.parametrize("index", [True, False])
def test_the_state_at_the_end(urls, index):
    pipeline, resumed = (sl.shards(urls, index=index).shuffle(8).batched(10) for _ in range(2))
    inside = [pipeline.state_dict() for _ in pipeline][-1]
    resumed.load_state_dict(inside)
    assert (resumed.epoch, list(resumed), resumed.epoch) == (0, [], 1)
    resumed.load_state_dict(pipeline.state_dict())
    assert resumed.epoch == 1 and flat(resumed) == flat(pipeline)


def test_a_loaded_position_survives_peeking_and_set_epoch_of_the_same_epoch(urls):
    pipeline = sl.shards(urls).shuffle(8)
    head, state = stop_after(pipeline, 15)
    pipeline.load_state_dict(state)
    next(iter(pipeline))
    pipeline.set_epoch(0)
    assert len(pipeline) == 30 and sorted(flat(head) + flat(pipeline)) == list(range(30))
    pipeline.load_state_dict(state)
    pipeline.set_epoch(1)
    assert len(flat(pipeline)) == 30


@pytest.mark.parametrize("index", [True, False])
def test_what_does_not_fix_the_order_may_change(urls, tmp_path, index):
    pipeline = sl.shards(urls, index=index).shuffle(8).batched(4)
    head, state = stop_after(pipeline, 3)
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    with serve(tmp_path / "moved") as server:
        other = sl.shards(server.url + "/s-{000..002}.tar", index=index, cache=tmp_path / "cache")
        other = other.map(dict).shuffle(8).decode().batched(4).parallel(2, mode="threads").to_device("cpu")
        other.load_state_dict(state)
        assert flat(head) + flat(other) == flat(pipeline)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda urls: sl.shards(urls, seed=1).shuffle(8), "the seed is 0 in the state and 1 here"),
        (lambda urls: sl.shards(urls).shuffle(9), r"Shuffle\(8\).*Shuffle\(9\)"),
        (lambda urls: sl.shards(urls[:2]).shuffle(8), "shards 3 in the state and 2 here"),
        (lambda urls: sl.shards(urls[::-1]).shuffle(8), "names"),
        (lambda urls: sl.shards(urls).subset(fraction=0.5).shuffle(8), "subset"),
        (lambda urls: sl.shards(urls, index=False).shuffle(8), "index"),
    ],
)
def test_a_state_of_other_data_or_another_order_is_refused(urls, build, words):
    with pytest.raises(sl.StateError, match=words):
        build(urls).load_state_dict(stop_after(sl.shards(urls).shuffle(8), 3)[1])


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_another_ranks_state_is_refused_where_it_would_be_wrong(urls):
    state = stop_after(sl.shards(urls, index=False, rank=0, world_size=3), 3)[1]
    for rank, world_size in [(1, 3), (0, 2)]:
        with pytest.raises(sl.StateError, match=r"a position of its own.*merge_states"):
            sl.shards(urls, index=False, rank=rank, world_size=world_size).load_state_dict(state)
    short = stop_after(sl.shards(urls, rank=3, world_size=4), 7)[1]
    with pytest.raises(sl.StateError, match="rank 0's state"):
        sl.shards(urls, rank=0, world_size=4).load_state_dict(short)


def test_damaged_and_newer_states_are_refused(urls):
    pipeline = sl.shards(urls)
    state = stop_after(pipeline, 3)[1]
    for broken in [{}, None, state | {"version": 3}, state | {"layout": [1]}, state | {"steps": "3"}]:
        with pytest.raises(sl.StateError):
            pipeline.load_state_dict(broken)


def test_a_resume_keeps_the_order_when_an_index_appears(tmp_path):
    urls = make_shards(tmp_path, [10, 10, 10], index=False)
    pipeline = sl.shards(urls).shuffle(8)
    head, state = stop_after(pipeline, 12)
    unbroken = flat(pipeline)
    sl.build_index(urls)
    resumed = sl.shards(urls).shuffle(8)
    assert len(resumed) == 30
    resumed.load_state_dict(state)
    assert flat(head) + flat(resumed) == unbroken != flat(sl.shards(urls).shuffle(8))


@pytest.mark.parametrize("index", [True, False])
def test_a_resume_rereads_and_decodes_only_what_was_open(tmp_path, index):
    make_shards(tmp_path, [40] * 10, index=index, filler=10_000)
    decoded = []
    with serve(tmp_path) as server:

        def make():
            return sl.shards(server.url + "/s-{000..009}.tar").shuffle(20).map(decoded.append).batched(10)

        state = stop_after(make(), 37)[1]
        resumed, before, decoded[:] = make(), server.bytes_sent, []
        resumed.load_state_dict(state)
        assert len(list(resumed)) == 3 and len(decoded) == 30
        assert server.bytes_sent - before < 0.15 * 400 * 11_776
    assert len(json.dumps(state)) < 1500


def test_the_next_epoch_is_read_ahead_from_the_second_on_and_changes_nothing(tmp_path):
    make_shards(tmp_path, [20] * 3, filler=1000)
    with serve(tmp_path) as server:
        pipeline = sl.shards(server.url + "/s-{000..002}.tar").shuffle(10)
        orders = [flat(pipeline) for _ in range(3)]
        assert pipeline._progress.driver.runtime.prefetcher.open
        pipeline.set_epoch(1)
        assert flat(pipeline) == orders[1]
        pipeline.close()
        assert not pipeline._progress.driver.runtime.prefetcher.open
    for epoch, order in enumerate(orders):
        local = sl.shards(tmp_path).shuffle(10)
        local.set_epoch(epoch)
        assert flat(local) == order


def test_a_pipe_resumes_but_a_changed_generator_does_not(urls):
    piped = sl.shards(f"pipe:cat {urls[0]}")
    piped.load_state_dict(stop_after(piped, 4)[1])
    assert flat(piped) == list(range(4, 10))
    shorter = sl.shards(urls).compose(lambda items: [next(items)])
    shorter.load_state_dict(stop_after(sl.shards(urls).compose(list), 4)[1])
    with pytest.raises(sl.StateError, match="gave 1 items when replayed"):
        list(shorter)


def test_states_hold_no_path(urls, tmp_path):
    assert tmp_path.name not in json.dumps(through_json(stop_after(sl.shards(urls), 1)[1]))


@pytest.mark.parametrize("index", [True, False])
def test_a_peek_from_inside_the_loop_leaves_it_the_state(urls, index):
    pipeline, states, kept = sl.shards(urls, index=index).shuffle(8), {}, []
    for step, _ in enumerate(pipeline, 1):
        if step == 7:
            next(iter(pipeline))
        if step == 10:
            kept.append(iter(pipeline))
            next(kept[0])
        states[step] = pipeline.state_dict()
    assert pipeline.epoch == 1
    for step in (7, 8, 11):
        pipeline.load_state_dict(states[step])
        assert len(list(pipeline)) == 30 - step


def test_a_copy_has_its_own_epoch(urls):
    pipeline = sl.shards(urls)
    copy.copy(pipeline).set_epoch(5)
    assert pipeline.epoch == 0
