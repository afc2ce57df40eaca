import time

import pytest
from shardsets import flat, make_shards, stop_after
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("loader"), [10, 7, 13])


def test_one_shard_reaches_two_workers(urls):
    loader = DataLoader(sl.shards(urls[0], index=False), batch_size=None, num_workers=2)
    assert sorted(flat(loader)) == list(range(10))
    loader = DataLoader(sl.shards(urls[0]).split_by_worker(False), batch_size=None, num_workers=2)
    assert sorted(flat(loader)) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(("persistent", "context"), [(False, "fork"), (True, "fork"), (True, "spawn")])
def test_epochs_reach_workers_and_passes_differ_without_them(urls, persistent, context):
    pipeline = sl.shards(urls, rank=1, world_size=2).shuffle(4).map(lambda sample: sample).batched(4)
    loader = DataLoader(pipeline, None, num_workers=2, persistent_workers=persistent, multiprocessing_context=context)
    first, second = flat(loader), flat(loader)
    assert first != second and sorted(first) == sorted(second)
    shares = []
    for epoch in (5, 6, 5):
        pipeline.set_epoch(epoch)
        batches = list(loader)
        assert [batch["__key__"] for batch in batches] == [pipeline.keys(s, workers=2) for s in range(len(loader))]
        shares.append(flat(batches))
    assert shares[0] == shares[2] and set(shares[0]) != set(shares[1])


def test_under_workers_the_parent_refuses_a_state_but_has_the_counts(urls):
    pipeline = sl.shards(urls).map(lambda sample: 1 / (int(sample["__key__"]) % 10), on_error="skip")
    state = stop_after(sl.shards(urls), 3)[1]
    assert len(list(DataLoader(pipeline, None, num_workers=2))) == 27
    assert pipeline.skipped == 3
    with pytest.raises(sl.StateError, match="StatefulDataLoader"):
        pipeline.state_dict()
    pipeline.load_state_dict(state)
    with pytest.raises(sl.StateError, match="StatefulDataLoader"):
        list(DataLoader(pipeline, None, num_workers=2))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(("index", "set_epoch"), [(True, True), (False, False)])
def test_stateful_dataloader(urls, workers, persistent, index, set_epoch):
    def make():
        pipeline = sl.shards(urls, index=index).shuffle(6).batched(4)
        if set_epoch:
            pipeline.set_epoch(3)
        return StatefulDataLoader(pipeline, batch_size=None, num_workers=workers, persistent_workers=persistent)

    loader, batches, states = make(), [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    for step in (0, 4, len(batches) - 1):
        resumed = make()
        resumed.load_state_dict(states[step])
        assert flat(resumed) == flat(batches[step + 1 :])
    assert sorted(flat(resumed)) == list(range(30))
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    following = flat(resumed)
    assert sorted(following) == list(range(30))
    assert following != flat(batches) or (set_epoch and workers)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_keeps_one_epoch_if_set_epoch_comes_while_its_workers_start(urls, persistent):
    class Late(IterableDataset):
        def __iter__(self):
            time.sleep(0.3 * get_worker_info().id)
            return iter(pipeline)

    pipeline = sl.shards(urls).shuffle(4).batched(4)
    loader = DataLoader(Late(), None, num_workers=2, persistent_workers=persistent)
    pipeline.set_epoch(0)
    for epoch in range(2):
        batches = iter(loader)
        first = next(batches)
        pipeline.set_epoch(epoch + 1)
        expected = [pipeline.keys(step, epoch=epoch, workers=2) for step in range(8)]
        assert [batch["__key__"] for batch in (first, *batches)] == expected
