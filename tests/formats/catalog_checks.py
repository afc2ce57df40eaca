"""The promises that every scanned catalog keeps."""

import json
import pickle
from contextlib import closing

from shardline.sources.errors import DataError


def scan(catalog, part, cursor=0):
    """(value, key, cursor) for each sample."""
    found = []
    with closing(catalog.scan(part, cursor)) as reading:
        for run in reading:
            assert run.damaged == any(isinstance(value, DataError) for value in run.values)
            found += zip(run.values, run.keys, run.cursors, strict=True)
    return found


def everything(catalog):
    return [entry for part in range(len(catalog.names)) for entry in scan(catalog, part)]


def values(catalog):
    return [value for value, _, _ in everything(catalog)]


def check(catalog, expected, rng, resumes=4):
    """All parts give each sample once, and a scan from a cursor gives exactly the rest. Returns the keys."""
    catalog = pickle.loads(pickle.dumps(catalog))
    parts = [scan(catalog, part) for part in range(len(catalog.names))]
    assert repr([value for part in parts for value, _, _ in part]) == repr(expected)
    places = [(number, at) for number, part in enumerate(parts) for at in range(len(part))]
    for number, at in rng.sample(places, min(resumes, len(places))) + places[-1:]:
        cursor = json.loads(json.dumps(parts[number][at][2]))
        assert repr(scan(catalog, number, cursor)) == repr(parts[number][at + 1 :])
    keys = [key for part in parts for _, key, _ in part]
    assert len(set(keys)) == len(keys)
    json.dumps(catalog.describe())
    return keys
