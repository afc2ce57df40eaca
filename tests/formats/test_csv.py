import csv
import gzip
import io
import random
import warnings

import pyarrow.csv
import pytest
from catalog_checks import check, everything, values

import shardline as sl
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.formats import content
from shardline.sources.formats.delimited import Csv
from shardline.sources.formats.delimited_sheet import Sheet
from shardline.sources.listing import read_rows
from shardline.sources.storage import Storage

pytestmark = pytest.mark.filterwarnings("error::shardline.sources.errors.ShardlineWarning", "ignore:.*its header again")

PIECES = ["a", "bc", " ", "é", "語", ",", ";", "\t", '"', "\n", "\r\n", "\r", "\u2028", "\x0c", "1,5", "|"]
CLEAN = [{"name": "Zoë", "score": "1"}, {"name": "Bo", "score": "2"}]


@pytest.fixture
def opened(tmp_path):
    def catalog(data, **options):
        (path := tmp_path / "a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return Csv(**options).open(Storage(), path, None)

    return catalog


def table(rng, count, separator):
    names = [f"c{n}" for n in range(rng.randint(2, 5))]
    rows = [[f"r{n}", *("".join(rng.choices(PIECES, k=rng.randint(0, 6))) for _ in names[1:])] for n in range(count)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])).writerows(
        [names, *rows]
    )
    return text.getvalue(), [dict(zip(names, row)) for row in rows]


@pytest.mark.parametrize("seed", range(16))
def test_rows_are_those_of_csv_and_pyarrow_and_resume_anywhere(opened, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(content, "CHUNK_BYTES", rng.choice([509, 1 << 17]))
    separator = rng.choice(",;\t|")
    text, expected = table(rng, 3000 if seed < 2 else rng.choice([1, 5, 60]), separator)
    arrow = pyarrow.csv.read_csv(
        io.BytesIO(text.encode()),
        parse_options=pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(expected[0], "string")),
    )
    assert arrow.to_pylist() == expected
    data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    check(opened(gzip.compress(data) if seed % 3 == 1 else data, multiline=True), expected, rng, resumes=2)


@pytest.mark.parametrize("seed", range(6))
def test_fuzzed_bytes_give_the_same_rows_however_they_are_cut(opened, seed, monkeypatch):
    rng = random.Random(seed)
    pieces = [b"a", b",", b",", b'"', b"\n", b"\n", b"\r", b"a,b\n", b" ", b"\0", b"\xff", b"\x1a"]
    for _ in range(15):
        data = b"x,y\n" + b"".join(rng.choices(pieces, k=rng.randint(0, 150)))
        options = {"header": 1, "separator": ",", "encoding": "utf-8", "row_bytes": rng.choice([12, 1000])}
        catalog, seen = opened(data, multiline=rng.random() < 0.8, **options), []
        whole = everything(catalog)
        monkeypatch.setattr(content, "CHUNK_BYTES", rng.randint(1, 9))
        for at, (_, _, cursor) in list(enumerate(whole))[:3]:
            seen = [(v, k) for run in catalog.scan(0, cursor) for v, k in zip(run.values, run.keys)]
            assert [(isinstance(v, DataError) or v, k) for v, k in seen] == [
                (isinstance(v, DataError) or v, k) for v, k, _ in whole[at + 1 :]
            ]


