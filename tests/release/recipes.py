"""Pipelines, named or drawn at random, and a record of what they give.

It uses released names only, since it also runs under the released engine:
`python recipes.py FOLDER named` or `python recipes.py FOLDER FIRST_SEED LAST_SEED` prints that engine's records.
"""

import json
import random
import sys
import warnings
import zlib
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import torch.utils.data._utils.worker as torch_worker

import shardline as sl

SHARDS = str(Path(__file__).resolve().parents[1] / "engine/golden/s-{000..002}.tar")
SIZES = [9, 6, 8]
MOST_STEPS = 60


def write_text(folder):
    """Three JSON Lines files of 14, 5 and 22 documents."""
    for number, documents in enumerate([14, 5, 22]):
        lines = [json.dumps({"__key__": f"{number}-{n}", "text": "ab" * (n * 7 % 11 + 1)}) for n in range(documents)]
        Path(folder, f"text-{number}.jsonl").write_text("\n".join(lines) + "\n")


def plain(item):
    """An item as JSON, without the paths of this checkout."""
    if isinstance(item, dict):
        return {name: plain(value) for name, value in item.items() if name != "__url__"}
    if isinstance(item, (list, tuple)):
        return list(map(plain, item))
    return item.decode() if isinstance(item, bytes) else item.tolist() if hasattr(item, "tolist") else item


def number(item):
    return zlib.crc32(json.dumps(plain(item), sort_keys=True).encode())


def document(item):
    return {"__key__": str(number(item)), "input_ids": [number(item) % 997 + n for n in range(number(item) % 7 + 1)]}


@contextmanager
def as_worker(worker, workers):
    """What a DataLoader worker sees, without the cost of a process."""
    torch_worker._worker_info = SimpleNamespace(id=worker, num_workers=workers, seed=99 + worker) if workers else None
    try:
        yield
    finally:
        torch_worker._worker_info = None


def twice(items):
    for item in items:
        yield from [item] * random.randint(1, 2)


def dice():
    return ({"__key__": f"{sl.reader().number}-{n}", "roll": int(sl.rng().integers(99))} for n in count())


