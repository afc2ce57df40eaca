"""Random pipelines over documents whose tokens are all different, so that each token can be followed."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from shardsets import write_tar

import shardline as sl

KINDS = ["dataset", "indexed", "plain", "counted gzip", "gzip", "jsonl", "jsonl gzip", "parquet"]
SIZES = [13, 0, 31, 4, 22]


def document(number):
    return list(range(100 * number + 1, 100 * number + 2 + number * 7 % 11))


def write(folder, kind, first=0, sizes=SIZES, start=0):
    """Files of documents that are numbered from `first`, and what the source is to be given."""
    folder.mkdir(exist_ok=True)
    edges, urls = first + np.cumsum([0, *sizes]), []
    for shard, numbers in enumerate(map(range, edges, edges[1:]), start):
        if kind == "parquet":
            urls.append(folder / f"{shard}.parquet")
            pq.write_table(pa.table({"n": pa.array(numbers, pa.int64())}), urls[-1], row_group_size=9)
            continue
        if kind.startswith("jsonl"):
            urls.append(folder / f"{shard}.jsonl")
            urls[-1].write_text("".join(f'{{"n": {number}}}\n' for number in numbers) or "\n")
        else:
            urls.append(folder / f"{shard}.tar")
            write_tar(urls[-1], [(f"{number}.cls", b"%d" % number) for number in numbers])
        if "gzip" in kind:
            plain, urls[-1] = urls[-1], folder / f"{urls[-1].name}.gz"
            urls[-1].write_bytes(gzip.compress(plain.read_bytes()))
            plain.unlink()
    if kind in ("indexed", "counted gzip"):
        sl.build_index(urls)
    return range(first, edges[-1]) if kind == "dataset" else [str(url) for url in urls]


def as_document(sample):
    return {"input_ids": document(sample if isinstance(sample, int) else int(sample.get("cls") or sample["n"]))}


def source(kind, data, **options):
    if kind == "dataset":
        return sl.dataset(data, **options)
    if kind.startswith("jsonl"):
        return sl.jsonl(data, part_bytes=150, **options)
    return sl.parquet(data, **options) if kind == "parquet" else sl.shards(data, block_bytes=3000, **options)


def all_data(folder):
    return {kind: write(folder / kind, kind, 1000 * number) for number, kind in enumerate(KINDS, 1)}


def tokens(item):
    """Those in a document, a block or a batch, without padding and repeats."""
    if isinstance(item, list):
        return [token for each in item for token in tokens(each)]
    if np.ndim(item.get("__pad__", False)) == 0 and item.get("__pad__", False):
        return []
    return [token for token in np.ravel(item["input_ids"]).tolist() if token]


class Backwards(sl.stages.WindowStage):
    window = 5

    def run(self, items):
        return [dict(item) for item in reversed(items)]


def halves(sample):
    ids = sample["input_ids"]
    return [{"input_ids": ids[at : at + 3]} for at in range(0, len(ids), 3)]


def failing(sample):
    return sample if sample["input_ids"][0] // 100 % 9 else 1 / 0


STAGES = {
    "shuffle": lambda p, n: p.shuffle(2 + n),
    "select": lambda p, n: p.select(lambda sample: sample["input_ids"][0] // 100 % (2 + n % 3)),
    "skip": lambda p, n: p.map(failing, on_error="skip"),
    "flat_map": lambda p, n: p.flat_map(halves),
    "window": lambda p, n: p.compose(Backwards()),
    "twice": lambda p, n: p.repeat(2),
    "rebatch": lambda p, n: p.batched(2 + n % 3, collate=list).unbatched(),
}
ENDINGS = {
    "nothing": lambda p, n: p,
    "batch": lambda p, n: p.batched(1 + n % 4, collate=list),
    "pack": lambda p, n: p.pack(4 + n),
    "pack, shuffle, batch": lambda p, n: p.pack(4 + n).shuffle(4).batched(2),
    "whole": lambda p, n: p.pack(16, whole=True, window=3 + n).batched(2),
    "bucket": lambda p, n: p.bucket(24, window=3 + n),
}
COMBINATIONS = {
    "mix": lambda parts: sl.mix(parts, [1 + n for n in range(len(parts))]),
    "by size": lambda parts: sl.mix(parts, [1 + n for n in range(len(parts))], by="input_ids"),
    "repeats": lambda parts: sl.mix(parts, repeats=[1 + n % 2 for n in range(len(parts))]),
    "concat": sl.concat,
    "interleave": sl.interleave,
}


def draw(seed):
    """A recipe: (a kind of source or of combination, its recipes, its stages), and an ending."""
    rng = random.Random(seed)
    kinds = rng.sample(KINDS, len(KINDS))

    def recipe(depth):
        stages = [(name, rng.randrange(12)) for name in rng.choices(list(STAGES), k=rng.randrange(4 - depth))]
        if depth < 2 and len(kinds) > 4 and rng.random() < 0.5:
            return rng.choice(list(COMBINATIONS)), [recipe(depth + 1) for _ in range(2)], stages
        return kinds.pop(), [], stages

    return recipe(0), (rng.choice(list(ENDINGS)), rng.randrange(12))


def build(recipe, data, **ranks):
    def inner(kind, parts, stages):
        made = COMBINATIONS[kind]([inner(*p) for p in parts]) if parts else source(kind, data[kind]).map(as_document)
        for name, number in stages:
            made = STAGES[name](made, number)
        return made

    tree, (ending, number) = recipe
    return ENDINGS[ending](inner(*tree), number).split_by_rank(**ranks)


def leg(make, world_size, state, steps, strict=True):
    """The items of each rank over some steps, or over all, and the merged state after them."""
    items, states = [], []
    for rank in range(world_size):
        pipeline = make(rank=rank, world_size=world_size)
        if state:
            pipeline.load_state_dict(state, strict)
        running = iter(pipeline)
        items.append(list(islice(running, steps[rank] if isinstance(steps, list) else steps)))
        states.append(json.loads(json.dumps(pipeline.state_dict())))
        running.close()
    return items, json.loads(json.dumps(sl.merge_states(states)))


def counted(*legs):
    return Counter(token for ranks in legs for token in tokens(ranks))
