import itertools
import pickle
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


class Counting:
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        self.loaded.append(index)
        return index, random.random(), torch.rand(1).item()


def on_ranks(make, world_size):
    return [list(make(rank=rank, world_size=world_size)) for rank in range(world_size)]


@pytest.mark.parametrize("size", [0, 1, 2, 7, 12])
@pytest.mark.parametrize("drop_last", [False, True])
def test_strided_shares_are_those_of_distributed_sampler(size, drop_last):
    for rank in range(5):
        ours = sl.Sampler(
            size, shuffle=False, share="strided", drop_last=drop_last, pad=not drop_last, rank=rank, world_size=5
        )
        theirs = DistributedSampler(range(size), 5, rank, shuffle=False, drop_last=drop_last)
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_contiguous_and_strided_shares_keep_the_remainder():
    assert on_ranks(lambda **r: sl.dataset(range(7), **r), 3) == [[0, 1, 2], [3, 4], [5, 6]]
    assert on_ranks(lambda **r: sl.dataset(range(7), share="strided", **r), 3) == [[0, 3, 6], [1, 4], [2, 5]]
    assert on_ranks(lambda **r: sl.dataset(range(7), share="strided", lanes=4, **r), 2) == [[0, 2, 4, 6], [1, 3, 5]]


@pytest.mark.parametrize(
    "options", [{}, {"run_length": 4}, {"share": "strided", "pad": True}, {"weights": range(31), "draws": 50}], ids=str
)
def test_the_sampler_has_the_datasets_orders(options):
    options = {"seed": 5, "rank": 1, "world_size": 2, **options}
    sampler, pipeline = sl.Sampler(range(31), **options), sl.dataset(range(31), shuffle=True, **options)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert [first, second] == [list(pipeline), list(pipeline)]
    sampler.set_epoch(0)
    assert list(pickle.loads(pickle.dumps(sampler))) == first
    pipeline.set_epoch(0)
    assert list(sl.Sampler(31, limit=70, **options)) == list(pipeline.with_epoch(70))


def test_orders_are_pinned():
    assert list(sl.Sampler(9)) == [2, 3, 8, 5, 4, 0, 1, 6, 7]
    assert list(sl.Sampler(3, weights=[1, 2, 3], draws=8)) == [2, 0, 2, 2, 2, 1, 2, 0]


def test_endless_has_a_fresh_permutation_in_each_pass():
    sampler = sl.Sampler(20, endless=True)
    passes = np.array(list(itertools.islice(sampler, 60))).reshape(3, 20)
    assert (np.sort(passes) == np.arange(20)).all()
    assert len(np.unique(passes, axis=0)) == 3
    with pytest.raises(TypeError, match="endless"):
        len(sampler)


def test_a_permutation_takes_constant_memory():
    tracemalloc.start()
    try:
        some = list(itertools.islice(sl.dataset(range(10**12), shuffle=True), 1000))
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
    assert len(set(some)) == 1000
    assert 0.45e12 < np.mean(some) < 0.55e12


def test_runs_stay_together():
    order = list(sl.Sampler(42, run_length=4))
    assert sorted(order) == list(range(42)) != order
    assert all(order[at - 1] == index - 1 for at, index in enumerate(order) if index % 4)


def test_weights_set_the_odds():
    counts = Counter(sl.Sampler(5, weights=torch.tensor([0, 1, 0, 3.0, 0]), draws=20_000))
    assert set(counts) == {1, 3}
    assert counts[3] == pytest.approx(15_000, abs=300)


def test_an_index_drawn_twice_is_augmented_in_two_ways():
    pipeline = sl.dataset(Counting(2), weights=[0, 1], draws=20)
    assert pipeline.keys(7) == [1]
    assert len(set(pipeline)) == 20


def test_a_resume_loads_nothing_twice():
    data = Counting(100)
    pipeline = sl.dataset(data, shuffle=True).batched(10)
    pipeline.skip(9)
    assert sorted(next(iter(pipeline))[0].tolist()) == sorted(data.loaded)


def test_a_shuffle_holds_indices_and_not_samples():
    data = Counting(1000)
    next(iter(sl.dataset(data).shuffle(500)))
    assert len(data.loaded) == 1


def test_a_failure_names_the_index_and_can_be_skipped():
    data = {0: "a", 2: "c", 5: "f"}
    with pytest.raises(sl.DataError, match="item 1: KeyError"):
        list(sl.dataset(data))
    pipeline = sl.dataset(data, on_error="skip")
    assert (list(pipeline), pipeline.skipped) == (["a", "c"], 1)


def test_a_split_goes_by_index():
    train, held = sl.dataset(range(50), shuffle=True).split(0.3)
    assert 0 < len(held) < len(train)
    assert sorted([*train, *held]) == list(range(50))


