import time

import pytest
from faulty_http import serve
from torch.utils.data import DataLoader

import shardline as sl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    with sl.ShardWriter(str(folder / "%d.tar"), max_count=12) as writer:
        for n in range(24):
            writer.write({"__key__": f"{n:03d}", "cls": n, "bin": bytes(10_000)})
    return folder


def slow(sample):
    time.sleep(0.03)
    return sample


def stats_of(pipeline):
    assert len(list(pipeline)) == 6
    pipeline.close()
    return pipeline.stats()


def rows(stats):
    return {row.name: row for row in stats.stages}


def test_a_slow_network_is_named(folder):
    with serve(folder, rate=150_000) as server:
        stats = stats_of(sl.shards(server.url + "/{0..1}.tar", index=False).decode().batched(4).parallel(2))
    assert stats.bottleneck == "ListShards"
    assert "network" in stats.advice and "connections" in stats.advice
    assert 240_000 <= rows(stats)["ListShards"].fetched <= server.bytes_sent


@pytest.mark.parametrize(("workers", "setting"), [(0, ".parallel() after it"), (2, "parallel(2)")])
def test_a_slow_map_is_named(folder, workers, setting):
    samples = sl.shards(folder).decode().map(dict).map(slow)
    stats = stats_of(samples.batched(4).parallel(workers, mode="threads"))
    assert stats.bottleneck == "Map_2"
    assert rows(stats)["Map_2"].busy >= 24 * 0.03
    assert "Bottleneck: Map(slow)" in str(stats) and setting in str(stats)


def test_a_slow_consumer_is_named_and_a_stretch_can_be_taken(folder):
    pipeline = sl.shards(folder).decode().batched(4)
    assert pipeline.stats().bottleneck is None
    before = stats_of(pipeline)
    for _ in pipeline:
        time.sleep(0.25)
    stats = pipeline.stats() - before
    assert stats.bottleneck == "consumer"
    assert [row.items for row in stats.stages[1:]] == [24, 6]
    assert stats.as_dict().keys() == before.as_dict().keys()
    assert stats.as_dict("x.")["x.Decode/items"] == 24
    assert stats.as_dict()["data/waited"] == stats.waited < before.waited
    with pytest.raises(sl.UsageError, match="one pipeline"):
        stats - sl.shards(folder).stats()


def test_dataloader_workers_report_to_the_training_process(folder):
    def picky(sample):
        return slow(sample) if 1 / (sample["cls"] % 8) else None

    pipeline = sl.shards(folder).decode().map(picky, on_error="skip")
    assert len(list(DataLoader(pipeline, batch_size=None, num_workers=2))) == 21
    stats = pipeline.stats()
    assert (rows(stats)["Map"].items, rows(stats)["Map"].skips) == (21, 3)
    assert rows(stats)["ListShards"].bytes >= 240_000
    assert stats.waited is None and stats.workers_busy > 0
    assert stats.bottleneck == "Map" and "num_workers" in stats.advice


def test_retries_and_cache_hits_are_counted(folder, tmp_path):
    with serve(folder, reset=1.0, max_faults=2) as server:
        pipeline = sl.shards(server.url + "/{0..1}.tar", index=False, cache=tmp_path).batched(4)
        first = stats_of(pipeline)
        second = stats_of(pipeline) - first
    assert rows(first)["ListShards"].retries == 2
    assert rows(second)["ListShards"].cache_hits >= 2
    assert rows(second)["ListShards"].retries == rows(second)["ListShards"].cache_misses == 0
