"""Recordings with a table of captions and one of durations. The bytes of recording n spell its key."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from shardsets import write_tar

import shardline as sl

KINDS = ["tar", "gzip", "files", "parquet"]


def name(number):
    return f"r{number:04d}"


def captions(rows):
    """The table in which recording n has `rows[n]` rows. Those of one recording lie apart, in their order."""
    return [
        {"key": name(n), "start": 2.0 * at, "text": f"{name(n)}#{at}", "words": 1 + (n * 7 + at * 5) % 9}
        for at in range(max(rows))
        for n in reversed(range(len(rows)))
        if at < rows[n]
    ]


def save(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def write_recordings(root, sizes, kinds=KINDS, filler=0):
    """A folder for each of `kinds`, with so many recordings in each shard."""
    for kind in kinds:
        (root / kind).mkdir(parents=True)
    for shard, stop in enumerate(np.cumsum(sizes).tolist()):
        keys = list(map(name, range(stop - sizes[shard], stop)))
        members = [(f"{key}.bin", key.encode() + bytes(filler)) for key in keys]
        if "tar" in kinds:
            write_tar(root / f"tar/{shard}.tar", members)
        if "gzip" in kinds:
            write_tar(root / f"gzip/{shard}.tar.gz", members, "w:gz")
        for file, data in members if "files" in kinds else ():
            (root / "files" / file).write_bytes(data)
        if keys and "parquet" in kinds:
            table = pa.table({"key": keys, "__key__": keys, "bin": [data for _, data in members]})
            pq.write_table(table, root / f"parquet/{shard}.parquet", row_group_size=3)
    for kind in {"tar", "gzip"} & set(kinds):
        sl.build_index(root / kind)
    return root


def source(root, kind="tar", shuffle=False, **options):
    build = {"files": partial(sl.files, layout="stems"), "parquet": sl.parquet}.get(kind, sl.shards)
    return build(root / kind, **options).shuffle_shards() if shuffle else build(root / kind, **options)


def keys_in(*legs):
    """The keys of all samples or batches that some ranks gave. Each segment must have its own recording's bytes."""
    keys = []
    for item in (item for ranks in legs for items in ranks for item in items):
        for sample in item if isinstance(item, list) else [item]:
            keys.append(sample["__key__"])
            assert sample["bin"][:5].decode() == keys[-1][:5] and sample.get("text", keys[-1]) == keys[-1]
    return sorted(keys)
