"""Stages over samples. `_name(source, ...)` does the work, and `name(...)` makes the stage."""

from __future__ import annotations

import functools
import importlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import IO, Any

from shardline.sources.errors import UsageError
from shardline.webdataset import autodecode, fields
from shardline.webdataset.currying import FilterFunction as FilterFunction
from shardline.webdataset.currying import RestCurried as RestCurried
from shardline.webdataset.currying import pipelinefilter as pipelinefilter
from shardline.webdataset.errors import also
from shardline.webdataset.fields import combine_values as combine_values
from shardline.webdataset.fields import default_collation_fn as default_collation_fn
from shardline.webdataset.fields import dict2tuple as dict2tuple
from shardline.webdataset.fields import find_decoder as find_decoder
from shardline.webdataset.fields import getfirst as getfirst
from shardline.webdataset.fields import parse_field_spec as parse_field_spec
from shardline.webdataset.fields import transform_with as transform_with
from shardline.webdataset.fields import tuple2dict as tuple2dict
from shardline.webdataset.handlers import Handler, goes_on
from shardline.webdataset.handlers import reraise_exception as reraise_exception
from shardline.webdataset.utils import PipelineStage
from shardline.webdataset.utils import identity as identity

Source = Iterable[Any]
Items = Iterator[Any]
Function = Callable[[Any], Any]


def _each(data: Source, function: Function, handler: Handler = reraise_exception) -> Items:
    for sample in data:
        try:
            result = function(sample)
        except Exception as error:
            if not goes_on(handler, error):
                return
        else:
            yield result


def pipeline(source: Any, *args: Function) -> Any:
    """Pass `source` through the stages."""
    return functools.reduce(lambda items, stage: stage(items), args, source)


def compose(*args: Function) -> Function:
    """One stage that does what the given ones do in turn."""
    return lambda source: pipeline(source, *args)


def compose2(f: Function, g: Function) -> Function:
    """`f`, then `g`."""
    return compose(f, g)


def pick(buf: list[Any], rng: Any) -> Any:
    """Take a random element out of the list."""
    at = rng.randint(0, len(buf) - 1)
    buf[at], buf[-1] = buf[-1], buf[at]
    return buf.pop()


def _shuffle(
    data: Source, bufsize: int = 1000, initial: int = 100, rng: Any = None, handler: Any = None, seed: Any = None
) -> Items:
    """Shuffle through a buffer that starts to give at `initial` samples and grows to `bufsize`."""
    rng = random.Random(seed) if rng is None or seed is not None else rng
    source, ready = iter(data), min(initial, bufsize)
    held: list[Any] = []
    for sample in source:
        held.append(sample)
        if len(held) < bufsize:
            held.extend(islice(source, 1))
        if len(held) >= ready:
            yield pick(held, rng)
    while held:
        yield pick(held, rng)


class detshuffle(PipelineStage):
    """`shuffle`, seeded with `seed` plus the number of passes that this object has begun."""

    def __init__(self, bufsize: int = 1000, initial: int = 100, seed: int = 0, epoch: int = -1) -> None:
        self.bufsize, self.initial, self.seed, self.epoch = bufsize, initial, seed, epoch

    def run(self, source: Source) -> Items:
        self.epoch += 1
        return _shuffle(source, self.bufsize, self.initial, seed=self.seed + self.epoch)


def _select(data: Source, predicate: Function) -> Items:
    """Keep the samples for which `predicate` is true."""
    return (sample for sample in data if predicate(sample))


def _rsample(data: Source, p: float = 0.5) -> Items:
    """Keep each sample with the probability `p`, drawn from the `random` module."""
    if not 0 <= p <= 1:
        raise UsageError(f"rsample takes a probability from 0 to 1, not {p!r}.")
    return (sample for sample in data if random.random() < p)


def _decode(data: Source, *args: Any, handler: Handler = reraise_exception, **kw: Any) -> Items:
    """Decode fields. The arguments are image specs and handlers; the keywords are those of `Decoder`."""
    handlers = [autodecode.ImageHandler(arg) if isinstance(arg, str) else arg for arg in args]
    return _each(data, autodecode.Decoder(handlers, **kw).decode, handler)


