"""Utterances in Lhotse's Shar format, whose tar files are WebDataset shards too, and a manifest like NeMo's."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

RATE = 16_000


def lengths(count: int) -> list[int]:
    """Each utterance's frames: log-normal around 4.5 s, from 1 to 20 s."""
    import numpy as np

    return list((np.random.default_rng(0).lognormal(1.5, 0.6, count).clip(1, 20) * RATE).astype(int).tolist())


def transcript(number: int) -> str:
    return f"these are the words of utterance number {number}"


def sound(frames: int, rng: Any) -> Any:
    """A buzz in syllables over noise, which FLAC compresses to a little over half, as it does speech."""
    import numpy as np

    time = np.arange(frames, dtype=np.float32) / RATE
    buzz = sum(np.sin(time * (2 * np.pi * rng.uniform(90, 250) * n)) / n for n in (1, 2, 5))
    return 0.1 * buzz * np.sin(time * 12) ** 2 + 0.003 * rng.standard_normal(frames, np.float32)


def write(folder: Path, shards: int, count: int, codec: str) -> None:
    """With Lhotse's own writer, so it runs in Lhotse's environment. An utterance's key is its number."""
    import numpy as np
    import soundfile
    from lhotse import Recording, SupervisionSegment
    from lhotse.shar import SharWriter

    rng, rows = np.random.default_rng(1), []
    with SharWriter(str(folder), fields={"recording": codec}, shard_size=count // shards) as writer:
        for number, frames in enumerate(lengths(count)):
            key, file, text = f"{number:06}", io.BytesIO(), transcript(number)
            soundfile.write(file, sound(frames, rng), RATE, format="WAV")
            cut = Recording.from_bytes(file.getvalue(), key).to_cut()
            cut.supervisions = [SupervisionSegment(key, key, 0, cut.duration, text=text)]
            writer.write(cut)
            rows.append({"audio_filepath": f"{key}.{codec}", "duration": frames / RATE, "text": text})
    (folder / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
