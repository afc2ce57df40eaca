"""Programs that read and filter give on the drop-in what they give on webdataset."""

import io
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from dropin_kit import BOTH, NEW, agree, cases, keys, write_shards
from shardsets import write_tar


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def raw(wds, urls, **options):
    return wds.WebDataset(urls, **{"shardshuffle": False, **options})


def staged(wds, urls, *stages):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.tarfile_to_samples(), *stages)


def pairs(wds, urls):
    return raw(wds, urls).decode("torchrgb8").to_tuple("jpg", "cls")


def twice(dataset):
    return [list(dataset), list(dataset)]


def rows(batches):
    """A batch is a list in 0.2.86, and a tuple in 1.0.2."""
    return [list(batch) for batch in batches]


def listed(wds, urls):
    return wds.SimpleShardList(urls).urls


def in_three_stages(wds, urls):
    opened = wds.tariterators.url_opener(wds.SimpleShardList(urls))
    return wds.tariterators.group_by_keys(wds.tariterators.tar_file_expander(opened))


def own_stages(wds, urls):
    class Numbered(wds.PipelineStage):
        def run(self, source):
            return enumerate(source)

    def skip_first(source):
        next(source)
        yield from source

    every = wds.pipelinefilter(lambda source, step: islice(source, 0, None, step))
    dataset = wds.DataPipeline([wds.SimpleShardList(urls), skip_first], None, wds.tarfile_samples, every(2))
    longer = dataset.compose(Numbered())
    dataset.append(wds.slice(2))
    return [longer, dataset, len(dataset.stage(0)), dataset.iterator(), dataset.iterator1(), dataset.invoke([1])]


def own_fluent_class(wds, urls):
    class Mine(wds.DataPipeline, wds.FluidInterface):
        pass

    return Mine(wds.SimpleShardList(urls), wds.tarfile_samples).to_tuple("cls")


def with_a_length(wds, urls):
    dataset = raw(wds, urls)
    before = hasattr(dataset, "__len__")
    return [before, len(dataset.with_length(5)), len(dataset.with_length(6).decode()), dataset]


def closed(wds, urls):
    calls = []

    class Stage(wds.PipelineStage):
        def close(self):
            calls.append("closed")

    with raw(wds, urls).compose(Stage()):
        calls.append("inside")
    wds.DataPipeline(Stage()).close()
    return calls


def cached(wds, urls, how):
    calls = []
    dataset = how(raw(wds, urls).map(lambda sample: calls.append(1) or sample))
    return [twice(dataset), len(calls)]


def printed(wds, urls, **options):
    stream = io.StringIO()
    return [
        list(staged(wds, urls, wds.rename(a="cls", keep=False), wds.info(stream=stream, **options))),
        stream.getvalue(),
    ]


def sources(wds, urls):
    return [staged(wds, url) for url in listed(wds, urls)]