def test_other_weights_do_not_resume():
    pipeline = sl.dataset(range(3), weights=[1, 2, 3])
    next(iter(pipeline))
    with pytest.raises(sl.StateError, match="weights"):
        sl.dataset(range(3), weights=[1, 2, 4]).load_state_dict(pipeline.state_dict())


@pytest.mark.parametrize(("workers", "steps"), [(0, 2), (0, 5), (2, 5)])
def test_the_sampler_resumes_under_a_stateful_loader(workers, steps):
    def loader():
        return StatefulDataLoader(range(20), 3, sampler=sl.Sampler(20), num_workers=workers)

    first, second, batches = loader(), loader(), []
    list(first)
    for batch in first:
        batches.append(batch.tolist())
        if len(batches) == steps:
            state = first.state_dict()
    second.load_state_dict(state)
    assert [batch.tolist() for batch in second] == batches[steps:]
    assert [batch.tolist() for batch in second] == [batch.tolist() for batch in first]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.dataset(iter([1])), "sl.iterable"),
        (lambda: sl.dataset(ChainDataset([])), "sl.iterable"),
        (lambda: sl.dataset("train.tar"), "sl.shards"),
        (lambda: sl.dataset([1], share="random"), "share must be"),
        (lambda: sl.dataset([1], pad=True, drop_last=True), "Choose one"),
        (lambda: sl.dataset([1], run_length=2, share="strided"), "contiguous"),
        (lambda: sl.dataset([1], draws=2), "with_epoch"),
        (lambda: sl.dataset([1], weights=[1, 2]), "each of the 1 samples"),
        (lambda: sl.dataset([1, 2], weights=[1, float("nan")]), r"weights\[1\] is nan"),
        (lambda: sl.dataset([1, 2], weights=[-1, 1]), r"weights\[0\]"),
        (lambda: sl.dataset([1], weights=[0]), "above 0"),
        (lambda: sl.dataset([1], weights=[1]).subset(fraction=0.5), "weight of 0"),
        (lambda: sl.tensors(5, 2), "torch.arange"),
        (lambda: sl.tensors(torch.ones(4, dtype=torch.bool), 2), "nonzero"),
        (lambda: sl.tensors({"a": ["x"]}, 2), r"ids\['a'\]"),
        (lambda: sl.tensors([1], 0), "batch size"),
    ],
)
def test_misuse(make, message):
    with pytest.raises(sl.UsageError, match=message):
        list(make())


def test_an_unknown_option():
    with pytest.raises(TypeError, match=r"dataset\(\) got an unexpected keyword argument 'cache'"):
        sl.dataset([1], cache="here")


def test_tensors_give_contiguous_shares_in_equal_steps():
    batches = on_ranks(lambda **r: sl.tensors(np.arange(9, dtype=np.int32), 4, **r), 2)
    assert [torch.cat(rank).tolist() for rank in batches] == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]
    assert [len(rank) for rank in batches] == [2, 2]
    assert batches[0][0].dtype == torch.int32


def test_tensors_shuffle_whole_rows_and_never_alias_them():
    edges = torch.arange(200_000).reshape(-1, 2)
    pipeline = sl.tensors(edges, 1024, shuffle=True)
    first, second = torch.cat(list(pipeline)), torch.cat(list(pipeline))
    assert not torch.equal(first, second)
    assert torch.equal(first[first[:, 0].argsort()], edges)
    next(iter(sl.tensors(edges, 4))).zero_()
    assert edges[1].tolist() == [2, 3]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_stay_on_their_device(device):
    pipeline = sl.tensors(torch.arange(5, device=device), 2, shuffle=True, pad=True)
    assert [(ids.device.type, mask.device.type) for ids, mask in pipeline] == [(device, device)] * 3


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_share_one_copy_of_the_ids(method):
    ids = torch.arange(8)
    where = ids.data_ptr()
    pipeline = sl.tensors(ids, 2).map(lambda batch: (batch, ids.data_ptr() == where or ids.is_shared()))
    batches = list(DataLoader(pipeline, batch_size=None, num_workers=1, multiprocessing_context=method))
    assert [(batch.tolist(), shared) for batch, shared in batches] == [([n, n + 1], True) for n in range(0, 8, 2)]


def test_the_ids_are_not_sent_to_a_pool():
    class Unsendable(torch.Tensor):
        def __reduce_ex__(self, protocol):
            raise TypeError("sent")

    ids = torch.arange(4).as_subclass(Unsendable)
    pipeline = sl.tensors(ids, 2).compose(lambda batches: (batch.tolist() for batch in batches)).map(sum).parallel(1)
    assert list(pipeline) == [1, 5]
    pipeline.close()
