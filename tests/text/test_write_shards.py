import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from token_data import EOS, FIRST, listed, plain, read, tokens, write

import shardline as sl

SIZES = [size * 7 % 61 for size in range(50)]


def blocks(folder, **options):
    return (
        sl.shards(str(folder), **options)
        .decode()
        .rename(input_ids="input_ids.npy", attention_mask="attention_mask.npy")
    )


@pytest.mark.filterwarnings("ignore:.*hangs DDP")
def test_packed_by_three_ranks_then_trained_on_two_and_resumed_on_five(tmp_path):
    urls, folder = write(tmp_path / "text", SIZES), tmp_path / "packed"
    ranks = [read(urls, rank=rank, world_size=3).pack(16, eos=EOS) for rank in range(3)]
    with warnings.catch_warnings(), ThreadPoolExecutor(3) as pool:
        written = list(pool.map(lambda rank: rank.write_shards(folder / "b-%03d.tar", max_count=10), ranks))
    assert written[2][0] == str(folder / "b-000-00002of00003.tar")
    assert len(blocks(folder)) == sum(1 for rank in ranks for _ in rank)

    def train(rank, world_size):
        return blocks(folder, rank=rank, world_size=world_size).shuffle(20).batched(4)

    seen = []
    for rank in (1, 0):
        pipeline = train(rank, 2)
        seen += [token for batch in itertools.islice(pipeline, 3) for token in tokens(batch)]
    steps = set()
    for rank in range(5):
        resumed = train(rank, 5)
        resumed.load_state_dict(pipeline.state_dict())
        steps.add(len(batches := list(resumed)))
        seen += [token for batch in batches for token in tokens(batch)]
    assert sorted(seen) == list(range(FIRST, FIRST + sum(SIZES)))
    assert len(steps) == 1


