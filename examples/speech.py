"""Train a small recogniser with CTC on utterances of different lengths and sample rates.

    python examples/speech.py                                         # on tunes that it makes, a pitch for each letter
    python examples/speech.py "data/{0000..0099}.tar" manifest.jsonl  # on your indexed shards, with flac or wav

The manifest is like NeMo's: a line for each utterance, with audio_filepath, duration and text. Batches of similar
durations are planned from it, so little of them is padding, and their number is known before a sound is read.
Sounds are resampled as they are decoded.
"""

import argparse
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardline as sl

ALPHABET = "_ '" + string.ascii_lowercase  # The first is CTC's blank.
RATE, WINDOW = 16_000, 320


def make_shards(folder, count):
    """Two to eight tones, each followed by a pause, at two sample rates. Returns the shards and their manifest."""
    rng, rows, manifest = np.random.default_rng(0), [], Path(folder, "manifest.jsonl")
    with sl.ShardWriter(f"{folder}/tunes-%03d.tar", max_count=50) as writer:
        for number in range(count):
            rate, notes = int(rng.choice([8000, 22_050])), rng.integers(6, size=rng.integers(2, 9))
            time = np.arange(rate // 10) / rate
            sound = np.concatenate([np.sin(2 * np.pi * 400 * (note + 1) * time) * (time < 0.06) for note in notes])
            sound = sound / 2 + rng.normal(0, 0.01, len(sound))
            text = "".join("abcdef"[note] for note in notes)
            writer.write({"__key__": f"{number:06d}", "flac": (sound, rate)})
            rows.append({"audio_filepath": f"{number:06d}.flac", "duration": len(sound) / rate, "text": text})
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return writer.urls, manifest


def features(sample):
    """A spectrum for every 20 ms, and the transcript as numbers."""
    sound = sample["sound"].samples
    frames = sound[: len(sound) // WINDOW * WINDOW].reshape(-1, WINDOW)
    spectra = np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32)
    letters = [ALPHABET.index(letter) for letter in sample["text"].lower() if letter in ALPHABET[1:]]
    return {"spectra": spectra, "letters": np.array(letters, np.int64), "text": sample["text"]}


def count_spectra(columns):
    """How many spectra `features` will give for each utterance. A rounded duration can put this off by one."""
    return (columns["duration"] * RATE).round() // WINDOW


def make_batches(urls, manifest, frames_per_batch, **ranks):
    return (
        sl.shards(urls, seed=0, **ranks)
        .join(manifest, on="audio_filepath", columns=["duration", "text"])
        .shuffle(1000)
        .decode({"flac;wav": sl.audio.waveform(RATE, mono=True)})
        .rename(sound="flac;wav")
        .map(features)
        .bucket(frames_per_batch, field="spectra", length=count_spectra, tolerance=1, pad_fields={"letters": 0})
        .parallel(2)
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="?")
    parser.add_argument("manifest", nargs="?")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument(
        "--frames-per-batch", type=int, default=400, help="at least the longest utterance's, 50 a second"
    )
    args = parser.parse_args(arguments)
    if args.urls and not args.manifest:
        parser.error("Name the manifest after the shards.")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(WINDOW // 2 + 1, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, len(ALPHABET), 1))
    optimizer, errors = torch.optim.Adam(model.parameters(), 0.01), []
    with tempfile.TemporaryDirectory() as folder:
        urls, manifest = (args.urls, args.manifest) if args.urls else make_shards(folder, 150)
        batches = make_batches(urls, manifest, args.frames_per_batch)
        print(f"{len(batches)} steps in each epoch")
        for epoch in range(args.epochs):
            wrong = []
            for batch in batches:
                scores = model(batch["spectra"].transpose(1, 2)).log_softmax(1)  # (N, letters, time)
                lengths, letters = batch["attention_mask"].sum(1), batch["letters"]
                loss = nn.functional.ctc_loss(scores.permute(2, 0, 1), letters, lengths, (letters > 0).sum(1))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                for best, length, truth in zip(scores.argmax(1), lengths, letters):
                    heard = best[:length].unique_consecutive()
                    wrong.append(not torch.equal(heard[heard > 0], truth[truth > 0]))
            errors.append(sum(wrong) / len(wrong))
            print(f"epoch {epoch}: {errors[-1]:.0%} of {len(wrong)} utterances have an error")
    return errors


if __name__ == "__main__":
    main()