SOURCES = {
    "pattern": raw,
    "list": lambda wds, urls: raw(wds, listed(wds, urls)[::-1]),
    "joined": lambda wds, urls: raw(wds, f"{urls}::{urls}"),
    "file-url": lambda wds, urls: raw(wds, f"file://{urls}"),
    "pipe": lambda wds, urls: raw(wds, f"pipe:cat {urls}"),
    "select_files": lambda wds, urls: raw(wds, urls, select_files=lambda name: name.endswith("left.txt")),
    "rename_files": lambda wds, urls: raw(
        wds, urls, rename_files=lambda name: name.replace(".cls", ".id"), select_files=lambda name: ".id" in name
    ),
    "resampled": lambda wds, urls: sorted(set(keys(islice(raw(wds, listed(wds, urls)[:2], resampled=True), 300)))),
    "shardshuffle": lambda wds, urls: sorted(keys(raw(wds, urls, shardshuffle=True))),
    "seeded-list": lambda wds, urls: twice(wds.SimpleShardList(urls, seed=3)),
    "shardspec": lambda wds, urls: wds.shardspec(urls),
    "resampled-stage": lambda wds, urls: len(list(wds.DataPipeline(wds.SimpleShardList(urls), wds.resampled(9)))),
    "non_empty": lambda wds, urls: staged(wds, urls, wds.non_empty),
    "three-stages": in_three_stages,
    "own-stages": own_stages,
    "mock": lambda wds, urls: wds.MockDataset({"a": 1}, 3),
    "wrapper": lambda wds, urls: wds.FluidWrapper([{"a": 1}, {"a": 2}]).to_tuple("a"),
    "pickled": lambda wds, urls: pickle.loads(
        pickle.dumps(wds.DataPipeline(wds.SimpleShardList(urls), wds.tarfile_samples))
    ),
    "closed": closed,
    "names": lambda wds, urls: [
        wds.tariterators.base_plus_ext(name) for name in ("a.b.c", "x.y/a.JPG", "./a.b", "a", ".a", "x.y/a", "a.")
    ],
}
SOURCES_NEW = {
    "seed": lambda wds, urls: twice(raw(wds, urls, shardshuffle=3, seed=5)),
    "detshuffle": lambda wds, urls: twice(raw(wds, urls, shardshuffle=3, detshuffle=True, seed=5)),
    "mode": lambda wds, urls: len(list(islice(raw(wds, urls, mode="resampled"), 50))),
    "no-splitters": lambda wds, urls: raw(wds, urls, nodesplitter=None, workersplitter=None),
    "drawn": lambda wds, urls: twice(wds.ResampledShards(urls, 9, seed=4, deterministic=True)),
    "own-class": own_fluent_class,
    "opener": lambda wds, urls: wds.DataPipeline(
        wds.SimpleShardList(urls),
        wds.cache.StreamingOpen(),
        wds.pipelinefilter(wds.tariterators.tar_file_expander)(eof_value={}),
        wds.tariterators.group_by_keys,
    ),
}
SOURCES_OLD = {
    "detshuffle": lambda wds, urls: twice(raw(wds, urls, shardshuffle=True, detshuffle=True)),
    "drawn": lambda wds, urls: twice(wds.ResampledShards(urls, 9, deterministic=True)),
    "dataset-of-urls": lambda wds, urls: raw(wds, wds.SimpleShardList(urls, seed=1)),
    "members": lambda wds, urls: wds.tariterators.tar_file_expander(
        wds.tariterators.url_opener(wds.SimpleShardList(urls))
    ),
}


@cases(SOURCES, SOURCES_NEW, SOURCES_OLD)
def test_sources(version, program, urls):
    agree(version, program, urls)


