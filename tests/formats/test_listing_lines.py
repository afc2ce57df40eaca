import gzip
import pickle

import pytest

from shardline.sources.errors import DataError
from shardline.sources.formats import open_jsonl
from shardline.sources.listing import read_rows
from shardline.sources.storage import Storage


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("bad, message", [("\0", "there is a NUL"), ("\ud800", "the text is not UTF")])
def test_a_bad_character_in_a_csv_is_given_its_line(ending, encoding, bad, message):
    data = ending.join(["path,text", "a.jpg,Ċ", "", f"b.jpg,x{bad}y", ""]).encode(encoding, "surrogatepass")
    with pytest.raises(DataError, match=rf"a\.csv, line 4: {message}"):
        read_rows(data, "a.csv", ["path"], lambda cell: "." in cell)


def test_a_compressed_listing_is_named():
    with pytest.raises(DataError, match="compressed with gzip"):
        read_rows(gzip.compress(b"path\na.jpg\n"), "a.csv", ["path"], lambda cell: "." in cell)


def test_a_key_takes_its_line_to_another_process(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('"a"\n"\\ud800"\n')
    keys = pickle.loads(pickle.dumps([key for run in open_jsonl(Storage(), path).scan(0, 0) for key in run.keys]))
    assert keys == [0, 4] and keys[1].place() == f"{path}, line 2 (byte 4)"