@pytest.mark.parametrize("seed", range(2))
def test_the_shortcut_in_c_changes_nothing(opened, seed, monkeypatch):
    rng, taken, shortcut = random.Random(seed), [], Sheet._regular_run
    cells = [
        "a",
        "x",
        "y",
        "é",
        "",
        " ",
        "\xa0",
        '""',
        '"a""b"',
        '"a\n,b"',
        '"\r"',
        '"a',
        'a"',
        '"a"b',
        "\ufeff",
        "\x1a",
    ]

    def outcome(data, options, method):
        monkeypatch.setattr(Sheet, "_regular_run", method)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            found = [
                (str(value).partition("a quote is not")[0], *rest)
                for value, *rest in everything(opened(data, **options))
            ]
            return found, [str(each.message) for each in heard]

    for _ in range(150):
        rows = (",".join(rng.choices(cells, k=rng.choice([2] * 9 + [1, 3]))) for _ in range(rng.randint(1, 4)))
        data = "x,y\n" + "".join(row + rng.choice(["\n", "\r\n", "\r", ""]) for row in rows)
        options = {"header": 1, "separator": ",", "quoted": rng.random() < 0.8, "row_bytes": rng.choice([8, 99])}
        options |= {"multiline": rng.choice([None, True, False]), "columns": rng.choice([None, ["y"], ["y", "x"]])}
        fast = outcome(data, options, lambda *both: taken.append(shortcut(*both)) or taken[-1])
        assert fast == outcome(data, options, lambda *_: None), (data, options)
    assert sum(map(bool, taken)) > 20


@pytest.mark.parametrize(
    "data",
    [
        "name,score\nZoë,1\nBo,2",
        "\ufeffname;score\r\nZoë;1\r\nBo;2\r\n\x1a",
        "name\tscore\rZoë\t1\rBo\t2\r".encode("utf-16"),
        "sep=:\nname:score\nZoë:1\nBo:2\n",
        "\n,,\nname,score,\nZoë,1,\n,,\n\nBo,2,\n",
        'name, score\n"Zoë", 1\nBo, "2"\n',
        "name,score\nZoë,1\n\ufeffname,score\nBo,2\n",
    ],
)
def test_saved_files_read_like_a_clean_one_here_and_in_pack(opened, data):
    assert values(opened(data)) == CLEAN
    listed = read_rows(data.encode() if isinstance(data, str) else data, "a.csv", ["name"], str.isdigit)
    assert [row.values for row in listed] == CLEAN


def test_a_guess_is_announced_and_an_option_settles_it(opened):
    titled, old = "Scores, 3rd term\n\nname;score\nZoë;1\nBo;2\n", "name,score\nZoë,1\nBo,2\n".encode("cp1252")
    with pytest.warns(ShardlineWarning, match="header=3"):
        assert values(opened(titled)) == CLEAN
    with pytest.warns(ShardlineWarning, match="Windows-1252"):
        assert values(opened(old)) == CLEAN
    assert values(opened(titled, header=3)) == values(opened(old, encoding="cp1252")) == CLEAN


@pytest.mark.parametrize(
    "data, options, expected",
    [
        (",text\n0,a\n1,b\n", {}, [{"column 1": "0", "text": "a"}, {"column 1": "1", "text": "b"}]),
        ("id,note\na,\nb,\n", {}, [{"id": "a", "note": ""}, {"id": "b", "note": ""}]),
        ("a;b\n1,5;2,5\n", {}, [{"a": "1,5", "b": "2,5"}]),
        ("word\nword\n a \n", {}, [{"word": "word"}, {"word": " a "}]),
        ("1\t2\n3\t4\n", {"header": ["a", "b"], "columns": ["b"]}, [{"b": "2"}, {"b": "4"}]),
        ('a\tb\n"x\ty"\n', {"quoted": False}, [{"a": '"x', "b": 'y"'}]),
        ("a,b\nx\n,\n", {"pad": True, "keep_blank": True}, [{"a": "x", "b": ""}, {"a": "", "b": ""}]),
        ('"a, b",c\n x, y\n', {}, [{"a, b": " x", "c": " y"}]),
        ("a,b\n", {}, []),
    ],
)
def test_layouts(opened, data, options, expected):
    assert values(opened(data, **options)) == expected