def _map(data: Source, f: Function, handler: Handler = reraise_exception) -> Items:
    """Replace each sample by `f(sample)`, or skip it if that is None. A dict keeps its `__key__`."""

    def keyed(sample: Any) -> Any:
        result = f(sample)
        if isinstance(result, dict) and isinstance(sample, dict):
            result["__key__"] = sample.get("__key__")
        return result

    return (result for result in _each(data, keyed, handler) if result is not None)


def _rename(data: Source, handler: Handler = reraise_exception, keep: bool = True, **kw: fields.Names) -> Items:
    """Rename fields, as in `image="jpg;png"`. Without `keep`, all others are dropped."""
    return _each(data, functools.partial(fields.renamed, kw, keep), handler)


def _associate(data: Source, associator: Any, **kw: Any) -> Items:
    """Add the fields that a dict or a function gives for each sample's key."""
    for sample in data:
        key = sample["__key__"]
        sample.update(associator(key) if callable(associator) else associator.get(key, {}))
        yield sample


def _map_dict(data: Source, handler: Handler = reraise_exception, **kw: Function) -> Items:
    """Apply a function to each named field."""
    return _each(data, functools.partial(fields.with_mapped_fields, kw), handler)


def _to_tuple(
    data: Source,
    *args: Any,
    handler: Handler = reraise_exception,
    missing_is_error: bool = True,
    none_is_error: bool | None = None,
) -> Items:
    """Make a tuple of fields, named as in `("jpg;png", "cls")` or `"jpg;png cls"`."""
    specs = args[0].split() if len(args) == 1 and isinstance(args[0], str) else args
    refuse_none = missing_is_error if none_is_error is None else none_is_error
    return _each(data, functools.partial(fields.as_tuple, specs, missing_is_error, refuse_none), handler)


def _map_tuple(data: Source, *args: Function | None, handler: Handler = reraise_exception) -> Items:
    """Apply the n-th function to the n-th element of each tuple."""
    return _each(data, lambda sample: tuple(transform_with(sample, args[: len(sample)])), handler)


def _batched(
    data: Source, batchsize: int = 20, collation_fn: Function | None = default_collation_fn, partial: bool = True
) -> Items:
    """Collate each `batchsize` samples. A short last batch is kept if `partial`."""
    if batchsize < 1:
        raise UsageError(f"A batch holds at least one sample, not {batchsize!r}.")
    source = iter(data)
    ahead = list(islice(source, 1))
    while ahead:
        batch = [*ahead, *islice(source, batchsize - 1)]
        # WebDataset takes the next sample before it gives a batch, and seeded orders depend on that.
        ahead = list(islice(source, 1))
        if partial or len(batch) == batchsize:
            yield batch if collation_fn is None else collation_fn(batch)


def _unlisted(data: Source) -> Items:
    """Give the elements of each list."""
    return chain.from_iterable(data)


def _unbatched(data: Source) -> Items:
    """Give the samples of each collated batch."""
    for batch in data:
        if isinstance(batch, dict):
            try:
                yield from (dict(zip(batch, row)) for row in zip(*batch.values(), strict=True))
            except ValueError as error:
                raise also(error, AssertionError) from None
        else:
            yield from zip(*batch, strict=True)


def _extract_keys(
    source: Source, *patterns: fields.Names, duplicate_is_error: bool = True, ignore_missing: bool = False
) -> Items:
    """Make a tuple of the fields that match glob patterns, such as `"*.jpg;*.png"`."""
    return _each(source, functools.partial(fields.extracted, patterns, duplicate_is_error, ignore_missing))


def _rename_keys(
    source: Source,
    *args: tuple[str, str],
    keep_unselected: bool = False,
    must_match: bool = True,
    duplicate_is_error: bool = True,
    **kw: str,
) -> Items:
    """Rename the fields that match glob patterns, given as `new="pattern"` or `("new", "pattern")`."""
    options = ([*args, *kw.items()], keep_unselected, must_match, duplicate_is_error)
    return _each(source, functools.partial(fields.renamed_by_pattern, *options))


def _from_file(extension: str, stream: IO[bytes]) -> Any:
    return autodecode.decoders.get(extension, bytes)(stream.read())


decode_bin, decode_text, decode_pickle = (functools.partial(_from_file, name) for name in ("bin", "txt", "pyd"))
default_decoders = [("*.bin", decode_bin), ("*.txt", decode_text), ("*.pyd", decode_pickle)]