FILTERS = {
    "shuffle": lambda wds, urls: twice(raw(wds, urls).shuffle(8, initial=3, rng=random.Random(1))),
    "shuffle-stage": lambda wds, urls: staged(wds, urls, wds.shuffle(bufsize=50, initial=9, rng=random.Random(2))),
    "shuffle-0": lambda wds, urls: raw(wds, urls).shuffle(0),
    "_shuffle": lambda wds, urls: wds.filters._shuffle(iter(range(99)), 10, 4, random.Random(3)),
    "detshuffle": lambda wds, urls: twice(staged(wds, urls, wds.detshuffle(6, 2, seed=7))),
    "select": lambda wds, urls: [
        raw(wds, urls).select(lambda sample: "left.txt" in sample),
        staged(wds, urls, wds.select(lambda sample: "left.txt" not in sample)),
    ],
    "map": lambda wds, urls: [
        raw(wds, urls).map(lambda sample: {"n": int(sample["cls"])}),
        staged(wds, urls, wds.map(lambda sample: sample.get("left.txt"))),
    ],
    "map_dict": lambda wds, urls: [raw(wds, urls).map_dict(cls=int, jpg=len), staged(wds, urls, wds.map_dict(txt=len))],
    "map_tuple": lambda wds, urls: [
        raw(wds, urls).to_tuple("cls jpg txt").map_tuple(int, None),
        staged(wds, urls, wds.to_tuple("cls"), wds.map_tuple(int, len)),
    ],
    "to_tuple": lambda wds, urls: [
        raw(wds, urls).to_tuple("png;left.txt;txt", ["cls"], "__key__"),
        staged(wds, urls, wds.to_tuple("left.txt", missing_is_error=False)),
    ],
    "rename": lambda wds, urls: [
        raw(wds, urls).rename(image="png;jpg", text="left.txt;txt"),
        staged(wds, urls, wds.rename(label="cls", keep=False)),
    ],
    "rename_keys": lambda wds, urls: [
        raw(wds, urls).rename_keys(("label", "c*"), image="jpg", keep_unselected=True),
        staged(wds, urls, wds.rename_keys(text="*txt", no="png", duplicate_is_error=False, must_match=False)),
    ],
    "extract_keys": lambda wds, urls: [
        raw(wds, urls).extract_keys("*.png;*.jpg", "*.cls"),
        staged(wds, urls, wds.extract_keys("*.txt", "*.no", duplicate_is_error=False, ignore_missing=True)),
    ],
    "xdecode": lambda wds, urls: [
        raw(wds, urls).xdecode(("*.jpg", False), cls=lambda file: int(file.read()), json=lambda file: file.read(2)),
        staged(wds, urls, wds.xdecode(must_decode=False)),
    ],
    "associate": lambda wds, urls: [
        staged(wds, urls, wds.associate({"part.0/0002": {"extra": 1}})),
        staged(wds, urls, wds.associate(lambda key: {"extra": key[::-1]})),
    ],
    "rsample": lambda wds, urls: [wds.FluidWrapper(list(range(50))).rsample(0.3), staged(wds, urls, wds.rsample())],
    "slice": lambda wds, urls: [raw(wds, urls).slice(2, 17, 3), staged(wds, urls, wds.slice(4))],
    "batched": lambda wds, urls: [rows(pairs(wds, urls).batched(n, partial=p)) for n in (5, 11) for p in (True, False)],
    "columns": lambda wds, urls: rows(
        wds.batched(2)(iter([(n, n / 2, n > 1, "a", np.arange(2), np.float32(n), {"a": n}) for n in range(3)]))
    ),
    "collation_fn": lambda wds, urls: [raw(wds, urls).batched(4, collation_fn=f) for f in (keys, None)],
    "unbatched": lambda wds, urls: [
        pairs(wds, urls).batched(4).unbatched(),
        pairs(wds, urls).compose(wds.batched(3), wds.unbatched()),
    ],
    "unlisted": lambda wds, urls: raw(wds, urls).batched(4, collation_fn=None).unlisted(),
    "mcached": lambda wds, urls: cached(wds, urls, lambda dataset: dataset.mcached()),
    "Cached": lambda wds, urls: cached(wds, urls, lambda dataset: dataset.compose(wds.Cached())),
    "info": lambda wds, urls: [printed(wds, urls, name="x", every=7), printed(wds, urls, fmt="{a}!", n=1)],
    "getfirst": lambda wds, urls: [
        wds.getfirst({"b": 1, "c": 2}, "a;c;b"),
        wds.getfirst({0: 1}, [5, 0]),
        wds.getfirst({}, "a", 4, missing_is_error=False),
    ],
    "transform_with": lambda wds, urls: [wds.transform_with((1, 2, 3), f) for f in ([str, None], [], None)],
    "compose": lambda wds, urls: [
        wds.filters.pipeline(iter(range(9)), wds.slice(5), wds.map(str)),
        wds.filters.compose(wds.slice(5), wds.map(str))(iter(range(9))),
    ],
}
FILTERS_NEW = {
    "seeded-shuffle": lambda wds, urls: twice(raw(wds, urls).shuffle(9, seed=4)),
    "listed": lambda wds, urls: raw(wds, urls).listed(4),
    "dict-batches": lambda wds, urls: raw(wds, urls).decode("rgb8").rename(a="jpg", b="cls", keep=False).batched(4),
    "dict-unbatched": lambda wds, urls: (
        raw(wds, urls).decode().rename(a="txt", b="cls", keep=False).batched(4).unbatched()
    ),
}
FILTERS_OLD = {"batch-type": lambda wds, urls: pairs(wds, urls).batched(4)}