@pytest.mark.parametrize(
    "separator, cell, kind, decimal, expected",
    [
        (";", "1,234", float, None, 1.234),
        (";", "1.234,5", float, None, 1234.5),
        (";", "0.5", "float", None, 0.5),
        (";", "1.234", float, None, "decimals or for thousands"),
        (";", "1.234", int, ",", 1234),
        (";", "1.5", float, ",", "decimal mark"),
        ("\t", "1,234", float, None, "decimals or for thousands"),
        ("\t", "1,234", float, ".", 1234.0),
        ("\t", "1,234,567", int, None, 1234567),
        (",", "3.0", int, None, 3),
        (",", "3.5", int, None, "cannot be read as int"),
        (",", "1_0", int, None, "cannot be read as int"),
        (",", "NA", int, None, None),
        (",", "FALSE", bool, None, False),
        (",", "maybe", bool, None, "true or false"),
        (",", "a b", str.split, None, ["a", "b"]),
    ],
)
def test_types(opened, separator, cell, kind, decimal, expected):
    first, second = values(
        opened("k,v\nx,{}\ny,\n".replace(",", separator).format(cell), types={"v": kind}, decimal=decimal)
    )
    assert second == {"k": "y", "v": None}
    if isinstance(expected, str):
        assert "a.csv, line 2 (byte 4)" in str(first) and expected in str(first)
    else:
        assert repr(first["v"]) == repr(expected)


@pytest.mark.parametrize(
    "row, message",
    [
        (b'x,"open', "quote is not closed"),
        (b'x,"a"b', "quoted=False"),
        (b"x,y,z", "3 cells under 2"),
        (b"x", "pad=True"),
        (b"x,\0", "NUL"),
        (b"x,\xff", "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_and_costs_no_other(opened, row, message):
    first, bad, *rest = values(opened("k,v\né,b\n".encode() + row + b"\nc,d\n" * 3))
    assert "a.csv, line 3 (byte 9)" in str(bad) and message in str(bad)
    assert [first, *rest] == [{"k": "é", "v": "b"}, *[{"k": "c", "v": "d"}] * 3]


def test_stray_quotes_swallow_no_rows_in_silence(opened):
    data = 'k,v\na,"x\nb,y\nc,z"\n'
    with pytest.warns(ShardlineWarning, match="line 2 .* 3 lines that look like rows"):
        assert len(values(opened(data))) == 1
    for options in ({"multiline": False}, {"row_bytes": 8}):
        bad, *rest = values(opened(data, **options))
        assert "not closed within" in str(bad) and [row["k"] for row in rest] == ["b", "c"]


def test_an_open_quote_holds_little_of_the_file(opened):
    runs = list(opened('k,v\na,"x\n' + f"b,{'y' * 500}\n" * 4000, row_bytes=1000).scan(0, 0))
    assert sum(len(run.values) for run in runs) == 4001 and max(len(run.values) for run in runs) < 600


@pytest.mark.parametrize(
    "data, message",
    [
        ("1,2\n3,4\n", "no header"),
        ("a,a\nx,y\n", "two columns are named 'a'"),
        ('"a,b\nx,y\n', "line 1: a quote"),
        ('{"a": 1, "b": 2}\n', "sl.jsonl"),
        (b"PK\x03\x04\x14\0", "workbook"),
        ("<!DOCTYPE html>\n", "HTML page"),
        (gzip.compress(b"a,b\nx,y\n", mtime=0)[:-9], "a.csv"),
    ],
)
def test_files_that_are_refused(opened, data, message):
    with pytest.raises(DataError, match=message):
        values(opened(data))


@pytest.mark.parametrize(
    "options",
    [{"columns": "a"}, {"header": 0}, {"header": True}, {"types": {"a": "date"}}, {"separator": "\\t"}, {"index": 1}],
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Csv(**options)


def test_a_misspelled_column_is_never_skipped(opened):
    with pytest.raises(UsageError, match="Did you mean 'score'"):
        values(opened("name,score\na,1\n", types={"scor": int}))


@pytest.mark.slow
def test_the_contract(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.csv").write_text("k,v\n" + "".join(f'{number}-{n},"a\nb"\n' for n in range(12)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sl.testing.check(lambda **options: sl.csv(tmp_path, **options).shuffle(20))
    assert len({row["k"] for row in sl.csv(tmp_path)}) == 48
