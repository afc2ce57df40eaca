"""Check a whole dataset: each shard in a task, then what only shows across shards."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shardline.sources import tar
from shardline.sources.errors import ReadError, StaleIndexError, UsageError
from shardline.sources.hashing import digest
from shardline.sources.shards import manifest
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import group, unfinished_jobs
from shardline.sources.storage import Storage, Urls, join, redact
from shardline.sources.tar.options import KeyRule
from shardline.tools.dataset import Source, find_source
from shardline.tools.detecting import FormatOptions
from shardline.tools.findings import Finding, check_shard
from shardline.tools.jobs.journal import Journal, fingerprint, scratch_folder, unseal, versions
from shardline.tools.jobs.progress import Report
from shardline.tools.jobs.runner import Runner
from shardline.tools.shard import IndexChoice, Shard, find_shards, tied_here
from shardline.tools.source_findings import check_stretches, hash_findings, open_what_opens


@dataclass(frozen=True)
class Verified:
    """How many shards and samples were read, and what is wrong. A sound dataset has no findings.

    `format` is the source that read them, or None for tar.
    """

    shards: int
    samples: int
    findings: list[Finding]
    format: str | None = None


def verify(
    urls: Urls,
    *,
    decode: bool = False,
    work: str | os.PathLike[str] | None = None,
    format: str | None = None,
    format_options: FormatOptions = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Verified:
    """Read every byte, and report each fault with its shard and key. Nothing is written beside the shards.

    The arguments not listed here are those of `info`.

    Args:
        decode: Also decode each field by its extension; in tables, each image and sound. Pickles are never loaded.
        work: Where results are kept until the end, so that a killed run continues. By default `~/.cache/shardline`.

    Examples:
        >>> sl.tools.verify("data", decode=True, work="work").findings
        []
    """
    options = tar.TarOptions(key=key, end_marker=end_marker)
    findings: list[Finding] = []
    urls = list(urls) if isinstance(urls, Iterator) else urls
    with Storage(storage_options) as storage, Runner(workers, ray, progress) as runner:
        if source := find_source(storage, urls, format, format_options, index, key):
            return _verify_source(source, runner, decode, work)
        try:
            shards = find_shards(storage, urls, options, index, whole=False)
        except StaleIndexError as error:
            shards = find_shards(storage, urls, options, False, whole=False)
            findings.append(Finding("stale index", shards[0].name, None, str(error)))
        findings += _folder_findings(storage, shards)
        job = {
            "shards": versions(storage, [shard.url for shard in shards]),
            "known": [(shard.count, shard.index and shard.index.entry) for shard in shards],
            "options": (decode, end_marker, fingerprint(key)),
        }
        journal = _journal(storage, work, job)
        results = journal.run(runner, partial(check_shard, decode), shards, "Verifying", tied_here(shards))
        journal.clear()
    hashes = []
    for number, shard in enumerate(shards):
        found, keys, _ = unseal(results[number])
        findings += [Finding(kind, shard.name, name, message) for kind, name, message in found]
        hashes.append(np.fromiter(map(hash, keys), np.int64, len(keys)))
    findings += _repeats(shards, results, hashes)
    return Verified(len(shards), sum(map(len, hashes)), findings)


def _journal(storage: Storage, work: str | os.PathLike[str] | None, job: Mapping[str, Any]) -> Journal:
    return Journal(storage, join(os.fspath(work or scratch_folder()), f"verify-{digest(job)}/"), job, movable=True)


def _verify_source(source: Source, runner: Runner, decode: bool, work: str | os.PathLike[str] | None) -> Verified:
    dataset, findings, places = open_what_opens(source)
    unopened = {finding.shard for finding in findings if finding.kind != "stale index"}
    if dataset is None:
        return Verified(len(unopened), 0, findings, source.name)
    with closing(dataset):
        urls, names, tasks = list(dataset.catalog.urls), set(dataset.catalog.names), dataset.tasks()
        check = partial(check_stretches, dataset, decode, places)
        # Results are kept only if a change to any file would show.
        if source.name != "files" and names <= set(map(redact, urls)):
            options = (decode, places, repr(source.format), len(tasks))
            job = {"files": versions(source.storage, urls), "facts": dataset.facts, "options": options}
            journal = _journal(source.storage, work, job)
            results = list(map(unseal, journal.run(runner, check, tasks, "Verifying", dataset.tied_here)))
            journal.clear()
        else:
            results = runner.map(check, tasks, "Verifying", dataset.tied_here)
    findings += dict.fromkeys(Finding(*fault) for _, faults in results for fault in faults)
    if source.known is None and any(fault[0] == "stale index" for _, faults in results for fault in faults):
        # An index that does not fit ends the reading of its file, and may hide what is wrong with that.
        again = _verify_source(source._replace(known="nothing"), runner, decode, work)
        stale = [finding for finding in findings if finding.kind == "stale index"]
        return replace(again, findings=list(dict.fromkeys(stale + again.findings)))
    findings += hash_findings(source, runner)
    return Verified(len(names | unopened), sum(count for count, _ in results), findings, source.name)


def _folder_findings(storage: Storage, shards: Sequence[Shard]) -> Iterator[Finding]:
    """Shards that should be there: those of a manifest, and those of a job that has not finished."""
    for folder in group([shard.url for shard in shards]):
        if not folder.searchable:
            continue
        with suppress(ReadError, UsageError):  # it cannot be listed
            for journal in unfinished_jobs(storage, folder, manifest.names_in(storage, folder.url)):
                message = "A pack or reshard into this folder has not finished. Run it again."
                yield Finding("missing", redact(journal), None, message)
        homes = {index.folder for part in folder.parts if (index := shards[part].index)}
        listed = {name for home in homes for name in manifest.load(storage, home) or ()}
        others = [join(folder.url, name) for name in sorted(listed - set(folder.names))]
        for url, exists in zip(others, concurrently(storage.exists, others)):
            if not exists:
                message = "The manifest lists this shard, but it is gone. Restore it, or run `shardline index`."
                yield Finding("missing", redact(url), None, message)


def _repeats(shards: Sequence[Shard], results: Sequence[bytes], hashes: list[Any]) -> Iterator[Finding]:
    """Keys that come again. Only those whose hash does are ever held as text."""
    ordered = np.sort(np.concatenate(hashes))
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    first: dict[str, tuple[str, list[str]]] = {}
    for number, shard in enumerate(shards if len(repeated) else ()):
        places = repeated.searchsorted(hashes[number]).clip(max=len(repeated) - 1)
        rows = np.flatnonzero(repeated[places] == hashes[number]).tolist()
        _, keys, shapes = unseal(results[number]) if rows else ((), (), ())
        for row in rows:
            if keys[row] not in first:
                first[keys[row]] = shard.name, shapes[row]
                continue
            other, fields = first[keys[row]]
            if set(fields).isdisjoint(shapes[row]):
                message = f"Its other fields ({', '.join(fields)}) are in {other}. Run `shardline reshard --regroup`."
                yield Finding("split", shard.name, keys[row], message)
            else:
                message = f"A sample in {other} has the same key. `shardline reshard --rekey` numbers samples anew."
                yield Finding("duplicate", shard.name, keys[row], message)
