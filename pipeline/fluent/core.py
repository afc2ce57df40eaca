"""The fluent methods that any kind of data needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shardline import stages
from shardline.fluent.chain import Chain
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import OnError, check_count
from shardline.stages.decode import Choice, OwnNames
from shardline.stages.device import Normalize
from shardline.stages.distill.mixing import Mixup

if TYPE_CHECKING:
    import torch

Self = TypeVar("Self", bound="CoreMethods")


class CoreMethods(Chain):
    """Part of `Pipeline`. `on_error=None` means the source's, which is "raise" unless it was given."""

    def shuffle_shards(self: Self, enabled: bool = True) -> Self:
        """Shuffle the source's blocks by seed and epoch. `shuffle` implies it, unless it is switched off.

        A block is a few megabytes of an indexed dataset, or else a whole shard.
        """
        return self.compose(stages.ShuffleShards(enabled))

    def resample_shards(self: Self) -> Self:
        """Have each reader draw shards with replacement, for ever. Samples then repeat or go unseen."""
        return self.compose(stages.ResampleShards())

    def split_by_rank(
        self: Self,
        enabled: bool = True,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        group: Any = None,
        nodes: int | bool = False,
        elastic: bool = False,
    ) -> Self:
        """Replace the source's settings for ranks (see `sl.shards`). With False, every rank reads everything."""
        return self.compose(stages.SplitByRank(enabled, rank, world_size, lanes, group, nodes, elastic))

    def repeat_samples(self: Self, copies: int, *, shorten: bool = True) -> Self:
        """Repeated augmentation: give `copies` of each sample, each with its own seed, to different ranks at one step.

        It needs an index or a dataset, shuffles it, and keeps the pipeline countable.

        Args:
            shorten: Keep the epoch's length, as DeiT does, so that an epoch has one in `copies` of the samples.

        >>> thrice = list(sl.dataset(range(30)).repeat_samples(3))
        >>> len(thrice), len(set(thrice))
        (30, 10)
        """
        return self.compose(stages.RepeatSamples(copies, shorten))

    def split_by_worker(self: Self, enabled: bool = True) -> Self:
        """With False, every DataLoader worker reads all of its rank's share."""
        return self.compose(stages.SplitByWorker(enabled))

    def read_tar(
        self: Self,
        *,
        fields: Collection[str] | None = None,
        key: Callable[[str], tuple[str, str] | None] | None = None,
        end_marker: bool = True,
        lazy: Collection[str] | None = None,
    ) -> Self:
        """Replace the settings of the tar reader (see `sl.shards`)."""
        return self.compose(stages.ReadTar(fields, key, end_marker, lazy))

    def subset(
        self: Self,
        *,
        keep: Collection[Any] | None = None,
        drop: Collection[Any] | None = None,
        fraction: float | None = None,
        seed: int = 0,
    ) -> Self:
        """Read only the keys in `keep`, none in `drop`, and about `fraction` of all. It needs an index.

        The pipeline stays countable. A key to keep that the data lacks is an error. Under one `seed`,
        a smaller fraction lies within a larger one.

        >>> len(sl.shards("data/train-{0000..0003}.tar").subset(drop=["000007"]))
        255
        """
        between = None if fraction is None else (0.0, fraction)
        return self.compose(stages.Subset(keep, drop, between, salt=self._salt(f"fraction {seed}")))

    def split(self: Self, validation: float, *, seed: int = 0) -> tuple[Self, Self]:
        """Two pipelines, (training, validation), the second with about this fraction of the keys.

        A key's side depends on the key and `seed` alone, so it stays when shards are added or repacked.

        >>> train, validation = sl.shards("data/train-{0000..0003}.tar").split(0.1)
        >>> len(train) + len(validation)
        256
        """
        return self._sides((0.0, validation), seed)

    def fold(self: Self, number: int, of: int, *, seed: int = 0) -> tuple[Self, Self]:
        """As `split`, with fold `number` (from 0) of `of` as the validation set."""
        check_count("The number of folds", of, 2)
        if number not in range(of):
            raise UsageError(f"The folds are numbered from 0 to {of - 1}, so there is no fold {number!r}.")
        return self._sides((number / of, (number + 1) / of), seed)

    def _sides(self: Self, between: tuple[float, float], seed: int) -> tuple[Self, Self]:
        salt = self._salt(f"split {seed}")
        rest, held = (stages.Subset(between=between, outside=side, salt=salt) for side in (True, False))
        return self.compose(rest), self.compose(held)

    def _salt(self, name: str) -> str:
        """A split of a split needs a hash of its own, or all its keys would fall on one side."""
        earlier = [stage for stage in self.stages if isinstance(stage, stages.Subset) and stage.between]
        return name + "+" * sum(stage.salt.rstrip("+") == name for stage in earlier)

    def shuffle(self: Self, size: int) -> Self:
        """Shuffle the source's blocks, and then each `size` items of every lane and DataLoader worker.

        Put it before `decode`, so that the window holds encoded samples.
        """
        return self.compose(stages.Shuffle(size))

    def decode(
        self: Self,
        decoders: Mapping[str, Choice] | None = None,
        /,
        *,
        allow_pickle: bool = False,
        own_names: bool = False,
        on_error: OnError | None = None,
        **fields: Choice,
    ) -> Self:
        """Decode each field by its extension. One that is not known stays `bytes`.

        Args:
            decoders: As `fields`, for names such as "seg.png" or "jpg;png".
            allow_pickle: Unpickle `.pkl` fields, which runs whatever code the data holds.
            own_names: Then take off the ".npy", ".txt" and ".msgpack" that `write_shards` adds to fields' names.
            fields: For a field's name or last extension: a decoder from `sl.image`, `sl.audio` or
                `sl.video`, any function of the bytes, or None to leave them alone. It also applies to a list of
                files, and to the Hub's `{bytes, path}`. A field that holds anything else but None is an error.
                An `sl.LazyFile` is decoded only if its field is named here, and a function gets it as it is.

        >>> sample = next(iter(sl.shards("data/train-0000.tar").decode(jpg=sl.image.center_crop(16))))
        >>> sample["jpg"].shape, type(sample["cls"])
        (torch.Size([3, 16, 16]), <class 'int'>)
        """
        if decoders is not None and not isinstance(decoders, Mapping):
            raise UsageError("decode takes a decoder for each field, as in decode(jpg=sl.image.pil()).")
        decoded = self.compose(stages.Decode({**(decoders or {}), **fields} or None, allow_pickle, on_error=on_error))
        return decoded.compose(OwnNames()) if own_names else decoded

    def map(self: Self, function: Callable[[Any], Any], *, on_error: OnError | None = None) -> Self:
        """Replace each item by `function(item)`. To drop items, use `select`: None is a value like any other.

        `sl.rng()` and the global generators of `random`, NumPy and torch are seeded for each item.
        """
        return self.compose(stages.Map(function, on_error=on_error))

    def map_dict(
        self: Self,
        functions: Mapping[str, Callable[[Any], Any]] | None = None,
        /,
        *,
        on_error: OnError | None = None,
        **fields: Callable[[Any], Any],
    ) -> Self:
        """Apply a function to each named field, as in `map_dict(jpg=transform)`."""
        return self.compose(stages.MapDict({**(functions or {}), **fields}, on_error=on_error))

    def map_tuple(self: Self, *functions: Callable[[Any], Any] | None, on_error: OnError | None = None) -> Self:
        """Apply the n-th function to a tuple's n-th element. None, or no function, leaves it alone."""
        return self.compose(stages.MapTuple(functions, on_error=on_error))

    def flat_map(
        self: Self,
        function: Callable[[Any], Iterable[Any]],
        *,
        stream: bool | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Replace each item by all the items that `function(item)` gives.

        If a generator fails after over 1,024 items or 16 MB, what it has given stays given. Its dicts are copied, but
        it must not change an array or a list that it has given.

        Args:
            stream: Take such a long generator a piece at a time. By default that is done where only one runs at once:
                in one lane of one source, without `parallel`. Pass True elsewhere, if each call has a file of its
                own that is not tied to a thread. It changes no item.
        """
        return self.compose(stages.FlatMap(function, stream=stream, on_error=on_error))

    def select(self: Self, predicate: Callable[[Any], object], *, on_error: OnError | None = None) -> Self:
        """Keep the items for which `predicate` is true. The pipeline is then not countable; see `subset`."""
        return self.compose(stages.Select(predicate, on_error=on_error))

    def rename(self: Self, *, keep: bool = True, on_error: OnError | None = None, **names: str) -> Self:
        """Give fields new names, as in `rename(image="jpg;png")`. `keep=False` drops the others."""
        return self.compose(stages.Rename(names, keep, on_error=on_error))

    def to_tuple(
        self: Self, *fields: str, defaults: Mapping[str, Any] | None = None, on_error: OnError | None = None
    ) -> Self:
        """Turn each sample into a tuple of fields. "jpg;png" takes the first that is there.

        >>> next(iter(sl.mock({"png": b"", "cls": 1}, 1).to_tuple("jpg;png", "txt", defaults={"txt": ""})))
        (b'', '')
        """
        return self.compose(stages.ToTuple(fields, defaults, on_error=on_error))

    def slice(self: Self, start: int | None, stop: int | None = ..., step: int = 1) -> Self:  # type: ignore[assignment]
        """Keep some of each rank's items, with the arguments of `itertools.islice`.

        A later `shuffle` does not change which. To hold out the same samples on any number of ranks, use `split`.
        """
        given: Any = stop
        return self.compose(stages.Slice(0, start, step) if given is ... else stages.Slice(start or 0, stop, step))

    def batched(
        self: Self,
        size: int,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        pad: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        """Collate each `size` items of a rank. If the pipeline is countable, all ranks get as many batches.

        The default collate goes through dicts and tuples, stacks numbers, arrays and tensors into
        tensors, and makes a list of anything else, decoded JSON included.

        Args:
            collate: A function of the list of samples, in place of the default. `list` keeps the list.
            drop_last: Give only full batches, and leave the rest of the epoch out.
            pad: Fill the last batch with repeats. Every batch then has a boolean tensor that marks
                them: under "__pad__" in a dict, or else as the last element of a tuple.
            defaults: For the default collate, the values of fields that a sample may lack.

        >>> [mask.tolist() for _, mask in sl.mock(7, 3).batched(2, pad=True)]
        [[False, False], [False, True]]
        """
        return self.compose(stages.Batch(size, collate=collate, drop_last=drop_last, pad=pad, defaults=defaults))

    def unbatched(self: Self) -> Self:
        """Split each batch into its samples."""
        return self.compose(stages.Unbatch())

    def repeat(self: Self, epochs: int | None = None, *, items: int | None = None) -> Self:
        """Go through the data `epochs` times in one pass, or for ever, shuffled afresh each time.

        `items` stops each rank after that many, if the epochs have not ended by then.
        """
        if epochs is None and items is not None:
            return self.with_epoch(items)
        repeated = self.compose(stages.Repeat(epochs))
        return repeated if items is None else repeated.slice(items)

    def with_epoch(self: Self, length: int) -> Self:
        """Make an epoch exactly `length` items on each rank, whatever its DataLoader workers.

        A short source is cycled and a long one is cut. One that is counted as empty gives nothing, and any other
        that stays empty is an error.
        """
        return self.compose(stages.WithEpoch(length))

    def with_length(self: Self, length: int) -> Self:
        """Declare `len()`, for a progress bar or a schedule. The items do not change."""
        return self.compose(stages.WithLength(length))

    def end_together(self: Self, until: Literal["first", "last"] = "first", *, timeout: float = 600.0) -> Self:
        """End the epoch at the same step on all ranks, for a pipeline that is not countable.

        The ranks vote a step ahead, so the loop does not wait. Only per-sample stages and `to_device` may follow it.

        Args:
            until: "first" ends when any rank runs out, and the others' last items go unseen. "last"
                loses nothing: a rank that has run out repeats its last item. Every item then carries
                a bool that says so, under "__pad__" in a dict, or else as the last element of a tuple.
                The mask of `batched(pad=True)` marks all its rows too, and in a dict takes the bool's place.
            timeout: Seconds to wait for the other ranks.
        """
        return self.compose(stages.EndTogether(until, timeout))

    def parallel(
        self: Self,
        workers: int | None = None,
        *,
        mode: Literal["auto", "threads", "processes", "ray"] = "auto",
        init: Callable[[], object] | Callable[[int], object] | None = None,
        prefetch: int = 2,
    ) -> Self:
        """Run the per-sample stages before this one on several cores. The batches stay exactly the same.

        Args:
            workers: By default, the cores that this rank really has. 0 runs everything in the caller.
            mode: "auto" runs built-in stages on up to 16 threads, and all else in processes. On threads,
                the global random generators cannot be seeded for you; `sl.rng()` still is. "ray" runs them on
                so many actors of a Ray cluster that is already running.
            init: Called once in each worker, with the worker's number if it takes an argument.
            prefetch: The least number of batches to work ahead.
        """
        return self.compose(stages.Parallel(workers, mode, init, prefetch))

    def to_device(
        self: Self,
        device: torch.device | str | int,
        *,
        normalize: Normalize = None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        images: Sequence[str | int] | None = None,
        mix: Mixup | None = None,
    ) -> Self:
        """Move every tensor and array of each batch, in any container, to `device`, and finish its images there.

        On CUDA the copy goes through pinned memory on a side stream, one batch ahead. Images travel as
        `uint8`. Unless `images` names them, they are torchvision's `Image` and `Video`, and plain tensors of
        shape (N, ..., 3, H, W), or (3, H, W) in a list. A `Mask` never is one, nor is a field named as a mask.
        The floats that `sl.image.fuse` makes count too.

        Args:
            normalize: "imagenet", "clip", "unit" (to between 0 and 1), or (mean, std) on that scale.
            dtype: Of the images. By default `float32` if they are normalised.
            channels_last: The images' memory format. Their shape is (N, C, H, W) either way.
            images: The dict keys or tuple positions that hold images. Clips (N, frames, H, W, 3) must be named,
                and keep their shape.
            mix: Then apply Mixup or CutMix to the neighbouring rows. It must name the `label`, which becomes
                (the labels, the partners' labels, the weights of the former).
        """
        return self.compose(stages.ToDevice(device, normalize, dtype, channels_last, images, mix))
