import warnings

import fsspec
import pytest

import shardline as sl


def test_a_bad_line_is_named_and_can_be_skipped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"n": 1}\n\n{"n": \n{"n": 3}')
    with pytest.raises(sl.DataError, match=r"rows.jsonl, line 3 \(byte 10\)"):
        list(sl.jsonl(path))
    pipeline = sl.jsonl(path, on_error="skip")
    assert (list(pipeline), pipeline.skipped) == ([{"n": 1}, {"n": 3}], 1)


def test_the_reading_options_arrive(tmp_path):
    path = tmp_path / "page.txt"
    path.write_bytes(b"<html>\n\ncaf\xe9\n")
    with pytest.raises(sl.DataError, match="check_format=False"):
        list(sl.lines(path))
    assert list(sl.lines(path, check_format=False, encoding="cp1252", keep_blank=True)) == ["<html>", "", "café"]
    with pytest.raises(sl.DataError, match="member_bytes"):
        list(sl.lines(path, check_format=False, limits=sl.Limits(member_bytes=3)))


def test_through_fsspec(tmp_path):
    url = f"memory://{tmp_path.name}/a.rec"
    with fsspec.open(url, "wb") as file:
        file.write(b"\0\2hi\0\0")
    assert list(sl.records(url, prefix=">H")) == [b"hi", b""]


def test_building_reads_nothing_and_shows_no_credentials():
    for source in (sl.lines, sl.jsonl, sl.parquet, sl.records):
        assert "secret" not in repr(source("memory://absent/a?token=secret", storage_options={"key": "secret"}))


def test_a_shared_file_is_told_to_be_indexed_or_split(tmp_path):
    (tmp_path / "a.rec").write_bytes(b"\1a\1b")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(sl.records(tmp_path, prefix="<B", rank=1, world_size=2).with_epoch(1)) == [b"b"]
    (message,) = [str(warning.message) for warning in caught]
    assert "shardline index" in message and "split them" in message


def test_byte_ranges_that_do_not_go_round_are_not_worth_a_warning(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(sl.lines(tmp_path, rank=1, world_size=2).with_epoch(1)) == ["b"]


@pytest.mark.parametrize(("source", "content"), [(sl.lines, b"1"), (sl.jsonl, b"1"), (sl.records, b"\1\0\0\0a")])
def test_an_empty_file_is_named(tmp_path, source, content):
    (tmp_path / "whole").write_bytes(content)
    (tmp_path / "failed").touch()
    with pytest.warns(sl.ShardlineWarning, match="Empty files: 1 of 2, such as .*failed"):
        assert len(list(source([tmp_path / "whole", tmp_path / "failed"]))) == 1
