import copy
import gzip
import io
import json
import pickle
import random
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.sources.codecs import as_decoder, decoder_for, encode
from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.limits import Limits


def decode(field, data, **options):
    """Decode alone and in a chunk, which must agree."""
    decoder = decoder_for(field, **options)
    value = decoder(data)
    chunk = decoder.decode_all([data, data], np.zeros(2, np.uint64), Limits(), None)
    assert repr(chunk) == repr([value, value])
    return value


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
VALUES = [
    ("txt", "naïve \r\n"),
    ("txt", ""),
    ("txt", "\ufeffmarked"),
    ("txt", "a\0b\0"),
    ("cls", -3),
    ("left.ID", 10**30),
    ("json", {"a": [1, 2.5, None, "é\ud800", float("nan"), 10**30]}),
    ("json", "123"),
    ("npy", GRID),
    ("npy", GRID.T),
    ("npy", np.array(3)),
    ("npy", np.zeros((0, 2), ">i2")),
    ("npy", np.array([(1, "é")], [("a", "i4"), ("b", "U2")])),
    ("npz", {"file": GRID, "a/b": np.array(["x"])}),
    ("mp", {1: b"\xff", "a": [None, 1.5]}),
    ("safetensors", {"a": torch.ones(2, dtype=torch.bfloat16), "b": torch.arange(6).view(2, 3).T}),
    ("pth", {"a": [torch.arange(3), (1, "x")]}),
    ("pyd", [Fraction(1, 3), torch.arange(3), torch.tensor(1.5, dtype=torch.bfloat16)]),
]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(("field", "value"), VALUES)
def test_decoding_undoes_encoding(field, value, suffix):
    data = encode(field + suffix, value)
    assert repr(decode(field + suffix, data, allow_pickle=field == "pyd")) == repr(value)
    assert encode(field + suffix, data) == data
    assert encode(field + suffix, copy.deepcopy(value)) == data


@pytest.mark.parametrize(
    ("field", "value"),
    [("txt", "é"), ("cls", 3), ("json", {"a": 1}), ("npy", GRID), ("npz", {"a": GRID}), ("mp", [1])],
)
def test_webdataset_agrees_both_ways(field, value):
    theirs = webdataset.writer.encode_based_on_extension1(value, field, webdataset.writer.default_handlers)
    assert repr(decode(field, theirs)) == repr(value)
    assert repr(webdataset.autodecode.basichandlers(field, encode(field, value))) == repr(value)


def test_no_clock_reaches_the_bytes():
    assert encode("txt.gz", "a")[4:8] == bytes(4)
    assert encode("npz", {"a": GRID})[10:14] == b"\0\0\x21\0"  # 1980-01-01


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_windows_saves_it(encoding):
    assert decode("txt", "café\r\n".encode(encoding)) == "café\r\n"
    assert decode("txt", "привет\nмир\n".encode(encoding)) == "привет\nмир\n"
    assert decode("cls", " 7\r\n".encode(encoding)) == 7
    assert decode("json", '{"a": "é"}\r\n'.encode(encoding)) == {"a": "é"}


@pytest.mark.parametrize("text", ["café\0", "abc\0abc\0", "a line\n\0", "padded \0\0\0\0\0"])
def test_a_stray_nul_is_not_taken_for_utf16(text):
    assert decode("txt", text.encode()) == text


def test_json_numbers_are_the_standard_library_s():
    rng = random.Random(0)
    texts = ["NaN", "-Infinity", "1e999", "-0", "-0.0", '"\\udc00"', '{"a":1,"a":2}', str(2**64), "1e-999"]
    for _ in range(5000):
        number = rng.choice([1, -1]) * rng.randrange(10 ** rng.randint(15, 24))
        texts += [str(number), f"{number}.5", f"0.{abs(number)}e{rng.randint(-330, 310)}"]
    assert [repr(decode("json", text.encode())) for text in texts] == [repr(json.loads(t)) for t in texts]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_any_json_value_comes_back(value):
    assert repr(decode("json", json.dumps([value]).encode())) == repr([value])
    assert repr(decode("json", encode("json", [value]))) == repr([value])


def test_json_takes_arrays_and_dumped_text():
    assert encode("json", {"a": np.arange(2), "b": np.float32(1), "c": torch.tensor(2)}) == (
        b'{"a":[0,1],"b":1.0,"c":2}'
    )
    assert decode("json", encode("json", '{"a": 1}')) == {"a": 1}


