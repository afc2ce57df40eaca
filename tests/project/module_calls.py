"""Calls for call_modules.py that reach every C module, and every path that differs between processors."""

import io
import os
import random
import struct
import tarfile

import numpy as np
import soundfile
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

import shardline as sl
from shardline.sources.formats import _tfrecord


def output(kind, *shape, start=None):
    return {"make": kind, "shape": shape} | ({} if start is None else {"start": start})


def sized(number, body):
    return bytes([number << 3 | 2, len(body)]) + body


def summed(data):
    crc = _tfrecord.crc32c(data, True)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_calls(rng):
    for size in [*range(20), 1535, 1536, 1537, 3072, 100_003]:  # Three lanes of 512 bytes run together.
        yield "_tfrecord", "crc32c", (rng.randbytes(size),)
    lists = {
        b"bytes": sized(1, sized(1, b"\xff")),
        b"f": sized(2, sized(1, bytes(range(8)))),
        b"i": sized(3, b"\x08\x07"),
    }
    example = sized(1, b"".join(sized(1, sized(1, name) + sized(2, values)) for name, values in lists.items()))
    data = (summed(struct.pack("<Q", len(example))) + summed(example)) * 50
    yield "_tfrecord", "records", (data, 0, 999, False, None, (), (), ({"make": "empty"}, 4, 8))


def tar_calls(rng, path):
    with tarfile.open(path, "w") as archive:
        for name in [f"{key}{n}.{field}" for n in range(20) for key in ("a", "é", "d/" * 70) for field in ("JPG", "é")]:
            member = tarfile.TarInfo(name)
            member.size = rng.choice([0, 9, 9000])
            archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))
    about, descriptor = path.stat(), {"make": "descriptor", "path": str(path)}
    for source in (path.read_bytes(), descriptor):
        yield "_scan", "walk", (source, 0, about.st_size, about.st_size, 10**6, 10**6, True, None, None, b"")
    yield "_scan", "group", ([(str(n // 3), "abcd"[n % 4], b"%d" % n, n, n, 1) for n in range(999)], "url", 999)
    yield "_gather", "gather", (descriptor, struct.pack("<3q", 700, 0, 100), output("B", 300))
    yield "_whole", "read_files", ([(os.fsencode(path), about.st_size, about.st_mtime_ns)],)


def image_calls(rng):
    pixels = np.frombuffer(rng.randbytes(96 * 120 * 3), np.uint8).reshape(96, 120, 3)
    for subsampling in range(3):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        jpeg = file.getvalue()
        yield "_jpeg_header", "read", (jpeg,)
        yield "_transform", "cut", (jpeg, (50, 40, 90, 80), 1, output("B", 4 * (len(jpeg) + 4096)))
    steps = [v2.RandomResizedCrop(40), v2.ColorJitter(0.5, 0.5, 0.5, 0.2), v2.GaussianBlur(5)]
    steps += [v2.RandAugment(3, interpolation=InterpolationMode.BILINEAR), v2.ToImage(), v2.ToDtype(torch.float32)]
    program = sl.image.fuse(v2.Compose([*steps, v2.RandomErasing(value="random")])).recipes[0].view.program
    view = (program, 0, output("f", 30, 3, 40, 40), ((0.017, 0.018, 0.019), (-2.1, -2.0, -1.8)))
    image = (output("B", *pixels.shape, start=pixels.tobytes()), 120, 96, 1, 1)
    yield "_transform", "run", ((view,), (image,) * 30, rng.randbytes(8 * 30), 10**6, False)


def sound_calls(rng):
    sound = np.sin(np.arange(20_000) / 30).reshape(-1, 2) / 2 + np.random.default_rng(0).normal(0, 0.01, (10_000, 2))
    soundfile.write(file := io.BytesIO(), sound, 16_000, "PCM_16", format="FLAC")
    frames = file.getvalue()[file.getvalue().index(b"\xff\xf8", 42) :]
    yield "_lossless", "flac", (frames, 16_000, 2, 16, output("f", 2, 10_000))
    yield "_lossless", "flac_headers", (frames, frames[:4], 4096)
    yield "_lossless", "pcm", (rng.randbytes(2002), output("f", 1001))


def all_calls(folder):
    rng = random.Random(0)
    text = ('é,"a ""b""\nc",d\r\n' * 200).encode()
    return [
        *tfrecord_calls(rng),
        *tar_calls(rng, folder / "calls.tar"),
        *image_calls(rng),
        *sound_calls(rng),
        ("_delimited", "rows", (text, 0, b",", True, 3, {"x": 0, "y": 1}, None, 999, False)),
        ("_lines", "starts", (text, 1, 0)),
        ("_mixing", "mix", (output("B", 808, start=rng.randbytes(808)), 3, 5)),
        ("_fitting", "fit", (output("B", 800, start=struct.pack("<100q", *rng.choices(range(1, 50), k=100))), 64)),
    ]
