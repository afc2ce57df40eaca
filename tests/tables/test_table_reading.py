"""Tables in each format, as tools and people save them."""

import datetime
import decimal
import gzip
import json

import pyarrow as pa
import pytest
from test_alignment import field, join, keyed_shards, write

from shardline.sources.errors import DataError, ShardlineWarning, UsageError


@pytest.fixture
def load(tmp_path):
    """Join files, given by name, to samples with the keys 01, 02 and 03, and return the columns."""
    paths = keyed_shards(tmp_path, {"a.tar": ["01", "02"], "b.tar": ["03"]})

    def load(files, **options):
        for name, content in files.items():
            if isinstance(content, str | bytes):
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
            else:
                write(tmp_path / name, content)
        joined = join(paths, [tmp_path / name for name in files], **options)
        return {name: field(joined, name) for name in joined.column_names()}

    return load


CLEAN = 'key,n,x,ok,zip,text\n01,1,0.5,true,007,"a, é"\n02,,1e3,FALSE,12,\n03,-3,2,,8,2024-01-01\n'
COLUMNS = {
    "n": [1, None, -3],
    "x": [0.5, 1000.0, 2.0],
    "ok": [True, False, None],
    "zip": ["007", "12", "8"],
    "text": ["a, é", None, "2024-01-01"],
}
OBJECTS = [{"key": f"0{n + 1}"} | {k: v[n] for k, v in COLUMNS.items() if v[n] is not None} for n in range(3)]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in OBJECTS)
SAVED = {
    "csv": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons": "\ufeffScores;;\r\n\r\n" + CLEAN.replace(",", ";").replace("a;", "a,").replace("0.5", "0,5"),
    "tabs": CLEAN.replace(",", "\t").replace("a\t", "a,").encode("utf-16"),
    "from R": CLEAN.replace("02,,", "02,NA,"),
    "jsonl": LINES,
    "jsonl gzip": gzip.compress(LINES.encode()),
    "jsonl utf-16": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array": json.dumps(OBJECTS, indent=2),
    "array on a line": json.dumps(OBJECTS),
    "parquet": pa.table({"__key__": ["01", "02", "03"], **COLUMNS}),
}


@pytest.mark.filterwarnings("error::shardline.ShardlineWarning")
@pytest.mark.parametrize("form", SAVED)
def test_the_format_is_told_by_content(load, form):
    columns = load({"table": SAVED[form]})
    assert columns == COLUMNS
    assert [type(columns[name][0]) for name in COLUMNS] == [int, float, bool, str, str]


def test_types_that_differ_between_files(load):
    first = [{"key": "01", "x": 1, "s": None, "o": {"a": 1}}, {"key": "02", "x": 2, "s": None, "o": None}]
    columns = load({"a.parquet": first, "b.jsonl": '{"key": 3, "x": 0.5, "s": "s", "o": {"b": [0.5]}, "new": 1}'})
    objects = [{"a": 1, "b": None}, None, {"a": None, "b": [0.5]}]
    assert columns == {"x": [1, 2, 0.5], "s": [None, None, "s"], "o": objects, "new": [None, None, 1]}
    assert load({"a.csv": "key,v\n01,1.50\n02,2", "b.csv": "key,v\n03,abc"}) == {"v": ["1.50", "2", "abc"]}
    assert load({"a.csv": "key,v\n01,1\n02,2", "b.csv": "key,v\n"}) == {"v": [1, 2, None]}
    with pytest.raises(DataError, match=r"'x' is int64 in .*a.parquet, but large_string in .*b.parquet"):
        load({"a.parquet": first, "b.parquet": [{"key": "03", "x": "3"}]})
    with pytest.raises(DataError, match=r"a.parquet: the column 'x' is double elsewhere"):
        load({"a.parquet": [{"key": "01", "x": 2**60 + 1}], "b.parquet": [{"key": "03", "x": 0.5}]})


def test_arrow_types(load):
    values = {
        "when": (datetime.datetime(2020, 1, 2, 3, 4, 5, 6), pa.timestamp("us")),
        "day": (datetime.date(2020, 1, 2), pa.date32()),
        "price": (decimal.Decimal("1.50"), pa.decimal128(5, 2)),
        "vector": ([0.5, 1.0], pa.list_(pa.float32(), 2)),
        "pairs": ([("a", 1)], pa.map_(pa.string(), pa.int32())),
        "raw": (b"\0\xff", pa.binary()),
        "huge": (2**64 - 1, pa.uint64()),
        "words": (["a"], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
    }
    table = pa.table({"key": ["03", "01"]} | {name: pa.array([v, v], kind) for name, (v, kind) in values.items()})
    assert load({"t.parquet": table}) == {name: [value, None, value] for name, (value, _) in values.items()}


@pytest.mark.parametrize(("first", "second"), [(1, "1"), (0.5, True), (["a"], "b"), ({"a": [1]}, {"a": ["1"]})])
def test_json_of_mixed_types(load, first, second):
    files = {"t.jsonl": "\n".join(json.dumps({"key": k, "v": v, "w": 1}) for k, v in [("01", first), ("02", second)])}
    with pytest.raises(DataError, match=r"t.jsonl, line 2: .* the column 'v': it mixes"):
        load(files)
    assert load(files, columns=(("w", "w"),)) == {"w": [1, 1, None]}


def test_numbers_in_doubt_stay_text(load):
    with pytest.warns(ShardlineWarning, match=r"line 3: the column 'v' is read as text, because '1,234'"):
        assert load({"t.tsv": "key\tv\n01\t5\n02\t1,234"}) == {"v": ["5", "1,234", None]}
    assert load({"t.csv": f"key,v\n01,{10**19}\n02,1"}) == {"v": [str(10**19), "1", None]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"key": "01"}\n{"key": "02"\n', "line 3: not JSON"),
        ('{"key": "01", "v": "\\ud83d"}', "line 1: .*surrogate"),
        ("01,5\n02,6\n", "no header"),
        ("key,v\n01,1,2\n", "line 2: 3 cells"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04\x14\0", "workbook"),
        (b"PAR1\x15\0\0\0", "damaged or cut short"),
        (gzip.compress(b"PAR1\x15", mtime=0), "compressed as a whole"),
        (gzip.compress(LINES.encode())[:-20], "gzip data"),
        ("", "no rows"),
    ],
)
def test_the_cause_is_named(load, content, message):
    with pytest.raises((DataError, UsageError), match=message):
        load({"table": content})


def test_what_a_folder_gives(tmp_path):
    paths = keyed_shards(tmp_path, {"a.tar": ["01"]})
    (tmp_path / "a_stats.json").write_text('{"count": 1}')
    (tmp_path / ".hidden.csv").write_text("key,v\n01,0")
    with pytest.raises(DataError, match="holds no table"):
        join(paths, tmp_path)
    (tmp_path / "manifest.json").write_text('{"key": "01", "v": 1}')
    assert field(join(paths, tmp_path), "v") == [1]
    (tmp_path / "scores.tsv").write_text("key\tv\n01\t2")
    assert field(join(paths, tmp_path), "v") == field(join(paths, tmp_path / "*"), "v") == [2]
