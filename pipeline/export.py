"""Writing what a pipeline gives into shards, from every rank at once."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from numpy.typing import NDArray

from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.progress import Progress
from shardline.sources.codecs import decoder_for
from shardline.sources.codecs.text import Integer, Text
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.formats.token_index import index_url
from shardline.sources.formats.token_writer import write_tokens
from shardline.sources.shards.folders import RANK_MARK
from shardline.sources.shards.manifest import names_in
from shardline.sources.shards.writer import ShardWriter, shard_url
from shardline.sources.storage import Storage, basename, redact, sibling
from shardline.sources.storage.lazy import LazyFile
from shardline.sources.storage.pending import ExistsError
from shardline.sources.storage.urls import split_query
from shardline.stages.samples import own_name
from shardline.stages.text.fields import MASK, TOKENS, as_sample, name_in, own_mask, token_ids


def write_shards(
    progress: Progress, pattern: str | os.PathLike[str], renumber: bool, dtype: Any, **options: Any
) -> list[str]:
    """Write this rank's share of one epoch, which moves `progress` on. `options` are those of `ShardWriter`."""
    is_bin, as_tokens = index_url(os.fspath(pattern)) is not None, dtype is not None
    if is_bin and not as_tokens:
        message = 'These .bin files will be tar shards. For token files, pass dtype="uint16" or "int32".'
        warnings.warn(message, ShardlineWarning, stacklevel=3)
    if as_tokens and options.pop("checksums"):
        raise UsageError("Token files have no place for checksums. Leave out checksums=, or write .tar shards.")
    if as_tokens and not is_bin:
        raise UsageError("dtype= is for token files. Leave it out, or end the pattern in .bin.")
    with closing(progress):
        progress.loaded = None
        state = progress.driver.fresh(progress.mailbox.epoch)
        if progress.driver.bind(state).count == ENDLESS:
            raise UsageError("This pipeline is endless. Limit it with .with_epoch(n) before write_shards.")
        rank, world_size = state.rank, state.layout[0]
        _refuse_other_world_sizes(os.fspath(pattern), world_size, options["storage_options"])
        own = _marked(os.fspath(pattern), f"-{rank:05d}of{world_size:05d}" if world_size > 1 else "")
        with warnings.catch_warnings():
            # Writers do not wait for each other, so unequal shares hang nothing.
            warnings.filterwarnings("ignore", ".*which hangs DDP", ShardlineWarning)
            if as_tokens:
                return write_tokens(_documents(progress.iterate()), own, dtype, **options)
            with ShardWriter(own, **options) as writer:
                for number, item in enumerate(progress.iterate()):
                    writer.write(_as_sample(item, f"{rank:05d}-{number:012d}", renumber))
    return writer.urls


def _documents(items: Iterable[Any]) -> Iterator[NDArray[Any]]:
    """Each item's tokens, without padding."""
    has_warned = False
    for number, item in enumerate(items):
        sample = as_sample(item, TOKENS)
        try:
            ids = token_ids(sample[field := name_in(sample, TOKENS)], TOKENS)
        except DataError as error:
            raise UsageError(f"Item {number:,} is not one document for a token file: {error}.") from None
        mask = own_mask({MASK: sample.get(masking := own_name(sample, MASK))}, len(ids))
        others = [name for name in sample if name not in (field, masking) and not str(name).startswith("__")]
        if others and not has_warned:
            message = f"Token files hold only {TOKENS}, so {others} are left out. To keep them, write .tar shards."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
            has_warned = True
        yield ids if mask is None else ids[mask]


def _marked(pattern: str, mark: str) -> str:
    """The pattern with `mark` before its extension."""
    path, query = split_query(pattern)
    extension = re.search(r"(\.tar)?(\.[A-Za-z]\w*)?$", path)
    at = extension.start() if extension else len(path)
    return path[:at] + mark + path[at:] + query


def _refuse_other_world_sizes(pattern: str, world_size: int, storage_options: Mapping[str, Any] | None) -> None:
    """No rank would replace those shards, and the folder would hold every sample twice."""
    with closing(Storage(storage_options)) as storage:
        names = names_in(storage, sibling(shard_url(pattern, 0), "") or "./")
    marks = {"": 1} | {match[0]: int(match[2]) for name in sorted(names) for match in RANK_MARK.finditer(name)}
    for mark, ranks in marks.items():
        if ranks != world_size and basename(url := shard_url(_marked(pattern, mark), 0)) in names:
            raise ExistsError(
                f"{redact(url)} was written with a world size of {ranks}, and this is {world_size}, so it would stay "
                "beside the new shards. Delete the old shards, or write into another folder."
            )


def _as_sample(item: Any, number: str, renumber: bool) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        if not isinstance(item, str) and not hasattr(item, "shape"):
            raise UsageError(
                f"write_shards needs dicts of fields, arrays or strings, but got a {type(item).__name__}. "
                "Leave out to_tuple, or map each item to a dict."
            )
        item = {_extension(item): item}
    key = item.get("__key__")
    sample = {"__key__": key if isinstance(key, str) and not renumber else number}
    for name, value in item.items():
        if not str(name).startswith("__"):
            stored = name if _gives_format(str(name), value) else f"{name}.{_extension(value)}"
            if stored in sample:
                raise UsageError(f"Two fields of {sample['__key__']!r} would be stored as {stored!r}. Rename one.")
            sample[stored] = value
    return sample


def _gives_format(name: str, value: Any) -> bool:
    """Whether a field can keep its name. In a table, `id`, `index` and `text` may hold anything."""
    if isinstance(value, (bytes, bytearray, memoryview, LazyFile)):
        return True
    decoder = decoder_for(name)
    if isinstance(decoder, Integer):
        return not isinstance(value, (str, float, list, dict, type(None)))
    return isinstance(value, str) if isinstance(decoder, Text) else decoder is not None


def _extension(value: Any) -> str:
    return "txt" if isinstance(value, str) else "npy" if hasattr(value, "shape") else "msgpack"
