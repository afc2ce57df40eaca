"""Speech in buckets planned from a manifest, against Lhotse's dynamic bucketing on the same tar files."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.data import utterances
from benchmarks.data.utterances import RATE
from benchmarks.harness import tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

SECONDS, WINDOW, BUCKETS, SHARDS = 200, 4096, 30, 12
OURS, USUAL, DIRECT = "shardline-indexed", "lhotse, AudioSamples", "lhotse, load_audio"
CODECS = ("flac", "wav")  # Both loaders decode with libsndfile, which for FLAC is most of the work.
PADDING = "% padding"

_loader: list[Any] = []  # this process's, which lives from one call to the next


def _ours(folder: Path, workers: int) -> Any:
    import torch  # noqa: F401 (a training script has imported it before the clock starts)

    import shardline as sl

    source = sl.shards(sorted(map(str, folder.glob("recording.*.tar"))), seed=0)
    joined = source.join(str(folder / "manifest.jsonl"), on="audio_filepath", columns=["duration", "text"])
    decoded = joined.shuffle(WINDOW).decode({"flac;wav": sl.audio.waveform(mono=True)}).rename(sound="flac;wav")
    batches = decoded.bucket(
        SECONDS * RATE, field="sound", length=lambda columns: (columns["duration"] * RATE).round(), window=WINDOW
    )
    return batches.parallel(workers) if workers else batches


def build(name: str, folder: Path, workers: int) -> None:
    if name == OURS:
        _loader[:] = [_ours(folder, workers)]
    else:
        from benchmarks.contenders.lhotse import speech

        _loader[:] = [speech(folder, SECONDS, WINDOW, workers, BUCKETS, direct=name == DIRECT)]


def _unpacked(batch: Any) -> Any:
    """Keys, transcripts, padded sounds and lengths."""
    if not isinstance(batch, dict):
        return batch
    return batch["__key__"], batch["text"], batch["sound"], batch["attention_mask"].numpy().sum(1)


def check(count: int) -> dict[str, float]:
    """A pass in which every utterance must come once and whole, with its transcript. Returns how it was batched."""
    frames, seen, sizes = utterances.lengths(count), [], []
    for keys, texts, sounds, lengths in map(_unpacked, _loader[0]):
        for number, text, sound, length in zip(map(int, keys), texts, sounds, lengths.tolist(), strict=True):
            is_whole = length == frames[number] and sound[length - 100 : length].any() and not sound[length:].any()
            if not is_whole or text != utterances.transcript(number):
                raise WrongOutput(f"utterance {number} has the wrong length or transcript")
            seen.append(number)
        sizes.append(sounds.numel())
    if sorted(seen) != list(range(count)):
        raise WrongOutput(f"{len(seen)} utterances came, {len(set(seen))} distinct, of {count}")
    return {PADDING: 100 * (1 - sum(frames) / sum(sizes)), "batches": len(sizes), "largest, s": max(sizes) / RATE}


def rate(count: int) -> float:
    """Seconds of sound a second, padding aside, in one pass."""
    start = perf_counter()
    came = sum(len(batch["text"] if isinstance(batch, dict) else batch[1]) for batch in _loader[0])
    elapsed = perf_counter() - start
    if came != count:
        raise WrongOutput(f"a pass gave {came} utterances, not {count}")
    return sum(utterances.lengths(count)) / RATE / elapsed


def _process(bench: Bench, name: str) -> Any:
    return bench.process(None if name == OURS else "lhotse")


def _trial(bench: Bench, name: str, folder: Path, count: int) -> dict[str, Any]:
    cores, rates = len(bench.cores), {}
    with _process(bench, name) as process:
        for workers in dict.fromkeys([cores, cores * 3 // 2, cores * 2]):
            process.call(build, name, folder, workers)
            rates[workers] = process.call(rate, count)
    return {"workers": max(rates, key=rates.__getitem__)}


def _data(bench: Bench, codec: str) -> tuple[Path, int]:
    count = SHARDS * (20 if bench.quick else 340)

    def write(folder: Path) -> None:
        with bench.process("lhotse") as process:
            process.call(utterances.write, folder, SHARDS, count, codec)

    return bench.cached(f"utterances-{count}-{codec}", write), count


def prepare(bench: Bench) -> None:
    for codec in CODECS:
        _data(bench, codec)


def run(bench: Bench) -> Iterator[Table]:
    return (_race(bench, codec) for codec in CODECS)


def _race(bench: Bench, codec: str) -> Table:
    folder, count = _data(bench, codec)
    bench.index(f"{folder}/recording.{{000000..{SHARDS - 1:06}}}.tar")
    title = f"Speech from {codec.upper()} files, in padded batches of similar duration"
    table = Table(f"speech-{codec}", title, "s of sound/s", DIRECT)
    table.method = f"{count:,} utterances of 1 to 20 s at 16 kHz in {SHARDS} Shar shards; {SECONDS} s a batch, padding "
    table.method += f"included; a window of {WINDOW:,}; {BUCKETS} buckets for Lhotse; whole passes, after the first"
    workers = dict.fromkeys([OURS, USUAL, DIRECT], len(bench.cores))
    for name in () if bench.quick else workers:
        trial = functools.partial(_trial, bench, name, folder, count)
        workers[name] = tuning.remembered(bench, f"{name} speech {codec}", trial)["workers"]
    with ExitStack() as stack:
        turns = []
        for name in workers:
            process = stack.enter_context(_process(bench, name))
            process.call(build, name, folder, workers[name])
            turns.append((process, table.add(name, [], process.call(check, count) | {"workers": workers[name]})))
            if name == OURS:  # It reads ahead into the next epoch, and the slow check has given it time for that.
                process.call(rate, count)
            process.freeze()
        for _ in range(bench.rounds):
            for process, line in turns:
                process.thaw()
                line.values.append(process.call(rate, count))
                process.freeze()
            turns.reverse()
    for rival in (USUAL, DIRECT):
        table.require(f"{OURS} / {rival}", table.ratio(OURS, rival), at_least=2)
    table.require("padding / Lhotse's", max(table.ratio(OURS, r, PADDING) or 0 for r in (USUAL, DIRECT)), at_most=1)
    return table