def _xdecode(
    source: Source,
    *args: tuple[str, Function],
    must_decode: bool = True,
    defaults: Sequence[tuple[str, Function]] = default_decoders,
    **kw: Function,
) -> Items:
    """Decode with functions of a file, given as `extension=function` or `("pattern", function)`."""
    rules = [*defaults, *args, *((f"*.{extension}", function) for extension, function in kw.items())]
    return _each(source, functools.partial(fields.decoded_by_pattern, rules, must_decode))


def _info(
    data: Source,
    fmt: str | None = None,
    n: int = 3,
    every: int = -1,
    width: int = 50,
    stream: IO[str] | None = None,
    name: str = "",
) -> Items:
    """Print the first `n` samples, and then each `every`-th, as they pass."""
    for number, sample in enumerate(data, 1):
        if number <= n or (every > 0 and number % every == 0):
            if fmt is None:
                lines = [f"--- {name}", *(f"{field} {repr(value)[:width]}" for field, value in sample.items())]
            else:
                lines = [fmt.format(**sample)]
            print(*lines, sep="\n", file=stream or sys.stderr)
        yield sample


def _log_keys(data: Source, logfile: str | None = None) -> Items:
    """Append each sample's number, worker, rank and key to a file."""
    if not logfile:
        yield from data
        return
    with open(logfile, "a", buffering=1, encoding="utf-8") as log:
        for number, sample in enumerate(data):
            print(number, *(sample.get(f"__{name}__") for name in ("worker", "rank", "key")), sep="\t", file=log)
            yield sample


class Cached(PipelineStage):
    """Keeps the first complete pass in memory, and gives it again."""

    cached: list[Any] | None = None

    def run(self, source: Source) -> Items:
        if self.cached is not None:
            yield from self.cached
            return
        seen = []
        for sample in source:
            seen.append(sample)
            yield sample
        self.cached = seen


class LMDBCached(PipelineStage):
    """Keeps the first complete pass in an LMDB database of pickles. Needs `lmdb`."""

    _COMPLETE = b"_"
    _store: Any = None

    def __init__(self, fname: str, map_size: float = 1e12, pickler: Any = None, chunksize: int = 500) -> None:
        self.fname, self.map_size, self.pickler, self.chunksize = fname, map_size, pickler, chunksize

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """The database, which a process may have open only once."""
        if self._store is not None:
            yield self._store
            return
        with closing(importlib.import_module("lmdb").open(str(self.fname), map_size=int(self.map_size))) as self._store:
            try:
                yield self._store
            finally:
                self._store = None

    def is_complete(self) -> bool:
        """Whether a whole pass is stored."""
        with self._opened() as store, store.begin() as reading:
            return reading.get(self._COMPLETE) is not None

    def add_samples(self, samples: Iterable[tuple[str, Any]]) -> None:
        """Store (key, sample) pairs. They are replayed in the order of their keys."""
        with self._opened() as store, store.begin(write=True) as writing:
            for key, sample in samples:
                writing.put(key.encode(), (self.pickler or pickle).dumps(sample))

    def run(self, source: Source) -> Items:
        with self._opened() as store:
            if self.is_complete():
                with store.begin() as reading:
                    loads = (self.pickler or pickle).loads
                    yield from (loads(data) for key, data in reading.cursor() if key != self._COMPLETE)
                return
            numbered = ((f"{number:016d}", sample) for number, sample in enumerate(source))
            while chunk := list(islice(numbered, self.chunksize)):
                self.add_samples(chunk)
                yield from (sample for _, sample in chunk)
            with store.begin(write=True) as writing:
                writing.put(self._COMPLETE, b"1")


associate = pipelinefilter(_associate)
batched = pipelinefilter(_batched)
decode = pipelinefilter(_decode)
extract_keys = pipelinefilter(_extract_keys)
info = pipelinefilter(_info)
log_keys = pipelinefilter(_log_keys)
map = pipelinefilter(_map)
map_dict = pipelinefilter(_map_dict)
map_tuple = pipelinefilter(_map_tuple)
rename = pipelinefilter(_rename)
rename_keys = pipelinefilter(_rename_keys)
rsample = pipelinefilter(_rsample)
select = pipelinefilter(_select)
shuffle = pipelinefilter(_shuffle)
to_tuple = pipelinefilter(_to_tuple)
unbatched = pipelinefilter(_unbatched)
unlisted = pipelinefilter(_unlisted)
xdecode = pipelinefilter(_xdecode)
slice = pipelinefilter(islice)