def frames():
    return [{"episode": n // 5, "x": n} for n in range(27)]


SOURCES = {
    "indexed": lambda folder, **options: sl.shards(SHARDS, **options),
    "counted": lambda folder, **options: sl.shards(SHARDS, index=False, counts=SIZES, **options),
    "plain": lambda folder, **options: sl.shards(SHARDS, index=False, **options),
    "skipping": lambda folder, **options: sl.shards(SHARDS, on_error="skip", **options),
    "resampled": lambda folder, **options: sl.shards(SHARDS, resample=True, **options),
    "subset": lambda folder, **options: sl.shards(SHARDS, **options).split(0.2)[0],
    "text": lambda folder, **options: sl.jsonl(f"{folder}/text-*.jsonl", part_bytes=200, **options),
    "dataset": lambda folder, **options: sl.dataset(range(31), **options),
    "strided": lambda folder, **options: sl.dataset(range(29), shuffle=True, share="strided", pad=True, **options),
    "weighted": lambda folder, **options: sl.dataset(range(20), weights=range(20), draws=26, **options),
    "tensors": lambda folder, **options: sl.tensors(list(range(70)), 3, shuffle=True, **options),
    "generated": lambda folder, **options: sl.generate(dice, 25, **options),
    "iterable": lambda folder, **options: sl.iterable(range(33), **options),
    "episodes": lambda folder, **options: sl.dataset(frames(), **options).windows(2, episode="episode"),
    "sparse episodes": lambda folder, **options: sl.dataset(frames(), **options).windows(2, episode="episode", step=2),
}

STAGES = {
    "map": lambda p: p.map(lambda item: {"of": number(item), "noise": int(sl.rng().integers(99))}),
    "globals": lambda p: p.map(lambda item: [number(item), random.randrange(99)]),
    "select": lambda p: p.select(lambda item: number(item) % 4),
    "chance": lambda p: p.select(lambda item: sl.rng().random() < 0.8),
    "flat_map": lambda p: p.flat_map(lambda item: [[number(item), n] for n in range(number(item) % 4)]),
    "skip": lambda p: p.map(lambda item: item if number(item) % 6 else 1 / 0, on_error="skip"),
    "shuffle": lambda p: p.shuffle(6),
    "wide shuffle": lambda p: p.shuffle(40),
    "slice": lambda p: p.slice(1, 40, 2),
    "repeat": lambda p: p.repeat(2),
    "endless": lambda p: p.repeat(),
    "with_epoch": lambda p: p.with_epoch(23),
    "with_length": lambda p: p.with_length(1000),
    "compose": lambda p: p.compose(twice),
    "batched": lambda p: p.batched(2, collate=list),
    "padded": lambda p: p.map(number).batched(3, pad=True),
    "rebatch": lambda p: p.batched(4, collate=list, drop_last=True).unbatched(),
    "tokenize": lambda p: p.map(lambda item: str(number(item))).tokenize(lambda text: list(text.encode())),
    "pack": lambda p: p.map(document).pack(5, eos=0, boundaries=True),
    "pack whole": lambda p: p.map(document).pack(9, whole=True, window=7),
    "bucket": lambda p: p.map(document).bucket(12, window=9),
    "bucket, skipping": lambda p: p.map(document).bucket(size=2, lengths=[3, 6], window=9, on_error="skip"),
    "batched_by": lambda p: p.batched_by(lambda item: number(item) % 3, 2, window=8, collate=list),
    "record": lambda p: p.record(lambda item: {"of": number(item), "noise": int(sl.rng().integers(99))}),
}

COMBINATIONS = {
    "concat": sl.concat,
    "interleave": lambda sources: sl.interleave(sources, tag=f"from {min(sources)}"),
    "by size": sl.mix,
    "by weight": lambda sources: sl.mix(sources, [3, 1], seed=4),
    "first": lambda sources: sl.mix(sources, [1, 2], until="first"),
    "never": lambda sources: sl.mix(sources, [1, 2], until="never"),
    "repeats": lambda sources: sl.mix(sources, [1, 1], repeats=[2, 1]),
    "schedule": lambda sources: sl.mix(sources, [4, 1], schedule={12: [1, 4]}),
    "exact": lambda sources: sl.mix(sources, [1, 1], exact=2, until="never"),
}


# Pipelines of nothing else are countable, and resume on another world size.
COUNTABLE = {"indexed", "counted", "subset", "dataset", "strided", "weighted", "tensors", "episodes", "map", "shuffle"}
COUNTABLE |= {"wide shuffle", "slice", "repeat", "endless", "with_epoch", "batched", "padded"}


def draw_tree(r, allowed, depth=0):
    """A pipeline as JSON: [source, its seed, stages], or [combination, {name: tree}, stages]."""
    stages = r.choices(sorted(allowed & set(STAGES)), k=r.choice([0, 1, 1, 2, 2, 3, 4]) // (1 + bool(depth)))
    if depth < 2 and r.random() < 0.3:
        # Each mixture has names of its own: the release confuses those that look alike.
        sources = {f"{r.getrandbits(20):x}": draw_tree(r, allowed, depth + 1) for _ in range(2)}
        return [r.choice(sorted(COMBINATIONS)), sources, stages]
    return [r.choice(sorted(allowed & set(SOURCES))), r.randrange(3), stages]


def draw(seed):
    """A tree, and the legs of one epoch. Each leg goes on from the state at which the one before it stopped."""
    r = random.Random(seed)
    world, workers, legs = r.choice([1, 1, 2, 3]), r.choice([0, 0, 0, 2]), []
    lanes, countable = r.choice([None, None, 6]), r.random() < 0.3
    reader = {"rank": r.randrange(world), "world_size": world, "lanes": lanes, "worker": r.randrange(2)}
    for _ in range(3):
        legs.append({**reader, "workers": workers, "stop": r.randint(1, 4), "threads": r.choice([0, 2])})
        if r.random() < (0.7 if countable and not workers else 0.05):
            world = r.choice([1, 2, 3])
            reader = {**reader, "rank": r.randrange(world), "world_size": world}
    return draw_tree(r, COUNTABLE if countable else {*SOURCES, *STAGES}), legs


def leg(rank=0, world_size=1, lanes=None, worker=0, workers=0, stop=2, threads=0):
    return dict(locals())


def _two(*trees):
    return {f"{number(tree):x}": tree for tree in trees}


_PACKED_MIXTURE = ["never", _two(["text", 0, ["select"]], ["plain", 1, ["shuffle"]]), ["shuffle", "pack", "batched"]]
_NESTED = ["by weight", _two(["first", _two(["indexed", 0, []], ["dataset", 1, []]), []], ["counted", 2, []]), []]
_RESIZES = [leg(0, 3, stop=1), leg(0, 2, stop=1), leg(0, 4, stop=1), leg(1, 2, stop=1)]

NAMED = {
    "history": (["indexed", 7, ["shuffle", "batched"]], _RESIZES),
    "history, counts": (["counted", 7, ["shuffle", "batched"]], _RESIZES),
    "history, the same lanes": (
        ["indexed", 7, ["shuffle", "batched"]],
        [leg(0, 2, 4), leg(0, 1, 4), leg(3, 4, 4, stop=1)],
    ),
    "history, cycles": (["indexed", 7, ["shuffle", "with_epoch", "batched"]], _RESIZES),
    "history, nested mixture": ([*_NESTED[:2], ["shuffle", "batched"]], _RESIZES),
    "history, endless mixture": (["never", _two(["indexed", 0, []], ["dataset", 1, []]), ["batched"]], _RESIZES),
    "text": (["text", 1, ["shuffle", "tokenize", "batched"]], [leg(1, 2)] * 3),
    "packing": (["text", 1, ["shuffle", "pack", "shuffle", "batched"]], [leg(1, 2, 4)] * 3),
    "whole samples": (["plain", 1, ["pack whole", "batched"]], [leg()] * 3),
    "buckets": (["indexed", 1, ["shuffle", "bucket, skipping"]], [leg()] * 3),
    "keys": (["skipping", 1, ["flat_map", "batched_by"]], [leg(0, 2)] * 3),
    "generators": (["generated", 1, ["compose", "shuffle"]], [leg(1, 2)] * 3),
    "workers": (["indexed", 3, ["shuffle", "batched"]], [leg(1, 2, worker=1, workers=2, stop=1)] * 3),
    "workers, no counts": (["plain", 3, ["shuffle", "select", "with_epoch"]], [leg(worker=1, workers=3)] * 3),
    "nested mixture": ([*_NESTED[:2], ["select", "shuffle"]], [leg(1, 2, stop=5)] * 3),
    "packed mixture": (_PACKED_MIXTURE, [leg(1, 2, stop=20)] * 3),
}


def build(tree, folder, **ranks):
    kind, argument, stages = tree
    if kind in SOURCES:
        pipeline = SOURCES[kind](folder, seed=argument, **ranks)
    else:
        pipeline = COMBINATIONS[kind]({name: build(inner, folder, **ranks) for name, inner in argument.items()})
    for stage in stages:
        pipeline = STAGES[stage](pipeline)
    return pipeline


def run(tree, leg, folder, state):
    """What one leg gives from `state`: its items, the state at its stop, its length, or the kind of its error."""
    record = {"items": [], "state": state}
    try:
        pipeline = build(tree, folder, rank=leg["rank"], world_size=leg["world_size"], lanes=leg["lanes"])
        if leg["threads"] and "globals" not in str(tree):
            pipeline = pipeline.parallel(leg["threads"], mode="threads")
        pipeline.set_epoch(3)
        try:
            record["length"] = len(pipeline)
        except TypeError:
            record["length"] = None
        with as_worker(leg["worker"], leg["workers"]):
            if state:
                pipeline.load_state_dict(state)
            for step, item in enumerate(islice(pipeline, MOST_STEPS), 1):
                record["items"].append(number(item))
                if step == leg["stop"]:
                    record["state"] = json.loads(json.dumps(pipeline.state_dict()))
        pipeline.close()
    except Exception as error:
        record |= {
            "error": type(error).__name__ if isinstance(error, sl.ShardlineError) else "crash",
            "message": str(error),
        }
    return record


def records(tree, legs, folder):
    found = []
    for each in legs:
        found.append(run(tree, each, folder, found[-1]["state"] if found else None))
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, *which = sys.argv[1:]
    write_text(folder)
    cases = NAMED if which == ["named"] else {seed: draw(seed) for seed in range(*map(int, which))}
    rows = [f"{json.dumps(str(name))}: {json.dumps(records(*case, folder))}" for name, case in cases.items()]
    print("{\n" + ",\n".join(rows) + "\n}")