@pytest.mark.parametrize("field", ["npy", "npz", "safetensors", "pt", "pkl"])
@pytest.mark.parametrize("whole", [torch.zeros(1000, 1000), np.zeros((1000, 1000))], ids=["torch", "numpy"])
def test_a_view_is_stored_alone(field, whole):
    for view in (whole[3, :10], whole[:10, 3]):
        assert len(encode(field, view if field == "npy" else {"a": view})) < 2000


def test_arrays_are_writable():
    assert decode("npy", encode("npy", GRID)).flags.writeable
    assert decode("npz", encode("npz", {"a": GRID}))["a"].flags.writeable
    data = encode("safetensors", {"a": GRID})
    decode("safetensors", data)["a"].zero_()
    assert data == encode("safetensors", {"a": GRID})


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def saved(save, *args, **options):
    file = io.BytesIO()
    save(file, *args, **options)
    return file.getvalue()


def test_data_is_not_executed_unless_asked(tmp_path):
    touch = Touch(tmp_path / "ran")
    fields = {
        "npy": saved(np.save, np.array([touch])),
        "npz": saved(np.savez, a=np.array([touch])),
        "pth": saved(lambda file: torch.save(touch, file)),
        "pkl.gz": gzip.compress(pickle.dumps(touch)),
    }
    for field, data in fields.items():
        with pytest.raises((DataError, UsageError), match="allow_pickle=True"):
            decode(field, data)
    assert not touch.path.exists()
    decode("pkl.gz", fields["pkl.gz"], allow_pickle=True)
    assert touch.path.exists()


def test_unpacked_size_is_limited():
    half = gzip.compress(bytes(600))
    assert decode("bin.gz", half * 2) == bytes(1200)
    fields = {
        "gz": half * 2,
        "npz": saved(np.savez_compressed, a=np.zeros(1000)),
        "pt": encode("pt", torch.zeros(1000)),
    }
    for field, data in fields.items():
        with pytest.raises(LimitError, match="field_bytes"):
            decoder_for(field).decode(data, 0, Limits(field_bytes=1000))


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        ("txt", "café".encode("cp1252"), "Windows-1252"),
        ("cls", b"cat", "not an integer"),
        ("json", b"", "empty"),
        ("json", b"{'a': 1}", "repr"),
        ("json", b'{"a": [1', "ends before"),
        ("json", b"```json\n{}\n```", "Markdown"),
        ("json", b"// note\n{}", "no comments"),
        ("json", b"[1,]", "trailing comma"),
        ("json", b"[" * 100_000, "cannot be read"),
        ("npy", encode("npy", GRID)[:-1], "cut short"),
        ("npy", encode("npy", GRID) * 2, "several arrays"),
        ("npy", encode("npy", GRID).replace(b"descr", b"dascr"), "damaged"),
        ("npy", encode("npz", {"a": GRID}), ".npz"),
        ("npz", encode("npz", {"a": GRID})[:-9], "cut short"),
        ("mp", b"\x92\x01", "msgpack"),
        ("safetensors", b"abc", "safetensors"),
        ("txt.gz", gzip.compress(b"abc")[:-2], "cut short"),
        ("txt.gz", b"abc", "not gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_names_its_cause(field, data, cause):
    with pytest.raises(DataError, match=cause):
        decode(field, data)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("txt", 3),
        ("cls", 2.5),
        ("cls", "cat"),
        ("json", {1, 2}),
        ("npy", [None]),
        ("npz", GRID),
        ("mp", 10**30),
        ("pt", Fraction(1)),
        ("pkl", lambda: 1),
        ("unknown", GRID),
    ],
)
def test_a_value_that_does_not_fit_is_refused(field, value):
    with pytest.raises(UsageError, match=f"field '{field}'"):
        encode(field, value)


def test_a_user_s_decoder():
    assert decoder_for("bin") is None
    assert as_decoder("a.gz", bytes.upper)(gzip.compress(b"a")) == b"A"
    assert as_decoder("a.gz", decoder_for("cls"))(gzip.compress(b"1")) == 1
    with pytest.raises(UsageError, match="function"):
        as_decoder("jpg", "pil")


@pytest.mark.parametrize("field", ["png", "tif", "png.gz"])
def test_images_go_to_the_image_codecs(field):
    pixels = np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8)
    data = encode(field, pixels)
    assert encode(field, decoder_for(field)(data)) == data


def test_nothing_heavy_is_imported():
    script = (
        "import sys, shardline.sources.audio, shardline.sources.video, shardline.sources.formats\n"
        "from shardline.sources.codecs import decoder_for\n"
        "[decoder_for(field) for field in ('json', 'pt', 'wav', 'mp4')]\n"
        "print({'torch', 'av', 'soundfile', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
