"""Make runs of samples from a tar's members. What is lost to damage becomes an error in its place."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.storage import Storage
from shardline.sources.tar import _scan, packing, splits
from shardline.sources.tar.archive import BLOCK, Archive, run_bytes
from shardline.sources.tar.grouping import Keys, Shape, Shapes, unsorted
from shardline.sources.tar.links import Links
from shardline.sources.tar.options import TarOptions, whole_name
from shardline.sources.tar.walker import AGAIN, Batch, Boundary, Gap, Load, Member, Walker

END = (1 << 53) - 1  # the cursor after an error that nothing can follow; the largest that JSON keeps exact
_MEMBER_BYTES = 150  # what Python adds to a member's content


def scan(
    storage: Storage,
    url: str,
    options: TarOptions,
    start: int = 0,
    stop: int | None = None,
    *,
    count: int | None = None,
    found: list[Member] | None = None,
) -> Reading:
    """Read the samples of the shard at `url`: dicts of bytes, with `__key__` and `__url__`.

    Damage gives a `DataError` among the values, with the key "", for each sample that is or may be
    incomplete, and the scan goes on behind it. A failure of the storage is raised.

    Args:
        storage: Is asked for the bytes at once.
        url: The shard.
        options: How to read it.
        start: 0, a cursor, or a sample's offset. Offsets count in the uncompressed tar.
        stop: A sample's offset. Only the bytes before it are fetched, and no end marker is needed.
        count: The number of samples in the whole shard. If it is right, no end marker is needed.
        found: Gets the members of each run's samples, loaded or not.
    """
    if start >= END or (stop is not None and stop <= start):
        return Reading(iter(()))
    archive = Archive(storage, url, start, stop)
    sampler = Sampler(archive, options, "content", count, record=found is not None)
    if found is not None:
        sampler.grouped = found, []
    return Reading(sampler.runs(), archive.close)


def members(storage: Storage, url: str, options: TarOptions) -> Iterator[tuple[str, bytes]]:
    """Give the name and content of each file in the tar, ungrouped, whatever its name. Damage raises."""
    options = replace(options, fields=None)
    with closing(Archive(storage, url)) as archive, closing(Links(archive, options, "content")) as links:
        for event in Walker(archive, options, "content", whole_name):
            if isinstance(event, Gap):
                raise splits.explained(event.error, url)
            if isinstance(event, Boundary):
                if not event.marked and options.end_marker:
                    raise splits.explained(_unmarked(archive.name, event.offset), url)
                continue
            for member in event.members:
                value = links.resolve(member)[2]
                if not isinstance(value, DataError):
                    yield member[0], value
                elif isinstance(member[2], DataError) or (options.rule or _scan.split_name)(member[0]):
                    raise value  # a stray link that is no sample's field is no loss


def _unmarked(name: str, offset: int) -> DataError:
    return DataError(
        f"{name}, offset {offset:,}: the shard has no proper end marker, "
        f"so it is probably truncated. {AGAIN} If it was written that way, pass end_marker=False."
    )


def _may_be_shortened(member: Member) -> bool:
    """Whether the name looks like the stand-in for one that was in a lost extension header."""
    name = member[0] + member[1]
    return member[4] - member[3] == BLOCK and (len(name) > 80 or "?" in name or not name.isascii())


class Sampler:
    """Groups the members of one request.

    A sample stays open until the next key or the end marker shows that it is whole. If `record`, every
    key is remembered, and `grouped` collects the members and the shapes of all samples.
    """

    def __init__(
        self, archive: Archive, options: TarOptions, load: Load, count: int | None, record: bool = False
    ) -> None:
        self._archive, self._options, self._count, self._record = archive, options, count, record
        self.walker = Walker(archive, options, load, options.rule)
        self.grouped: tuple[list[Member], list[Shape]] = ([], [])
        self._links = Links(archive, options, load)
        self._shapes = Shapes(archive.name, options)
        self._keys = Keys(bounded=not record) if archive.stop is None else None  # else the index has checked
        self._whole = not archive.start and archive.stop is None
        self._open: list[Member] = []
        self._nbytes = self._released = 0
        self._plain = True  # whether no open member has an error for its value
        self._loss: DataError | None = None  # to be reported once the members of `_lost_key` have passed
        self._lost_key: str | None = None
        self._earlier_loss: tuple[DataError, str, int] | None = None  # with its key and cursor
        self._doubted = False  # whether the member after the gap was passed over for its doubtful name
        self._told = False  # whether the error for `_loss` has been given ahead of it
        self._ended = False

    def runs(self) -> Generator[Run, None, None]:
        all_ignored = self._whole
        try:
            for event in self.walker:
                all_ignored = all_ignored and isinstance(event, Boundary)
                if isinstance(event, Batch):
                    yield from self._batch(event)
                elif isinstance(event, Gap):
                    yield from self._gap(event)
                else:
                    yield from self._boundary(event)
                if self._ended:
                    return
            if all_ignored and self.walker.position:  # a tar without any member is plainly empty
                warnings.warn(
                    f"{self._archive.name} has members but gives no sample, since no name splits into a key and a "
                    "field. Give the files extensions, or pass key= with a rule that takes them.",
                    ShardlineWarning,
                    stacklevel=2,
                )
        except DataError:  # of the storage: the whole samples before it are still good
            yield from self._release(None)
            raise
        finally:
            self._links.close()
            self._archive.close()

    def _batch(self, batch: Batch) -> Iterator[Run]:
        found = batch.members if batch.plain else [self._links.resolve(member) for member in batch.members]
        if self._loss:
            yield from self._pass_lost(found)
        self._open += found
        self._plain = self._plain and batch.plain
        self._nbytes += batch.nbytes + _MEMBER_BYTES * len(found)
        position = self.walker.position
        # A stream gives members in batches that are too small for a run.
        if self._open and position - self._open[0][3] >= run_bytes() * 3 // 4 and position != self._archive.stop:
            yield from self._release(None)

    def _boundary(self, event: Boundary) -> Iterator[Run]:
        if not event.marked and self._options.end_marker:
            yield from self._release(None)
            if not self._confirmed():
                yield from self._gap(Gap(event.offset, _unmarked(self._archive.name, event.offset)))
                return
        yield from self._report_losses(event.offset)
        alone = (self._whole or self._count == 1) and not self._released
        if alone and self._open and self._open[0][0] == self._open[-1][0]:
            self._options.warn_if_merged(self._archive.name, self._open[0][0], [m[1] for m in self._open], alone=True)
        yield from self._release(event.offset)
        if self._keys:
            self._keys.next_archive()

    def _confirmed(self) -> bool:
        """Whether the known count shows that a shard without an end marker is whole."""
        if self._count is None or self._whole:
            return self._count == self._released + bool(self._open)
        with closing(Archive(self._archive.storage, self._archive.url)) as again:
            options = replace(self._options, fields=frozenset(), end_marker=False)
            return self._count == sum(len(run.keys) for run in Sampler(again, options, "nothing", None).runs())

    def _gap(self, gap: Gap) -> Iterator[Run]:
        """The samples on both sides of a gap may have had members in it, so both are withheld."""
        yield from self._release(None)
        if self._ended:
            return
        if gap.cursor is not None:
            yield from self._report_losses(gap.offset)
            yield _lost(_naming(gap.error, self._open[0][0]) if self._open else gap.error, gap.cursor)
            self._open, self._nbytes, self._plain = [], 0, True
            self._told = self._count is not None  # each error takes a row, and there may be none to spare
            return
        gap = gap._replace(error=splits.explained(gap.error, self._archive.url))
        if self._earlier_loss and self._lost_key is not None:
            yield _lost(self._earlier_loss[0], self._earlier_loss[2])
        if self._open:
            self._earlier_loss = (_naming(gap.error, self._open[0][0]), self._open[0][0], gap.offset)
            self._open, self._nbytes, self._plain = [], 0, True
        elif self._loss and self._lost_key is not None:
            self._earlier_loss = (self._loss, self._lost_key, gap.offset)
        self._loss, self._lost_key, self._doubted = gap.error, None, False
        if gap.final:
            yield _lost(self._earlier_loss[0] if self._earlier_loss else gap.error, END)
            self._ended = True

    def _pass_lost(self, found: list[Member]) -> Iterator[Run]:
        """Take the members of the sample that is being lost out of `found`."""
        used = 0
        while self._loss and used < len(found):
            member = found[used]
            if self._lost_key is None:
                if self._earlier_loss and self._earlier_loss[1] == member[0]:
                    self._lost_key, self._loss, self._earlier_loss = member[0], self._earlier_loss[0], None
                elif self._doubted or not _may_be_shortened(member):
                    self._lost_key, self._loss = member[0], _naming(self._loss, member[0])
                self._doubted = self._lost_key is None
            elif member[0] != self._lost_key:
                yield from self._report_losses(member[3])
                break
            used += 1
        del found[:used]

    def _report_losses(self, cursor: int) -> Iterator[Run]:
        if self._earlier_loss:
            yield _lost(self._earlier_loss[0], self._earlier_loss[2])
        if self._loss and not self._told:
            yield _lost(self._loss, cursor)
        self._loss = self._lost_key = self._earlier_loss = None
        self._told = False

    def _release(self, end: int | None) -> Iterator[Run]:
        """Give the open samples but the last; that too if it is known to end at `end`."""
        found = self._open
        values, keys, cursors, shapes, used = _scan.group(found, self._archive.name, end)
        self._open = found[used:]
        if values:
            nbytes, self._nbytes = self._nbytes, sum(m[5] for m in self._open if m[2] is not None)
            run = Run(values, keys, nbytes - self._nbytes, cursors)
            if self._whole and not (self._released or self._record or end is not None):
                error = packing.look_ahead(self._archive, self._options, shapes)
                if error:
                    yield self._give_up(error)
                    return
            sound = self._plain and self._shapes.all_sound(keys, shapes)
            if not (sound and (self._keys is None or self._keys.add_if_new(keys, shapes))):
                run = self._checked(run, shapes, found)
            if self._record:
                self.grouped[0].extend(found[:used])
                self.grouped[1].extend(shapes)
            self._released += len(values)
            yield run
        if len(self._open) > self._options.limits.members_per_sample and not self._ended:
            self._lost_key, _, _, offset, _, _ = self._open[0]
            self._loss = self._shapes.crowded(self._lost_key, len(self._open), offset)
            self._open, self._nbytes = [], 0

    def _checked(self, run: Run, shapes: list[Shape], found: list[Member]) -> Run:
        """Go through a run that may hold a fault, and put errors in place of the faulty samples."""
        first, damaged = 0, False
        for i, (key, shape) in enumerate(zip(run.keys, shapes)):
            offset, values = found[first][3], run.values[i].values()
            first += len(shape)
            error: Any = self._shapes.fault(key, shape, offset)
            if not self._plain:
                error = error or next((value for value in values if isinstance(value, DataError)), None)
            if self._keys and (before := self._keys.add(key, shape)):
                shared = [field for field in shape if field in before]
                if not shared:
                    return self._give_up(unsorted(self._archive.name, offset, key, before, shape))
                error = error or self._shapes.repeated(key, shared[0], offset)
            if error:
                run.values[i], run.keys[i], damaged = error, "", True
        self._plain = not any(isinstance(member[2], DataError) for member in self._open)
        return run._replace(damaged=damaged)

    def _give_up(self, error: DataError) -> Run:
        self._ended, self._open = True, []
        return _lost(error, END)


def _naming(error: DataError, key: str) -> DataError:
    return type(error)(f"{error} Sample {key!r} may be incomplete, and is left out.")


def _lost(error: DataError, cursor: int) -> Run:
    return Run([error], [""], 0, [cursor], damaged=True)
