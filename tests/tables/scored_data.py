"""Documents with a table beside them. Document n has `length(n)` tokens, all of them n + 1."""

import io
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from shardsets import write_tar

import shardline as sl

SIZES = [70, 0, 45, 1, 84, 40]
COUNT = sum(SIZES)
KINDS = ["tar", "gzip", "parquet"]
COLUMNS = ["tokens", "score", "kind"]


def length(number):
    return 1 + (number * 7919 + 5) % 31


def row(number):
    kind = "rare" if number % 40 == 7 else "abc"[number % 7 % 3]
    return {"key": f"{number:06d}", "tokens": length(number), "score": number * 37 % 100 / 100, "kind": kind}


def write_table(path, numbers=range(COUNT), change=lambda row: row):
    order = np.random.default_rng(0).permutation(list(numbers)).tolist()
    pq.write_table(pa.Table.from_pylist([change(row(number)) for number in order]), path)
    return path


def write_data(root, filler=0, sizes=SIZES):
    """A folder for each of `KINDS`, and table.parquet."""
    for kind in KINDS:
        (root / kind).mkdir()
    for shard, stop in enumerate(np.cumsum(sizes).tolist()):
        own, members = range(stop - sizes[shard], stop), []
        for number in own:
            np.save(file := io.BytesIO(), np.full(length(number), number + 1))
            members += [(f"{number:06d}.npy", file.getvalue())] + [(f"{number:06d}.bin", bytes(filler))] * bool(filler)
        write_tar(root / f"tar/{shard}.tar", members)
        write_tar(root / f"gzip/{shard}.tar.gz", members, "w:gz")
        if own:
            table = pa.table({"key": [f"{n:06d}" for n in own], "npy": [[n + 1] * length(n) for n in own]})
            pq.write_table(table, root / f"parquet/{shard}.parquet", row_group_size=32)
    sl.build_index(root / "tar")
    sl.build_index(root / "gzip")
    write_table(root / "table.parquet", range(sum(sizes)))
    return root


def joined(root, kind="tar", table=None, files=None, **options):
    urls = sorted(map(str, (root / kind).glob("[0-9]*.*[rzt]")))[:files]
    source = sl.parquet(urls, **options) if kind == "parquet" else sl.shards(urls, block_bytes=9000, **options)
    return source.join(table or root / "table.parquet", columns=COLUMNS)


def numbers_in(item):
    """The documents in a sample, a batch or a block, which must each be whole."""
    rows = item["npy"] if isinstance(item["npy"], list) and not np.isscalar(item["npy"][0]) else [item["npy"]]
    tokens = np.concatenate([np.asarray(each).ravel() for each in rows])
    found = []
    for token, count in zip(*np.unique(tokens[tokens > 0], return_counts=True)):
        assert count % length(token - 1) == 0
        found += [int(token) - 1] * (count // length(token - 1))
    return found


def everything(*legs):
    return sorted(number for ranks in legs for items in ranks for item in items for number in numbers_in(item))


def leg(make, world_size, state=None, steps=None, strict=True):
    """The items of each rank over some steps, or over all, and the merged state after them."""
    items, states = [], []
    for rank in range(world_size):
        pipeline = make(rank=rank, world_size=world_size)
        if state:
            pipeline.load_state_dict(state, strict)
        running = iter(pipeline)
        items.append(list(islice(running, steps)))
        states.append(json.loads(json.dumps(pipeline.state_dict())))
        running.close()
    return items, sl.merge_states(states)
