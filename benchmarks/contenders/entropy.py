"""The limit of a whole-image JPEG decode: its entropy decoding.

At an eighth of the size and in grey, libjpeg-turbo still has to walk every Huffman code, and does next to
nothing else. A loader that stops at the bottom of its crop does less, so it can pass this figure.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import simplejpeg

from benchmarks.contenders import Job, Passes


def _decode(jpegs: list[bytes]) -> int:
    for jpeg in jpegs:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, min_factor=8, strict=False)
    return len(jpegs)


def train(job: Job) -> Passes:
    """Yields the images that each task decoded."""
    jpegs = [sample["jpg"] for sample in job.dataset.samples()]
    tasks = [jpegs[start : start + 16] for start in range(0, len(jpegs), 16)]

    def one_pass() -> Iterator[int]:
        with ThreadPoolExecutor(job.workers) as pool:
            yield from pool.map(_decode, tasks)

    return Passes(one_pass)


evaluate = train
