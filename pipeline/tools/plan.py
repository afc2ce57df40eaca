"""How an epoch would be divided among ranks, worked out by the planner without running them."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.storage import Urls

if TYPE_CHECKING:
    from shardline.engine.operators.parts import Parts
    from shardline.pipeline import Pipeline

_UNEVEN_BYTES = 1.25


@dataclass(frozen=True)
class RankPlan:
    """One rank's epoch. `bytes` is what it reads, taking a shard's samples to be of one size; None for a pipe."""

    rank: int
    steps: int
    samples: int
    bytes: int | None


@dataclass(frozen=True)
class Plan:
    """An epoch's division.

    Attributes:
        known: "offsets" for indexed shards, "counts" or "nothing".
        exact: Whether steps and samples are exact. Without counts they are estimated from one shard.
        keys: Those of the step that was asked for, if one was.
    """

    shards: int
    known: str
    exact: bool
    ranks: list[RankPlan]
    warnings: list[str]
    keys: list[str] | None


def plan(
    urls: Urls,
    world_size: int,
    batch_size: int,
    *,
    step: int | None = None,
    rank: int = 0,
    shuffle: int | None = None,
    seed: int = 0,
    epoch: int = 0,
    lanes: int | None = None,
    drop_last: bool = False,
    pad: bool = False,
    index: bool | str | os.PathLike[str] = True,
    counts: int | str | os.PathLike[str] | Collection[int] | Mapping[str, int] | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Each rank's steps and bytes under `sl.shards(urls).shuffle(shuffle).batched(batch_size)`, with warnings.

    Indexed shards are not read at all. Without counts, one shard is, for an estimate.

    Args:
        batch_size: Of one rank.
        step: Also give the keys of this step on `rank`. Without an index, the shards are read up to it.
        shuffle: The window, or None for the files' own order.

    The other arguments are those of `sl.shards` and `batched`.

    >>> [rank.steps for rank in sl.tools.plan("data/train-{0000..0003}.tar", 3, 16).ranks]
    [6, 6, 6]
    """
    from shardline.builders.shards import shards
    from shardline.engine.operators.parts import Parts
    from shardline.stages.base.arguments import check_count

    check_count("step", step or 0, 0)
    options: dict[str, Any] = {"index": index, "counts": counts, "end_marker": end_marker}
    samples = shards(
        urls, seed=seed, rank=rank, world_size=world_size, lanes=lanes, storage_options=storage_options, **options
    )
    samples = samples if shuffle is None else samples.shuffle(shuffle)
    pipeline = samples.batched(batch_size, collate=list, drop_last=drop_last, pad=pad)
    pipeline.set_epoch(epoch)
    # The pipeline's own warnings speak of one rank. The plan's cover them all.
    with closing(pipeline), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(do not divide among|may end this epoch)", ShardlineWarning)
        driver = pipeline._progress.driver
        reader = driver.bind(driver.fresh(epoch)).reader
        parts = Parts(next(reader.plan.root.walk()), reader)
        catalog = cast(ShardCatalog, parts.catalog)
        if catalog.counts is None:
            ranks, said = _by_shards(catalog, parts, batch_size, drop_last)
        else:
            ranks, said = _by_counts(catalog, parts, batch_size, drop_last, pad)
        keys = None if step is None else _keys(pipeline, catalog, step, pad)
    said += _uneven(ranks, catalog.counts is not None)
    return Plan(len(catalog.names), catalog.known, catalog.counts is not None, ranks, said, keys)


def _sizes(catalog: ShardCatalog) -> np.ndarray[Any, np.dtype[np.float64]]:
    """Each shard's bytes, or NaN where they cannot be had."""
    if catalog.nbytes is not None:
        return np.array([index.entry.size for index in catalog.indexes if index], float)
    return np.array(list(concurrently(catalog._size, range(len(catalog.names)))), float)


def _whole(amount: float) -> int | None:
    return None if math.isnan(amount) else round(amount)


