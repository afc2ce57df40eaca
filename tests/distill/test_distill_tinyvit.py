import numpy as np
import pytest
from shardsets import make_shards

import shardline as sl

RANKS = 11


@pytest.fixture
def folder(tmp_path):
    """Rank r holds the keys r and r + 1, each with the seed 100 r + its key."""
    folder = tmp_path / "logits_top2_epoch0"
    folder.mkdir()
    for rank in range(RANKS):
        keys = [rank + 1, rank]
        (folder / f"rank{rank}-keys.txt").write_text("".join(f"{key}\n" for key in keys))
        parts = [(np.int32(100 * rank + key), np.int16([key, 21_840]), np.float16([0.5, 0.25])) for key in keys]
        (folder / f"rank{rank}-values.bin").write_bytes(b"".join(array.tobytes() for part in parts for array in part))
    return folder


def draw(seed):
    return np.random.Generator(np.random.PCG64(seed)).random()


def replay(folder, count=RANKS + 1, k=2, **options):
    store = sl.distill.TinyViTStore(folder.parent, k, **options)
    samples = sl.dataset(range(count)).replay(store, lambda _: draw(sl.distill.seed()))
    return [(drawn, indices.tolist(), values.tolist(), seed) for drawn, indices, values, seed in samples]


def test_the_lowest_rank_wins_and_its_seed_reaches_the_augmentation(folder):
    seeds = [100 * max(key - 1, 0) + key for key in range(RANKS + 1)]
    assert replay(folder) == [(draw(seed), [key, 21_840], [0.5, 0.25], seed) for key, seed in enumerate(seeds)]
    assert sl.distill.TinyViTStore(folder.parent, 2).epochs() == [0]


def test_names_are_the_keys_of_shards(folder, tmp_path):
    (folder / "rank3-keys.txt").write_text("000001\n000000\n")
    samples = sl.shards(make_shards(tmp_path, [2])).replay(sl.distill.TinyViTStore(tmp_path, 2))
    assert [sample["__seed__"] for sample in samples] == [303, 304]


@pytest.mark.parametrize(
    "data", [b"1\r\n0\r\n", b"1\r0", b"\xef\xbb\xbf1\n0\n\n", b" 1 \n\n0\t\n\x1a", "1\n0\n".encode("utf-16")]
)
def test_keys_as_editors_save_them(folder, data):
    clean = replay(folder)
    (folder / "rank0-keys.txt").write_bytes(data)
    assert replay(folder) == clean


def test_what_is_missing_is_named(folder):
    with pytest.raises(sl.UsageError, match="logits_top3_epoch0 is missing"):
        replay(folder, k=3)
    with pytest.raises(sl.UsageError, match=r"no record for key 12.*ranks 0 to 10"):
        replay(folder, RANKS + 2)
    with pytest.raises(sl.DataError, match=r"lacks rank11-keys.txt, rank11-values.bin"):
        replay(folder, ranks=RANKS + 1)
    (folder / "rank4-values.bin").write_bytes(bytes(23))
    with pytest.raises(sl.DataError, match=r"rank4-values.bin has 23 bytes, but the 2 keys .* need 24"):
        replay(folder)
    (folder / "rank2-keys.txt").unlink()
    with pytest.raises(sl.DataError, match=r"lacks rank2-keys.txt, so"):
        replay(folder)


def test_a_dataset_finds_its_names_through_a_key_function(folder):
    (folder / "rank3-keys.txt").write_text("n01_7\nn02_5\n")
    assert [seed for *_, seed in replay(folder, 2, key=["n02_5", "n01_7"].__getitem__)] == [303, 304]