@cases(FILTERS, FILTERS_NEW, FILTERS_OLD)
def test_filters(version, program, urls):
    agree(version, program, urls)


EPOCHS = {
    "with_epoch": lambda wds, urls: [twice(raw(wds, urls).with_epoch(n)) for n in (3, 50)],
    "repeat": lambda wds, urls: [
        raw(wds, urls).repeat(2),
        raw(wds, urls).repeat(nbatches=30),
        islice(raw(wds, urls).repeat(), 70),
    ],
    "cut-batches": lambda wds, urls: twice(
        raw(wds, urls).shuffle(4, rng=random.Random(0)).batched(3, collation_fn=keys).with_epoch(2)
    ),
    "with_length": with_a_length,
    "repeatedly": lambda wds, urls: [
        wds.repeatedly(raw(wds, urls), nepochs=2),
        wds.repeatedly([1, 2], nbatches=5),
        wds.repeatedly([([1, 2],), ([3],)], nsamples=7),
        next(wds.repeatedly([4])),
    ],
    "RoundRobin": lambda wds, urls: [wds.RoundRobin(sources(wds, urls), longest) for longest in (False, True)],
    "RandomMix": lambda wds, urls: [
        wds.RandomMix(sources(wds, urls), probs, longest)
        for probs in (None, [5, 2, 0.1, 3])
        for longest in (False, True)
    ],
    "mix-functions": lambda wds, urls: [
        wds.mix.round_robin_shortest(iter("abc"), iter("d")),
        wds.mix.round_robin_longest(iter("abc"), iter("d")),
        wds.mix.random_samples([iter("abc"), iter("def")], [1, 2], longest=True),
    ],
}


@cases(EPOCHS)
def test_epochs_and_mixtures(version, program, urls):
    agree(version, program, urls)


@pytest.mark.parametrize("version", BOTH)
@pytest.mark.parametrize("rank", [0, 1])
def test_ranks(version, rank, urls, monkeypatch):
    def program(wds):
        with pytest.raises(ValueError, match="nodesplitter"):
            list(wds.DataPipeline(wds.SimpleShardList(urls), wds.single_node_only))
        with pytest.raises(ValueError, match="nodesplitter"):
            list(raw(wds, urls))
        shards = wds.DataPipeline(wds.SimpleShardList(urls), wds.split_by_node, wds.split_by_worker)
        return [raw(wds, urls, nodesplitter=wds.split_by_node), shards, wds.utils.pytorch_worker_seed()]

    for name, value in {"RANK": rank, "WORLD_SIZE": 2, "WORKER": 1, "NUM_WORKERS": 2}.items():
        monkeypatch.setenv(name, str(value))
    agree(version, program)


@pytest.mark.parametrize("version", BOTH)
def test_workers_each_have_their_shards_and_their_epoch(version, urls):
    def program(wds):
        batches = pairs(wds, urls).batched(2).with_epoch(9)
        loader = wds.WebLoader(batches, batch_size=None, num_workers=2)
        samples = list(loader.unbatched().shuffle(5, rng=random.Random(0)))
        assert len(samples) > 30
        return [samples, isinstance(loader.pipeline[0], wds.pytorch.DataLoader)]

    agree(version, program)


