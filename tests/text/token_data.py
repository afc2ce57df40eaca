"""Documents in which every token is unique, so that a lost or repeated one shows."""

import itertools
import json

import numpy as np

import shardline as sl

PAD, BOS, EOS, FIRST = 0, 1, 2, 10


def documents(sizes):
    edges = np.cumsum([FIRST, *sizes])
    return [np.arange(start, stop, dtype=np.int32) for start, stop in itertools.pairwise(edges)]


def write(folder, sizes, index=True, per_shard=7):
    with sl.ShardWriter(folder / "d-%03d.tar", max_count=per_shard, index=index) as writer:
        for number, ids in enumerate(documents(sizes)):
            writer.write({"__key__": f"{number:06d}", "ids.npy": ids, "labels.npy": -ids, "cls": number})
    return writer.urls


def read(urls, **options):
    return sl.shards(urls, **options).decode().rename(input_ids="ids.npy", labels="labels.npy")


def listed(values):
    """A pipeline of these values."""
    return sl.mock(None, 1).flat_map(lambda _: values)


def tokens(item):
    """The documents' own tokens in a block or a batch."""
    ids = np.asarray(item["input_ids"])[np.asarray(item["attention_mask"])]
    return ids[ids >= FIRST].tolist()


def plain(item):
    if isinstance(item, dict):
        return {name: plain(value) for name, value in item.items()}
    return list(map(plain, item)) if isinstance(item, list) else item.tolist() if hasattr(item, "tolist") else item


def check_resumes(make):
    """Resume after every item, and once more from there. Returns the items."""
    pipeline = make()
    items, states = [], []
    for item in pipeline:
        items.append(plain(item))
        states.append(json.dumps(pipeline.state_dict()))
    for step, state in enumerate(states, 1):
        assert len(state) < 2000
        resumed, rest = make(), []
        resumed.load_state_dict(json.loads(state))
        for item in resumed:
            rest.append(plain(item))
            if len(rest) == 1:
                later = resumed.state_dict()
        assert rest == items[step:]
        if rest:
            resumed.load_state_dict(later)
            assert list(map(plain, resumed)) == items[step + 1 :]
    return items
