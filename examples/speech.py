"""Train a small recogniser with CTC on utterances of different lengths and sample rates.

    python examples/speech.py                               # on tunes that it makes, with a pitch for each letter
    python examples/speech.py "data/train-{0000..0099}.tar"  # on your shards, with flac or wav, and txt

Sounds are resampled as they are decoded. Utterances of similar length share a batch, so little of it is padding.
"""

import argparse
import string
import tempfile

import numpy as np
import torch
from torch import nn

import shardline as sl

ALPHABET = "_ '" + string.ascii_lowercase  # The first is CTC's blank.
RATE, WINDOW = 16_000, 320


def make_shards(folder, count):
    """Two to eight tones, each followed by a pause, at two sample rates."""
    rng = np.random.default_rng(0)
    with sl.ShardWriter(f"{folder}/tunes-%03d.tar", max_count=50) as writer:
        for number in range(count):
            rate, notes = int(rng.choice([8000, 22_050])), rng.integers(6, size=rng.integers(2, 9))
            time = np.arange(rate // 10) / rate
            sound = np.concatenate([np.sin(2 * np.pi * 400 * (note + 1) * time) * (time < 0.06) for note in notes])
            sound = sound / 2 + rng.normal(0, 0.01, len(sound))
            text = "".join("abcdef"[note] for note in notes)
            writer.write({"__key__": f"{number:06d}", "flac": (sound, rate), "txt": text})
    return writer.urls


def features(sample):
    """A spectrum for every 20 ms, and the transcript as numbers."""
    sound = sample["sound"].samples
    frames = sound[: len(sound) // WINDOW * WINDOW].reshape(-1, WINDOW)
    spectra = np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32)
    letters = [ALPHABET.index(letter) for letter in sample["txt"].lower() if letter in ALPHABET[1:]]
    return {"spectra": spectra, "letters": np.array(letters, np.int64), "txt": sample["txt"]}


def make_batches(urls, frames_per_batch):
    return (
        sl.shards(urls, seed=0)
        .shuffle(1000)
        .decode({"flac;wav": sl.audio.waveform(RATE, mono=True)})
        .rename(sound="flac;wav")
        .map(features)
        .bucket(frames_per_batch, field="spectra", pad_fields={"letters": 0})
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="?")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument(
        "--frames-per-batch", type=int, default=400, help="at least the longest utterance's, 50 a second"
    )
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(WINDOW // 2 + 1, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, len(ALPHABET), 1))
    optimizer, errors = torch.optim.Adam(model.parameters(), 0.01), []
    with tempfile.TemporaryDirectory() as folder:
        batches = make_batches(args.urls or make_shards(folder, 150), args.frames_per_batch)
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
