"""Dots that merge files, and capitals in fields, by every route that reads a shard."""

import warnings

import pytest
from tool_kit import by_shard, write_tar

import shardline as sl
from shardline.sources.storage import Storage

SERIALS = ["000123", "000124"]


def named(keys, fields):
    return [f"{key}.{field}" for key in keys for field in fields]


def dots(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return sum("dots in names merge samples" in str(warning.message) for warning in seen)


@pytest.mark.parametrize(
    "names, merged",
    [
        (named(["cat", "dog"], [f"{n}.jpg" for n in range(50)]), True),
        (["v1/Cat.7.jpg", "v1/Cat.9.jpg", "v1/Dog.7.jpg"], True),
        (["n01.1026.jpg", "n01.1027.jpg", "n02.88.jpg", "n02.97.jpg"], True),
        (["photo.red.jpg", "photo.blue.jpg"], True),
        (named(SERIALS, ["0.jpg", "1.jpg", "json"]), False),
        (named(SERIALS, ["0.jpg", "1.jpg"]), False),
        (named(SERIALS[:1], ["0.jpg", "0.json", "1.jpg", "1.json"]), False),
        (named(["chair", "table"], ["0.jpg", "1.jpg", "json"]), False),
        (named(["hall", "yard"], ["cam0.jpg", "cam1.jpg"]), False),
    ],
)
def test_merged_files_are_warned_of_once_and_views_never(tmp_path, names, merged):
    path = write_tar(tmp_path / "d" / "a.tar", [(name, b"x") for name in names])
    routes = [
        lambda **options: list(sl.shards(path, block_bytes=1, **options)),
        lambda **options: sl.tools.verify(path, work=tmp_path / "work", workers=1, **options),
        lambda **options: sl.tools.info(path, workers=1, **options),
        lambda **options: sl.tools.index(path, workers=1, **options),
    ]
    assert [dots(route) for route in routes * 2] == [merged] * 8  # the second time round there is an index
    assert not any(dots(lambda: route(key=sl.sources.tar.split_name)) for route in routes)  # noqa: B023


@pytest.mark.parametrize("last, merged", [("bin", False), ("2.bin", True)])
def test_members_left_on_the_server_still_count(tmp_path, monkeypatch, last, merged):
    names = named(["cat", "dog"], ["0.jpg", "1.jpg", last])
    path = write_tar(tmp_path / "a.tar", [(name, b"x" * (1 << 20 if "bin" in name else 1)) for name in names])
    dots(lambda: sl.build_index(path))
    monkeypatch.setattr(Storage, "is_local", lambda *_: False)
    assert dots(lambda: list(sl.shards(path, fields=["0.jpg", "1.jpg"]))) == merged


def test_merged_files_out_of_order_are_not_only_sent_to_regroup(tmp_path):
    path = write_tar(tmp_path / "a.tar", [(name, b"") for name in ("cat.0.jpg", "dog.0.jpg", "cat.1.jpg")])
    with pytest.raises(sl.DataError, match="dots in names merge samples"):
        list(sl.shards(path))


def test_a_field_is_found_by_its_name_in_the_tar(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.camL.txt", b"hi"), ("a.cls", b"1")])
    source, own = sl.shards(path), {"__key__": "a", "__url__": str(path)}
    assert list(source.to_tuple("png;camL.txt", defaults={"camL.txt": b""})) == [(b"hi",)]
    assert list(source.rename(left="camL.txt")) == [own | {"cls": b"1", "left": b"hi"}]
    assert list(source.map_dict(**{"camL.txt": len})) == [own | {"cls": b"1", "caml.txt": 2}]
    assert [s["input_ids"].tolist() for s in source.tokenize(lambda text: [len(text)], "camL.txt")] == [[2]]
    sl.tools.reshard(path, tmp_path / "out", require=["camL.txt"], fields=["camL.txt"], workers=1)
    assert by_shard(tmp_path / "out") == [[{"__key__": "a", "caml.txt": b"hi"}]]
    sl.build_index(path)
    assert sl.random_access(path, fields=["camL.txt"])[0] == own | {"caml.txt": b"hi"}


def test_an_exact_name_wins():
    source = sl.mock({"x": 1, "X": 2, "y": 3, "z": 4}, 1)
    assert list(source.to_tuple("X", "x", "Y;z")) == [(2, 1, 4)]
    assert list(source.rename(new="X")) == [{"x": 1, "y": 3, "z": 4, "new": 2}]
