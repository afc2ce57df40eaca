import gzip
import pickle
import random
from pydoc_data.topics import topics

import numpy as np
import pytest
from token_data import check_resumes, listed, plain
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import shardline as sl

TEXTS = ["", "naïve 日本語 🙂", "a <s> b", *(text[: 20 * n] for n, text in enumerate(list(topics.values())[:20]))]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


def load(saved):
    return Tokenizer.from_file(str(saved))


def truth(saved, **options):
    tokenizer = load(saved)
    return [tokenizer.encode(text, **options).ids for text in TEXTS]


def ids(tokenizer, **options):
    arrays = list(listed(TEXTS).tokenize(tokenizer, **options))
    assert {array.dtype for array in arrays} == {np.dtype(np.int32)}
    return plain(arrays)


def test_every_way_to_name_a_tokenizer_gives_its_ids(saved):
    tokenizer, expected = load(saved), truth(saved)
    for given in (tokenizer, saved, str(saved), str(saved.parent), tokenizer.encode, lambda t: tokenizer.encode(t).ids):
        assert ids(given) == expected
    assert ids(tokenizer.encode_batch, batched=True) == expected
    assert ids(tokenizer, add_special_tokens=False) == truth(saved, add_special_tokens=False) != expected


def test_padding_truncation_and_dropout_are_off_and_the_users_tokenizer_is_untouched(saved):
    tokenizer = load(saved)
    tokenizer.enable_padding(length=9)
    tokenizer.enable_truncation(9)
    tokenizer.model.dropout = 0.5
    assert ids(tokenizer) == truth(saved)
    assert len(tokenizer.encode(TEXTS[-1])) == len(tokenizer.encode("")) == 9


def test_special_tokens_in_the_text_stay_text_if_the_tokenizer_says_so(saved):
    tokenizer = load(saved)
    tokenizer.encode_special_tokens = True
    pipeline = sl.mock("a <s> b", 1).tokenize(tokenizer)
    for copy in (pipeline, pickle.loads(pickle.dumps(pipeline))):
        assert plain(list(copy)) == [tokenizer.encode("a <s> b").ids] != [truth(saved)[2]]


def test_transformers_tokenizers(saved):
    transformers = pytest.importorskip("transformers")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(saved), pad_token="<s>", model_max_length=5)
    fast(TEXTS, padding=True, truncation=True)  # Leaves both switched on in its backend.
    assert ids(fast) == truth(saved)
    slow = transformers.ByT5Tokenizer()
    assert ids(slow) == [slow(text)["input_ids"] for text in TEXTS]


def test_a_hub_name_is_fetched_on_first_use_and_only_its_json(saved, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda **request: asked.append(request) or str(saved))
    pipeline = listed(TEXTS).tokenize("someone/model@v2")
    assert not asked
    assert plain(list(pipeline)) == truth(saved)
    assert [(r["repo_id"], r["filename"], r["revision"]) for r in asked] == [("someone/model", "tokenizer.json", "v2")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_file_as_windows_saves_it(saved, tmp_path, encoding):
    (tmp_path / "t.json").write_text(saved.read_text("utf-8"), encoding, newline="\r\n")
    assert ids(tmp_path / "t.json") == truth(saved)


def test_a_tokenizer_that_does_not_load_is_never_skipped(tmp_path):
    (tmp_path / "cut.json").write_text("{")
    for name in ("absent.json", "cut.json", ""):
        with pytest.raises(sl.UsageError, match="Cannot load a tokenizer from the file"):
            list(sl.mock("x", 3).tokenize(str(tmp_path / name), on_error="skip"))
    for wrong in (7, "s3://key:secret@bucket/tokenizer.json"):
        with pytest.raises(sl.UsageError, match="tokenize takes") as refusal:
            sl.mock("x", 1).tokenize(wrong)
        assert "secret" not in str(refusal.value)


def test_fields(saved):
    expected, sample = truth(saved)[1], {"txt": TEXTS[1].encode("utf-8-sig"), "cls": 3}
    assert plain(list(sl.mock(sample, 1).tokenize(saved))) == [{"cls": 3, "input_ids": expected}]
    assert plain(list(sl.mock(sample, 1).tokenize(saved, "txt", to="t", keep=True))) == [sample | {"t": expected}]
    chat = sl.mock({"turns": [[4, 5], [6]]}, 2)
    for pipeline in (
        chat.tokenize(lambda turns: {"input_ids": turns[0] + turns[1], "labels": [0, 0, 6]}, "turns"),
        chat.tokenize(
            lambda n: {"input_ids": [[4, 5, 6]] * len(n), "labels": [[0, 0, 6]] * len(n)}, "turns", batched=True
        ),
    ):
        assert plain(list(pipeline)) == [{"input_ids": [4, 5, 6], "labels": [0, 0, 6]}] * 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"text": None}, "NoneType"), ({"text": ["a", "b"]}, "list"), ({"text": "\ud800"}, "surrogate"), ({}, "no field")],
)
def test_a_bad_text_costs_only_its_own_sample(saved, bad, message):
    samples = listed([{"text": text} for text in TEXTS[:9]] + [bad] + [{"text": text} for text in TEXTS[9:]])
    with pytest.raises(sl.DataError, match=message):
        list(samples.tokenize(saved))
    skipping = samples.tokenize(saved, on_error="skip")
    assert [sample["input_ids"].tolist() for sample in skipping] == truth(saved)
    assert skipping.skipped == 1


def test_a_function_is_seeded_and_its_results_are_checked():
    assert (
        len({item[0] for item in check_resumes(lambda: sl.mock("", 4).tokenize(lambda _: [random.getrandbits(30)]))})
        == 4
    )
    with pytest.raises(sl.DataError, match="32 bits"):
        list(sl.mock("", 1).tokenize(lambda _: [1 << 40]))
    with pytest.raises(sl.UsageError, match="0 results for 1 texts"):
        list(sl.mock("", 1).tokenize(lambda _: [], batched=True))


def test_the_contract(saved, tmp_path):
    with sl.ShardWriter(tmp_path / "t-%d.tar", max_count=6) as writer:
        for number, text in enumerate(TEXTS):
            writer.write({"__key__": str(number), "txt": text})

    def make(rank, world_size):
        return sl.shards(writer.urls, rank=rank, world_size=world_size).shuffle(5).tokenize(load(saved))

    assert len(make(0, 1)) == len(TEXTS)
    sl.testing.check(
        make, expected=map(tuple, truth(saved)), samples=lambda s: [tuple(s["input_ids"].tolist())], skip="loader"
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_lone_surrogate_is_given_its_line(saved, tmp_path, name):
    data = b'{"text": "\\ud83d\\ude42"}\n\n' * 50 + b'{"text": "ab\\ude42"}\n{"text": "c"}\n'
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    source = sl.jsonl([tmp_path / name], part_bytes=200)
    for failing in (source.shuffle(20).tokenize(saved), source.tokenize(lambda text: list(text.encode()))):
        with pytest.raises(sl.DataError, match=rf"{name}, line 101 \(byte 1300\): character 2 .* lone surrogate"):
            list(failing)
    mended = source.map_dict(text=lambda text: text.encode(errors="replace").decode())
    assert len(list(mended.tokenize(saved))) == 52
