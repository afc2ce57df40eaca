"""One self-contained HTML page of samples."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from shardline import formats
from shardline.sources.errors import DataError, UsageError
from shardline.sources.storage import Storage, Urls, redact
from shardline.tools.dataset import find_source
from shardline.tools.detecting import FormatOptions
from shardline.tools.preview_page import Painter, page

if TYPE_CHECKING:
    from shardline.config import Allow, Config, Overrides
    from shardline.pipeline import Pipeline


@dataclass(frozen=True)
class Preview:
    """Where the page is, and how many samples and bytes it has."""

    out: str
    samples: int
    size: int


def preview(
    data: Urls | Config | Pipeline,
    out: str | os.PathLike[str],
    *,
    count: int = 48,
    shuffle: bool = False,
    overrides: Overrides = (),
    allow: Allow = (),
    overwrite: bool = False,
    format: str | None = None,
    format_options: FormatOptions = None,
    index: bool | str | os.PathLike[str] = True,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Preview:
    """Write a page that shows the first `count` samples: images, sounds, captions and other fields.

    The page needs no other file, runs no script and loads nothing. Text is shown as text, HTML and SVG too.

    Args:
        data: Shards or other files; or a config (with `overrides` and `allow`) or a pipeline, to see what its
            stages make of them. Batches are taken apart, and the normalisation of `to_device` is undone.
        shuffle: For files: draw the samples from all over them.
        format: As for `info`, like `format_options`. With it, a .json file is data and not a config.

    >>> sl.tools.preview("data/train-{0000..0003}.tar", "samples.html", count=8).samples
    8
    """
    from shardline.builders.shards import shards
    from shardline.config import from_config
    from shardline.config.files import is_config
    from shardline.pipeline import Pipeline
    from shardline.stages.base.arguments import check_count

    check_count("count", count)
    source = None
    if isinstance(data, Pipeline):
        pipeline = data
    elif format is None and is_config(data):
        pipeline = from_config(cast("Config", data), overrides, allow=allow)
    elif overrides or allow:
        raise UsageError("Overrides and permissions are for a config, whose name ends in .yaml, .toml or .json.")
    else:
        urls = list(data) if isinstance(data, Iterator) else cast(Urls, data)
        with Storage(storage_options) as storage:
            if source := find_source(storage, urls, format, format_options, index):
                build, options = formats.builder(source.name), source.options
            else:
                build, options = shards, {"index": index, "end_marker": end_marker}
        pipeline = build(urls, world_size=1, storage_options=storage_options, **options)
        pipeline = pipeline.shuffle(max(count, 1000)) if shuffle else pipeline
    local, painter = _for_viewing(pipeline, columns=source is not None and source.name != "files")
    with Storage(storage_options) as storage, storage.create(os.fspath(out), overwrite) as file, closing(local):
        cards = [painter.card(sample, number) for number, sample in enumerate(islice(_samples(local), count))]
        size = file.write(page(repr(pipeline), cards))
    return Preview(redact(out), len(cards), size)


def _for_viewing(pipeline: Pipeline, columns: bool) -> tuple[Pipeline, Painter]:
    """A pipeline that gives the same items with no GPU, and the painter that undoes its normalisation."""
    from shardline.pipeline import Pipeline
    from shardline.stages import Parallel, ToDevice

    stages, statistics = [], None
    for stage in pipeline._progress.assembly.given:
        if isinstance(stage, ToDevice):
            stage, statistics = replace(stage, device="cpu"), stage.statistics() or statistics
        # Without `init`, workers change nothing but the time that it takes to start.
        if not isinstance(stage, Parallel) or stage.init:
            stages.append(stage)
    local = Pipeline(*stages)
    local._progress.mailbox.post_epoch(pipeline.epoch)
    return local, Painter(statistics, columns)


def _samples(pipeline: Pipeline) -> Iterator[Any]:
    from shardline.stages.batch import Collating, Unbatch
    from shardline.stages.collate import uncollate

    depth = sum(isinstance(stage, Collating) - isinstance(stage, Unbatch) for stage in pipeline.stages)
    for item in pipeline:
        samples = [item]
        if depth > 0:
            with suppress(DataError, UsageError, TypeError):  # A custom batch is shown whole.
                samples = uncollate(item)
        yield from samples
