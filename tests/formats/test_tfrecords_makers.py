"""TensorFlow writes the files, and its reader is the oracle."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_tfrecords import framed, mutants, parsed

import shardline as sl

MAKERS = Path(__file__).parents[2] / ".tools" / "makers-tensorflow"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MAKERS.is_dir(), reason="run make test-slow")]

PROGRAM = """
import pickle, random
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

rng = random.Random(0)

def fill(feature, kind):
    count = rng.choice([0, 1, 1, 2, 300])
    make = [lambda: rng.randbytes(rng.randrange(900)), rng.random, lambda: rng.randrange(-2**63, 2**63) >> count % 61]
    getattr(feature, ["bytes_list", "float_list", "int64_list"][kind]).value.extend(make[kind]() for _ in range(count))

def value(feature):
    kind = feature.WhichOneof("kind")
    values = kind and list(getattr(feature, kind).value)
    return np.array(values, "f4" if kind == "float_list" else "i8") if kind in ("float_list", "int64_list") else values

def sample(record):
    try:
        message = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        return None
    steps = {name: list(map(value, each.feature)) for name, each in message.feature_lists.feature_list.items()}
    return {name: value(each) for name, each in message.context.feature.items()} | steps

def read(name, compression=""):
    return [sample(record.numpy()) for record in tf.data.TFRecordDataset(name, compression)]

found = {"mutants": read("mutants")}
for compression in ("", "GZIP", "ZLIB"):
    with tf.io.TFRecordWriter(name := f"file{compression}", compression) as writer:
        for number in range(60):
            message = tf.train.Example() if number % 4 else tf.train.SequenceExample()
            for kind in range(3):
                fill((message.features if number % 4 else message.context).feature[f"é/{kind}"], kind)
                for _ in range(0 if number % 4 else 3):
                    fill(message.feature_lists.feature_list[f"steps{kind}"].feature.add(), kind)
            writer.write(message.SerializeToString())
    found[name] = read(name, compression)
with open("found", "wb") as file:
    pickle.dump(found, file)
"""


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        return str(value.dtype), repr(value.tolist())
    return list(map(plain, value)) if isinstance(value, list) else value


def test_against_tensorflow(tmp_path):
    (tmp_path / "mutants").write_bytes(framed(*mutants(5000)))
    environment = {**os.environ, "PYTHONPATH": str(MAKERS), "NO_GCE_CHECK": "true"}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True)
    found = pickle.loads((tmp_path / "found").read_bytes())
    for name in ("file", "fileGZIP", "fileZLIB"):
        assert len(found[name]) == 60 and plain(list(sl.tfrecords(tmp_path / name, lists=True))) == plain(found[name])
    pairs = [pair for pair in zip(parsed(mutants(5000)), found["mutants"], strict=True) if isinstance(pair[0], dict)]
    assert len(pairs) > 200
    for ours, theirs in pairs:
        # Protobuf's C parser drops a map's entry that has an unknown field, where its others keep the entry.
        assert theirs is not None and plain(theirs).items() <= plain(ours).items()
