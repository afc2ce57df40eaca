import gzip
import os
import struct

import numpy as np
import pytest
from faulty_http import serve

import shardline as sl
from shardline.sources.formats import content, token_documents, token_index

EOS = 9


def documents(count=40, seed=0):
    random = np.random.default_rng(seed)
    return [[*random.integers(10, 50_000, random.integers(0, 30)).tolist(), EOS] for _ in range(count)]


DOCUMENTS = documents()
IDS = [token for document in DOCUMENTS for token in document]


def megatron(path, texts=DOCUMENTS):
    """Each document is two sequences."""
    lengths = np.array([size for text in texts for size in (len(text) // 2, len(text) - len(text) // 2)])
    np.concatenate(texts).astype("<u2").tofile(path)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(texts) + 1)
    tables = lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(0, len(lengths) + 1, 2)
    path.with_suffix(".idx").write_bytes(head + b"".join(table.tobytes() for table in tables))
    return path


def write(folder, kind):
    path = folder / ("a.npy" if kind in ("olmo", "npy", "big-endian") else "a.bin")
    if kind == "megatron":
        megatron(path)
    elif kind in ("npy", "big-endian"):
        np.save(path, np.array([IDS], "<i8" if kind == "npy" else ">i4"))
    else:
        head = {"gpt2": (20240520, 1), "llama": (20240801, 7)}.get(kind)
        head = struct.pack("<3i", *head, len(IDS)).ljust(1024, b"\0") if head else b""
        path.write_bytes(head + np.array(IDS, "<u4" if kind in ("olmo", "llama") else "<u2").tobytes())
    return path


def plain(samples):
    return [{name: (str(value.dtype), value.tolist()) for name, value in sample.items()} for sample in samples]


def ids(samples):
    return [sample["input_ids"].tolist() for sample in samples]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(token_index, "_LOCAL_PAGE", 7)
    monkeypatch.setattr(token_documents, "PART_TOKENS", 23)
    monkeypatch.setattr(content, "CHUNK_BYTES", 31)


@pytest.mark.parametrize("kind", ["nano", "olmo", "gpt2", "llama", "npy", "big-endian", "megatron"])
def test_every_kind_gives_the_blocks_of_pack_and_its_documents(tmp_path, kind):
    path = write(tmp_path, kind)
    options = {"olmo": {"eos": EOS, "dtype": np.uint32}, "megatron": {}}.get(kind, {"eos": EOS})
    expected = plain(sl.dataset(DOCUMENTS).pack(17, boundaries=True, pad_id=3))
    with serve(tmp_path) as server:
        for url in (tmp_path, f"{server.url}/{path.name}"):
            assert plain(sl.tokens(url, 17, boundaries=True, pad_id=3, **options)) == expected
            assert ids(sl.tokens(url, documents=True, **options)) == DOCUMENTS


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("count", [1, 3, 4, 5, 8, 9])
def test_the_last_block(tmp_path, count, overlap):
    np.array(IDS[:count], "u2").tofile(path := tmp_path / "a.bin")
    expected = [IDS[:count][at : at + 4 + overlap] for at in range(0, max(count - overlap, 1), 4)]
    assert [b["input_ids"][b["attention_mask"]].tolist() for b in sl.tokens(path, 4, overlap=overlap)] == expected
    if whole := [block for block in expected if len(block) == 4 + overlap]:
        assert ids(sl.tokens(path, 4, overlap=overlap, last="drop")) == whole


def test_a_start_token_and_a_document_with_no_end(tmp_path):
    np.array([5, 1, 6, 7, 1, 1, 8], "u2").tofile(path := tmp_path / "a.bin")
    assert ids(sl.tokens(path, documents=True, bos=1)) == [[5], [1, 6, 7], [1], [1, 8]]
    assert ids(sl.tokens(path, documents=True, eos=1)) == [[5, 1], [6, 7, 1], [1], [8]]
    (batch,) = sl.tokens(path, 4, bos=1, boundaries=True).batched(2).varlen()
    assert batch["cu_seqlens"].tolist() == [0, 1, 4, 5, 7, 8]


def test_a_full_shuffle_is_the_same_at_any_url_and_keeps_no_neighbours(tmp_path):
    for number in range(2):
        np.arange(3000 * number, 3000 * (number + 1), dtype="u2").tofile(tmp_path / f"{number}.bin")
    with serve(tmp_path) as server:
        urls = tmp_path, server.url + "/{0,1}.bin"
        local, remote = (ids(sl.tokens(url, 10, run_length=1).shuffle_shards()) for url in urls)
    assert local == remote
    assert sorted(local) == np.arange(6000).reshape(-1, 10).tolist()
    assert (np.diff(np.array(local)[:, 0]) == 10).sum() < 10


def test_the_lengths_in_an_index_plan_batches(tmp_path):
    source = sl.tokens(write(tmp_path, "megatron"), documents=True)
    assert source.column("tokens").tolist() == list(map(len, DOCUMENTS))
    packed = source.pack(64, whole=True, length="tokens")
    assert len(packed) == len(blocks := list(packed))
    assert sorted(t for b in blocks for t in b["input_ids"][b["attention_mask"]].tolist()) == sorted(IDS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
@pytest.mark.parametrize(
    "options",
    [{"length": 32}, {"length": 32, "run_length": 1}, {"documents": True}, {"documents": True, "eos": EOS}],
    ids=str,
)
def test_the_contract(tmp_path, options):
    for number in range(2):
        megatron(tmp_path / f"{number}.bin", documents(12, number))
    sl.testing.check(lambda **ranks: sl.tokens(tmp_path, **options, **ranks).shuffle(4), skip=["processes"])


@pytest.mark.parametrize(
    ("kind", "change", "options", "message"),
    [
        ("olmo", bytes, {}, 'byte 0 on.*dtype="uint32"'),
        ("nano", bytes, {"dtype": "uint32"}, "another dtype"),
        ("nano", lambda data: data[:400], {"dtype": "uint32"}, "byte 0: read as uint32"),
        ("nano", lambda data: data[:-1], {}, "within a token"),
        ("nano", bytes, {"vocab_size": 1000}, "from 0 to 999"),
        ("nano", gzip.compress, {}, "compressed"),
        ("nano", lambda _: b"Not yet tokenized, sadly. " * 20, {}, "is text"),
        ("nano", lambda _: b"version https://git-lfs.github.com/spec/v1", {}, "LFS"),
        ("gpt2", lambda data: data[:-2], {}, "header promises"),
        ("llama", bytes, {"dtype": "uint16"}, "holds uint32"),
        ("npy", lambda data: data.replace(b"<i8", b"<f8"), {}, "float64"),
        ("megatron", lambda data: data[:-2], {}, "a.idx, byte .*tokens end at"),
        ("nano", bytes, {"idx": True}, "no index"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, kind, change, options, message):
    path = write(tmp_path, kind)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(sl.DataError, match=message) as caught:
        list(sl.tokens(path, 8, **options))
    assert path.name in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [{}, {"length": 0}, {"length": 4, "dtype": "float32"}, {"length": 4, "boundaries": True}]
    + [{"documents": True, **more} for more in ({"length": 4}, {"overlap": True}, {"eos": 70_000}, {})],
)
def test_wrong_options(tmp_path, options):
    with pytest.raises(sl.UsageError):
        list(sl.tokens(write(tmp_path, "nano"), **options))


def test_a_wrong_id_costs_only_its_block(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([1, 2, 3, -4, 5, 6]))
    with pytest.raises(sl.DataError, match="byte 152"):
        list(sl.tokens(path, 2))
    skipping = sl.tokens(path, 2, on_error="skip")
    assert {tuple(block) for block in ids(skipping)} == {(1, 2), (5, 6)}
    assert skipping.skipped == 1


def test_a_file_that_shrinks_is_an_error(tmp_path):
    np.zeros(2_000_000, "u2").tofile(path := tmp_path / "a.bin")
    blocks = iter(sl.tokens(path, 2048))
    next(blocks)
    os.truncate(path, 1000)
    with pytest.raises(sl.ShardlineError, match=r"a\.bin"):
        list(blocks)


def test_a_state_is_refused_for_other_blocks(tmp_path):
    first = sl.tokens(path := write(tmp_path, "nano"), 8)
    next(iter(first))
    other = sl.tokens(path, 8, overlap=True)
    with pytest.raises(sl.StateError):
        other.load_state_dict(first.state_dict())
        list(other)


@pytest.mark.parametrize("kind", ["megatron", "gpt2", "npy"])
def test_fuzzed_headers_are_refused_or_lose_no_token(tmp_path, kind):
    path, random, refused = write(tmp_path, kind), np.random.default_rng(0), 0
    target = path.with_suffix(".idx") if kind == "megatron" else path
    clean, options = target.read_bytes(), {} if kind == "megatron" else {"eos": EOS}
    for _ in range(60):
        data = bytearray(clean)
        data[random.integers(*{"megatron": (0, len(data)), "gpt2": (4, 12), "npy": (6, 128)}[kind])] ^= 1 << int(
            random.integers(8)
        )
        target.write_bytes(data)
        try:
            assert [token for each in ids(sl.tokens(path, documents=True, **options)) for token in each] == IDS
        except sl.DataError:
            refused += 1
    assert refused > 30