def test_a_rank_writes_without_a_warning_about_training(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", sl.ShardlineWarning)
        urls = read(write(tmp_path, SIZES), rank=1, world_size=2).pack(16).write_shards(tmp_path / "out/all.tar.gz")
    assert urls == [str(tmp_path / "out/all-00001of00002.tar.gz")]


def test_a_rank_that_wrote_nothing_is_missed(tmp_path):
    urls = write(tmp_path / "text", SIZES)
    for rank in (0, 2):
        read(urls, rank=rank, world_size=3).pack(16).write_shards(tmp_path / "out/b-%03d.tar")
    with pytest.warns(sl.ShardlineWarning, match="no shard from 1 of the ranks that wrote it, such as rank 1"):
        len(sl.shards(tmp_path / "out"))


def test_fields_and_keys(tmp_path):
    sample = {"__key__": "a", "ids": torch.arange(2), "title": "é", "meta": {"b": b"\0"}, "raw": b"x", "cls": 4}
    (back,) = sl.shards(sl.mock(sample, 1).write_shards(tmp_path / "one.tar")).decode()
    fields = {"ids.npy": [0, 1], "title.txt": "é", "meta.msgpack": {"b": b"\0"}, "raw": b"x", "cls": 4}
    assert {name: plain(value) for name, value in back.items() if name != "__url__"} == {"__key__": "a", **fields}
    urls = sl.mock(sample, 2).write_shards(tmp_path / "two.tar", renumber=True)
    assert [back["__key__"] for back in sl.shards(urls)] == ["00000-000000000000", "00000-000000000001"]
    first, second = sl.shards(listed(["x", np.arange(1)]).write_shards(tmp_path / "bare.tar")).decode()
    assert (first["txt"], second["npy"].tolist()) == ("x", [0])


def test_the_whole_epoch_is_written_and_the_pipeline_keeps_its_place(tmp_path):
    pipeline = sl.shards(write(tmp_path / "in", SIZES)).shuffle(10)
    keys = [sample["__key__"] for sample in itertools.islice(pipeline, 20)]
    pipeline.load_state_dict(pipeline.state_dict())
    urls = pipeline.write_shards(tmp_path / "out/%d.tar")
    assert pipeline.epoch == 0
    keys += [sample["__key__"] for sample in pipeline]
    assert [sample["__key__"] for sample in sl.shards(urls)] == keys and len(keys) == len(SIZES)


@pytest.mark.parametrize(("before", "now"), [(1, 2), (2, 1), (3, 2)])
def test_shards_of_another_world_size_are_never_left_beside_the_new(tmp_path, before, now):
    urls, pattern = write(tmp_path / "in", SIZES), tmp_path / "out/b-%03d.tar"
    sl.shards(urls, rank=0, world_size=before).write_shards(pattern)
    sl.shards(urls, rank=0, world_size=before).write_shards(pattern, overwrite=True)
    with pytest.raises(FileExistsError, match=f"world size of {before}, and this is {now}"):
        sl.shards(urls, rank=0, world_size=now).write_shards(pattern, overwrite=True)
    assert sl.shards(urls, rank=0, world_size=now).write_shards(tmp_path / "out/other-%03d.tar")


def test_what_cannot_be_written_is_refused(tmp_path):
    for pipeline, message in (
        (sl.mock("a", 1).repeat(), "endless"),
        (sl.mock([1], 1).repeat().pack(2), "endless"),
        (sl.mock((1, 2), 1), "to_tuple"),
        (sl.mock({"a": "x", "a.txt": "y"}, 1), "Two fields"),
    ):
        with pytest.raises(sl.UsageError, match=message):
            pipeline.write_shards(tmp_path / "%d.tar")
    assert not list(tmp_path.glob("*.tar"))


def test_a_column_that_is_named_like_an_extension_keeps_its_value(tmp_path):
    rows = [{"id": "007", "index": 1.5, "text": ["a"]}, {"id": 7, "index": None, "text": "a"}]
    back = sl.shards(listed(rows).write_shards(tmp_path / "rows.tar")).decode()
    assert [{name: value for name, value in sample.items() if name[0] != "_"} for sample in back] == [
        {"id.txt": "007", "index.msgpack": 1.5, "text.msgpack": ["a"]},
        {"id": 7, "index.msgpack": None, "text": "a"},
    ]


def test_fields_are_found_by_their_own_names(tmp_path):
    packed = sl.mock([5, 6, 7], 3).pack(4, boundaries=True)
    packed.write_shards(tmp_path / "b.tar")
    stored = sl.shards(str(tmp_path)).decode()
    expected = [block["input_ids"].tolist() for block in packed]
    for name in ("input_ids", "input_ids.npy"):
        assert [ids.tolist() for (ids,) in stored.to_tuple(name)] == expected
    assert "input_ids.npy" not in next(iter(stored.rename(ids="input_ids")))
    assert next(iter(stored.batched(3).varlen()))["cu_seqlens"].tolist() == [0, 3, 4, 6, 8, 9, 12]
    own = next(iter(sl.shards(str(tmp_path)).decode(own_names=True)))
    assert {name for name in own if not name.startswith("__")} == set(next(iter(packed)))


def test_stored_padding_is_not_taken_for_text(tmp_path):
    sl.mock([5, 6, 7], 3).pack(4).write_shards(tmp_path / "b.tar")
    stored = sl.shards(str(tmp_path)).decode()
    assert sum(int(batch["attention_mask"].sum()) for batch in stored.bucket(size=3)) == 9
    with pytest.raises(sl.UsageError, match="marks padding"):
        list(stored.pack(8))


def test_own_names_that_would_clash_keep_their_endings():
    (sample,) = sl.mock({"a": 1, "a.txt": b"x", "b.txt": b"y", "c.txt": b"z", "c.npy": 2}, 1).decode(own_names=True)
    assert list(sample) == ["a", "a.txt", "b", "c.txt", "c.npy"]


def test_token_files_from_all_ranks_hold_every_token_and_no_padding(tmp_path):
    urls, folder = write(tmp_path / "text", SIZES), tmp_path / "out"
    for rank in range(3):
        written = (
            read(urls, rank=rank, world_size=3)
            .pack(16)
            .write_shards(folder / "t-%02d.bin", max_bytes=500, dtype="int32")
        )
        if rank == 1:
            with pytest.warns(sl.ShardlineWarning, match="such as rank 2"):
                len(sl.tokens(folder, 8))
    assert written[1] == str(folder / "t-01-00002of00003.bin")
    assert max(path.stat().st_size for path in folder.glob("*.bin")) <= 500
    found = np.concatenate([sample["input_ids"] for sample in sl.tokens(folder, documents=True)])
    assert sorted(found) == list(range(FIRST, FIRST + sum(SIZES)))


def test_token_files_are_replaced_whole_or_not_at_all(tmp_path):
    pattern = tmp_path / "t-%d.bin"
    assert len(sl.mock([1, 2], 5).write_shards(pattern, max_count=2, dtype="int32")) == 3
    with pytest.raises(FileExistsError):
        sl.mock([3], 1).write_shards(pattern, dtype="int32")
    with pytest.raises(sl.UsageError, match="70,000"):
        sl.dataset([[3], [70_000]]).write_shards(pattern, overwrite=True, dtype="uint16")
    with pytest.raises(sl.UsageError, match="not one document"):
        sl.mock([3], 4).pack(2).batched(2).write_shards(pattern, overwrite=True, dtype="int32")
    assert [each["input_ids"].tolist() for each in sl.tokens(tmp_path, documents=True)] == [[1, 2]] * 5
    with pytest.warns(sl.ShardlineWarning, match="'labels'.* left out"):
        sl.mock({"input_ids": [3], "labels": [3]}, 1).write_shards(pattern, overwrite=True, dtype="int32")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t-0.bin", "t-0.idx"]


def test_a_bin_pattern_without_a_dtype_writes_tars(tmp_path):
    with pytest.warns(sl.ShardlineWarning, match="will be tar shards"):
        urls = sl.mock({"txt": "a"}, 2).write_shards(tmp_path / "t-%d.bin")
    assert [sample["txt"] for sample in sl.shards(urls)] == [b"a"] * 2


def test_a_stored_mask_is_padded_with_its_tokens(tmp_path):
    rows = [{"input_ids": np.array([5, 6, 0][:n]), "attention_mask": np.array([1, 1, 0][:n])} for n in (3, 1)]
    (batch,) = sl.shards(sl.dataset(rows).write_shards(tmp_path / "%d.tar")).decode().bucket(8)
    assert batch["attention_mask"].tolist() == batch["attention_mask.npy"].tolist() == [[1, 1, 0], [1, 0, 0]]
