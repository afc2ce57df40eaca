"""Pipelines over what can be read by index: map-style datasets, sequences and tensors."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING, Any, Literal

from shardline.builders.options import SourceOptions, start
from shardline.pipeline import Pipeline
from shardline.stages.inputs.gather import Gather
from shardline.stages.inputs.indices import Indices, Load

if TYPE_CHECKING:
    from typing_extensions import Unpack


class OrderOptions(SourceOptions, total=False):
    """The arguments that `sl.dataset` and `sl.Sampler` share."""

    share: Literal["contiguous", "strided"]
    drop_last: bool
    pad: bool
    run_length: int
    weights: Any
    draws: int | None


def indices(name: str, size: int | Sized, shuffle: bool, options: OrderOptions) -> Pipeline:
    """A dataset's indices, in the order that `options` describe."""
    pipeline = start(name, Indices, size, {}, options, OrderOptions)
    return pipeline.shuffle_shards() if shuffle else pipeline


def dataset(data: Any, *, shuffle: bool = False, **options: Unpack[OrderOptions]) -> Pipeline:
    """`data[index]` for every index of a map-style dataset or a sequence. The pipeline is countable.

    Samples are loaded in the pool of `parallel`, each under its own seeds, and a resume loads none twice.
    For an endless pipeline with a fresh permutation in each pass, add `.repeat()`, or `.with_epoch(n)` for a limit.

    Args:
        data: Anything with `len()` and `[index]`.
        shuffle: A full permutation in each epoch, in constant memory. A later `.shuffle(n)` implies it.
        share: "contiguous" gives each rank one stretch of the epoch's order. "strided" gives it every k-th
            index, as `DistributedSampler` does.
        drop_last: Leave out the last few indices, so that all ranks get as many. `batched` needs neither this
            nor `pad` to give them equal steps.
        pad: Repeat the first few indices, so that all ranks get as many.
        run_length: When shuffling, keep this many successive indices together, for data that is cheaper to read so.
        weights: One for each sample. Samples are then drawn with replacement, in proportion to them.
        draws: With `weights`, the samples in an epoch, over all ranks. By default `len(data)`.
        options: Also `seed`, `rank`, `world_size`, `lanes`, `group`, `on_error` and `limits`, as for `sl.shards`.

    >>> list(sl.dataset(["a", "b", "c", "d", "e"], share="strided", rank=1, world_size=2, pad=True))
    ['b', 'd', 'a']
    """
    load = Load(data)
    return indices("dataset", data, shuffle, options).compose(load)


def tensors(
    ids: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    pad: bool = False,
    **options: Unpack[SourceOptions],
) -> Pipeline:
    """Minibatches of a tensor's rows, gathered a batch at a time on the device where it lives.

    Each rank gets a contiguous share of the epoch's order, and all take equal steps. DataLoader workers
    share one copy of `ids`.

    Args:
        ids: A tensor, usually of indices; or a dict of them by type. A batch is then a dict with every type,
            and has `batch_size` rows in all.
        shuffle: A full permutation by seed and epoch, in constant memory.
        drop_last: Give only full batches.
        pad: Fill the last batch with repeats. Every batch is then `(ids, mask)`, where the mask marks them; a
            dict gets the masks, by type, under "__pad__".
        options: `seed`, `rank`, `world_size`, `lanes` and `group`, as for `sl.shards`.

    >>> import torch
    >>> list(sl.tensors(torch.arange(10, 15), 3))
    [tensor([10, 11, 12]), tensor([13, 14])]
    >>> next(iter(sl.tensors({"user": torch.tensor([7]), "item": torch.tensor([4, 5, 6])}, 3)))
    {'user': tensor([7]), 'item': tensor([4, 5])}
    """
    gather = Gather(batch_size, ids=ids, drop_last=drop_last, pad=pad)
    pipeline = start("tensors", Indices, sum(gather.lengths()), {}, options)
    return (pipeline.shuffle_shards() if shuffle else pipeline).compose(gather)