@pytest.mark.parametrize("version", BOTH)
@pytest.mark.parametrize("stage", ["read", "decode", "map", "map_dict", "map_tuple", "to_tuple", "rename"])
def test_handlers(version, stage, urls, monkeypatch):
    def fussy(data):
        return 1 // (int(data) % 5 - 4)

    def picky(key, data):
        return fussy(data) if key == ".cls" else None

    def program(wds):
        first, *rest = listed(wds, urls)
        build = {
            "read": lambda h: raw(wds, [first, first + ".missing", *rest], handler=h),
            "decode": lambda h: staged(wds, urls, wds.decode(picky, handler=h)),
            "map": lambda h: raw(wds, urls).map(lambda sample: fussy(sample["cls"]), handler=h),
            "map_dict": lambda h: raw(wds, urls).map_dict(cls=fussy, handler=h),
            "map_tuple": lambda h: raw(wds, urls).to_tuple("cls").map_tuple(fussy, handler=h),
            "to_tuple": lambda h: raw(wds, urls).slice(1, None).to_tuple("left.txt", handler=h),
            "rename": lambda h: raw(wds, urls).slice(1, None).rename(a="left.txt", handler=h),
        }[stage]
        before = []
        with pytest.raises(Exception) as raised:
            before.extend(build(wds.reraise_exception))
        error = raised.value.__cause__ if type(raised.value).__name__ == "DecodingError" else raised.value
        kinds = [isinstance(error, kind) for kind in (FileNotFoundError, ValueError, ZeroDivisionError)]
        with pytest.warns(UserWarning):
            warned = [list(build(wds.warn_and_continue)), list(build(wds.warn_and_stop))]
        # Before a missing shard, 0.2.86 withholds the seventh sample, which it has not yet seen the end of.
        return [before[:6], kinds, warned, build(wds.ignore_and_continue), build(wds.ignore_and_stop)]

    monkeypatch.setattr("time.sleep", lambda _: None)  # webdataset pauses after each warning
    agree(version, program)


@pytest.mark.parametrize("version", BOTH)
def test_a_specification_of_several_datasets(version, urls, tmp_path, monkeypatch):
    folder, _, pattern = urls.rpartition("/")
    spec = tmp_path / "shards.yaml"
    spec.write_text(
        f"prefix: {folder}/\ndatasets:\n- shards: {pattern}\n  choose: 2\n"
        f"- shards: [s-0.tar, s-1.tar]\n  resample: 3\n- shards: s-2.tar\n"
    )

    def program(wds):
        lists = [wds.MultiShardSample(str(spec)), wds.shardspec(str(spec))]
        dataset = raw(wds, str(spec))
        for shards in (*lists, dataset.stage(0)):
            shards.set_epoch(3)
        return [twice(each) for each in (*lists, dataset)]

    monkeypatch.setenv("ALLOW_OBSOLETE", "1")
    agree(version, program)


@pytest.mark.parametrize("version", BOTH)
def test_variables_in_urls(version, urls, monkeypatch):
    monkeypatch.setenv("WDS_INNER", urls)
    monkeypatch.setenv("WDS_OUTER", "${INNER}")
    agree(version, raw, "${OUTER}")


@pytest.mark.parametrize("version", BOTH)
def test_keys_are_logged(version, urls, tmp_path):
    def program(wds):
        log = tmp_path / wds.__name__
        return [list(raw(wds, urls).log_keys(str(log))), log.read_text()]

    agree(version, program)


@pytest.mark.parametrize("version", BOTH)
def test_lmdb(version, urls, tmp_path):
    pytest.importorskip("lmdb")

    def program(wds):
        ways = [
            lambda dataset: dataset.lmdb_cached(f"{tmp_path}/{wds.__name__}-a", map_size=1e7, chunksize=4),
            lambda dataset: dataset.compose(wds.LMDBCached(f"{tmp_path}/{wds.__name__}-b", map_size=1e7)),
        ]
        found = [cached(wds, urls, way) for way in ways]
        return [(first, sorted(again, key=lambda sample: sample["__key__"]), calls) for (first, again), calls in found]

    agree(version, program)


def test_one_shard_twice_in_a_row_is_not_merged(tmp_path):
    write_tar(tmp_path / "one.tar", [("a.cls", b"1")])
    agree(NEW, raw, [f"{tmp_path}/one.tar"] * 2)
    agree(NEW, SOURCES_NEW["opener"], [f"{tmp_path}/one.tar"] * 2)


@pytest.mark.parametrize("version", BOTH)
def test_a_dataloader_collates_samples(version, urls):
    agree(version, lambda wds: list(torch.utils.data.DataLoader(pairs(wds, urls), batch_size=5)))
