"""From shards to samples: in one stage, or in three for programs that group members themselves."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from shardline.sources.storage import redact
from shardline.webdataset import reading
from shardline.webdataset.currying import pipelinefilter
from shardline.webdataset.fields import FieldError
from shardline.webdataset.gopen import gopen
from shardline.webdataset.handlers import Handler, goes_on, reraise_exception
from shardline.webdataset.shardlists import expand_urls

Item = dict[str, Any]
_META = r"__[^/]*__($|/)"
_MACOS = re.compile(r"(^|/)\.(_[^/]*|DS_Store)$")  # one of these between two members would split their sample

trace = False
"""Whether `group_by_keys` prints each member's key and field."""

meta_prefix = meta_suffix = "__"
"""`tar_file_iterator` and `tar_file_expander` pass over a name outside any folder that starts and ends so."""


def base_plus_ext(path: str) -> tuple[str, str] | tuple[None, None]:
    """Split at the first dot of the base name. Unlike `sl.split_name`, it keeps the case and skips nothing."""
    dot = path.find(".", path.rfind("/") + 1)
    return (path[:dot], path[dot + 1 :]) if dot > 0 else (None, None)


def valid_sample(sample: Any) -> bool:
    """Whether this is a dict with something in it, and is not marked `__bad__`."""
    return isinstance(sample, dict) and bool(sample) and not sample.get("__bad__")


def shardlist(urls: Any, *, shuffle: bool = False) -> Iterator[Item]:
    """Give `{"url": ...}` for each URL: in order, or shuffled by the `random` module."""
    names = expand_urls(urls)
    if shuffle:
        random.shuffle(names)
    return ({"url": url} for url in names)


def url_opener(data: Iterable[Item], handler: Handler = reraise_exception, **kw: Any) -> Iterator[Item]:
    """Add an open `stream` to each `{"url": ...}`."""
    for shard in data:
        try:
            shard["stream"] = gopen(reading.url_of(shard), **kw)
        except Exception as error:
            if not goes_on(handler, error):
                return
        else:
            yield shard


def _members(file: Any, url: str, skip_meta: str | None, select_files: Any, rename_files: Any) -> Iterator[Item]:
    for name, data in reading.members(file, url):
        if (skip_meta and re.match(skip_meta, name)) or _MACOS.search(name):
            continue
        if name.startswith(meta_prefix) and name.endswith(meta_suffix) and "/" not in name:
            continue
        if (chosen := reading.name_rule(select_files, rename_files, str, name)) is not None:
            yield {"fname": chosen, "data": data}


def tar_file_iterator(
    fileobj: Any,
    skip_meta: str | None = _META,
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[Item]:
    """Give `{"fname", "data"}` for each file in an open tar."""
    try:
        yield from _members(fileobj, "The stream", skip_meta, select_files, rename_files)
    except Exception as error:
        goes_on(handler, error)


def tar_file_expander(
    data: Iterable[Item],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    eof_value: Any = None,
) -> Iterator[Item]:
    """Give `{"fname", "data", "__url__"}` for each file of each stream, then `eof_value` if there is one."""
    for shard in data:
        try:
            for member in _members(shard["stream"], shard["url"], _META, select_files, rename_files):
                member["__url__"] = shard["url"]
                yield member
        except Exception as error:
            if not goes_on(handler, error):
                return
        finally:
            shard["stream"].close()
        if eof_value is not None:
            yield eof_value


def group_by_keys(
    data: Iterable[Item],
    keys: Callable[[str], tuple[Any, Any]] = base_plus_ext,
    lcase: bool = True,
    suffixes: Collection[str] | None = None,
    handler: Handler = reraise_exception,
) -> Iterator[Item]:
    """Make a sample of each run of members that share a key and a shard."""
    sample: Item = {}
    for member in data:
        key, field = keys(member["fname"]) if member else (None, "")
        if trace and member:
            print(key, field)
        if member and key is None:
            continue
        if (key, member.get("__url__")) != (sample.get("__key__"), sample.get("__url__")):
            if valid_sample(sample):
                yield sample
            sample = {"__key__": key, "__url__": member.get("__url__")} if member else {}
        if not member:  # the end of a shard
            continue
        field = field.lower() if lcase else field
        if field in sample:
            error = FieldError(f"{redact(str(sample['__url__']))}: sample {key!r} has the field {field!r} twice.")
            if not goes_on(handler, error):
                break
        elif suffixes is None or field in suffixes:
            sample[field] = member["data"]
    if valid_sample(sample):
        yield sample


def tarfile_samples(
    src: Iterable[Item],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[Item]:
    """Give the samples of each `{"url": ...}`, as dicts of bytes with `__key__` and `__url__`."""
    return reading.ShardReader(handler, select_files, rename_files).samples(src)


tarfile_to_samples = pipelinefilter(tarfile_samples)