def _by_counts(
    catalog: ShardCatalog, parts: Parts, size: int, drop_last: bool, pad: bool
) -> tuple[list[RankPlan], list[str]]:
    from shardline.engine.operators.counted import whole_order
    from shardline.engine.ordering.dealing import plan_steps, share
    from shardline.engine.ordering.epoch import lane_range
    from shardline.engine.ordering.order import Runs
    from shardline.engine.ordering.spans import span

    world_size, lanes, _ = parts.reader.layout
    bounds = np.concatenate([[0], np.cumsum(cast(Any, catalog.counts))]).astype(np.int64)
    total, offsets = int(bounds[-1]), np.concatenate([[0], np.cumsum(_sizes(catalog))])
    order, amounts = whole_order(parts, bounds), np.zeros(world_size)
    numbers = bounds.astype(float)
    for lane in range(lanes):
        start, stop = lane_range(total, parts.reader.layout, lane, lanes, 0)
        if isinstance(order, Runs):
            starts, stops = order.select(span(start, stop)).rows.T
            if catalog.block is None:  # Without offsets, a shard is read from its start.
                starts = bounds[np.searchsorted(bounds, starts, "right") - 1]
            amount = (np.interp(stops, numbers, offsets) - np.interp(starts, numbers, offsets)).sum()
        else:
            amount = offsets[-1] * (stop - start) / max(total, 1)
        amounts[lane % world_size] += amount
    ranks, given = [], 0
    for rank in range(world_size):
        steps = plan_steps(total, size, rank, world_size, lanes, drop_last, pad)
        samples = min(steps.samples(steps.length), share(total, rank, world_size))
        ranks.append(RankPlan(rank, steps.length, samples, _whole(amounts[rank])))
        given += samples
    said = [f"drop_last leaves out {total - given:,} of {total:,} samples in each epoch."] * (given < total)
    if catalog.block is None and amounts.sum() > _UNEVEN_BYTES * offsets[-1]:
        said.append(
            f"The ranks read {amounts.sum() / offsets[-1]:.1f} times the data, since one that starts inside a shard "
            "reads it from the beginning. Index the shards, uncompressed: shardline index URLS"
        )
    return ranks, said


def _by_shards(catalog: ShardCatalog, parts: Parts, size: int, drop_last: bool) -> tuple[list[RankPlan], list[str]]:
    from shardline.engine.ordering.dealing import deal_parts
    from shardline.engine.ordering.epoch import lane_portions
    from shardline.stages.ranks import Layout

    if not catalog.resumable:
        raise UsageError("Standard input can be read only once, so it cannot be planned. Save it to a file first.")
    (world_size, lanes, _), sizes = parts.reader.layout, _sizes(catalog)
    with closing(catalog.scan(model := int(np.argmax(np.nan_to_num(sizes))), 0)) as reading:
        count = sum(len(run.values) for run in reading)
    counts = np.where(np.isnan(sizes), count, count * sizes / max(sizes[model], 1))
    every = lane_portions(len(sizes), Layout(), 0, 0, *parts.seeds)
    samples, amounts = np.zeros(world_size), np.zeros(world_size)
    for lane in range(lanes):
        for part, _, stride, *_ in deal_parts(every, lane, lanes):
            samples[lane % world_size] += counts[part] / stride
            amounts[lane % world_size] += sizes[part]
    ranks = [
        RankPlan(rank, number // size if drop_last else -(-number // size), number, _whole(amounts[rank]))
        for rank, number in enumerate(np.nan_to_num(samples).round().astype(int).tolist())
    ]
    said = [
        "The shards have no counts, so steps are estimated from one shard, the pipeline has no len(), and ranks "
        "may end at different steps, which hangs DDP. Run: shardline index URLS"
    ]
    if left := len(sizes) % lanes:
        said.append(
            f"{len(sizes):,} shards do not divide among {lanes:,} readers. The {left:,} left over are shared, and "
            f"each is read up to {-(-lanes // left):,} times."
        )
    return ranks, said


def _uneven(ranks: list[RankPlan], exact: bool) -> list[str]:
    steps, amounts = [rank.steps for rank in ranks], [rank.bytes or 0 for rank in ranks]
    said = []
    if idle := steps.count(0):
        return [f"{idle:,} of {len(ranks):,} ranks get no step at all. Use fewer ranks, smaller batches or pad."]
    if min(steps) != max(steps):
        remedy = "Use a batch size above 1, drop_last or pad" if exact else "Index the shards, or add .end_together()"
        said.append(f"Ranks take from {min(steps):,} to {max(steps):,} steps, which hangs DDP. {remedy}.")
    if max(amounts) * len(ranks) > _UNEVEN_BYTES * sum(amounts):
        ratio = max(amounts) * len(ranks) / sum(amounts)
        said.append(f"Rank {amounts.index(max(amounts))} reads {ratio:.1f} times the mean, and may hold the others up.")
    return said


def _keys(pipeline: Pipeline, catalog: ShardCatalog, step: int, pad: bool) -> list[str]:
    if catalog.nbytes is not None:
        return pipeline.keys(step)
    for batch in islice(pipeline, step, None):
        return [sample["__key__"] for sample in (batch[0] if pad else batch)]
    raise UsageError(f"The epoch has no step {step}.")
