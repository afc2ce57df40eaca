"""What `on_device` does around nvJPEG, with torchvision's CPU decoder standing in for it."""

from types import SimpleNamespace

import pytest
import torch
import torchvision
from photos import photo, saved

from shardline.sources import image
from shardline.sources.errors import DataError, ShardlineWarning

CUDA = torch.device("cuda", 1)
CROP = image.random_resized_crop(16, flip=True)


@pytest.fixture
def gpu(monkeypatch):
    """Logs the calls, and fails with `error` for a batch that holds one of `refused`."""
    fake = SimpleNamespace(
        log=[], refused=[], error=RuntimeError("Error while decoding JPEG images: Failed to decode: 4")
    )
    decode, move = torchvision.io.decode_jpeg, torch.Tensor.to

    def decode_jpeg(streams, mode, device):
        fake.log.append(("decode", device))
        if any(stream.numpy().tobytes() in fake.refused for stream in streams):
            raise fake.error
        return decode(streams, mode)

    def current_stream(device):
        return SimpleNamespace(synchronize=lambda: fake.log.append(("drain stream", device)))

    monkeypatch.setattr(torchvision.io, "decode_jpeg", decode_jpeg)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: fake.log.append(("drain device", device)))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, to: tensor if to == CUDA else move(tensor, to))
    return fake


def jpegs():
    return [saved(photo("coffee", (40 + turn, 30)), orientation=turn) for turn in range(1, 6)]


def together(files, crop=CROP):
    images = [image.on_device(crop)(data, seed) for seed, data in enumerate(files)]
    return images[0].decode_together(images, CUDA)


def test_the_callers_stream_is_drained_before_one_decode_of_the_batch(gpu):
    together(jpegs())
    assert gpu.log == [("drain stream", CUDA), ("decode", CUDA)]


def test_only_what_the_device_refuses_is_decoded_on_the_cpu(gpu):
    files = [saved(photo("coffee", (20, 20)), "PNG"), *jpegs()]
    expected = together(files)
    gpu.refused = [files[2], files[5]]
    expected[2], expected[5] = CROP(files[2], 2), CROP(files[5], 5)
    gpu.log.clear()
    with pytest.warns(ShardlineWarning, match="on the CPU"):
        assert torch.equal(together(files), expected)
    steps = [step for step, _ in gpu.log]
    assert steps[:4] == ["drain stream", "decode", "drain device", "drain stream"]
    assert all(steps[at - 1] == "drain stream" for at, step in enumerate(steps) if step == "decode")


def test_a_jpeg_that_the_cpu_refuses_too_is_bad_data_unless_an_option_allows_it(gpu):
    gpu.refused = [jpegs()[0][:-100] + b"\xff\xd9"]
    with pytest.raises(DataError, match=r"neither on cuda:1 nor on the CPU.*cut short"):
        together([*jpegs(), *gpu.refused])
    lenient = image.center_crop(16, truncated=True)
    with pytest.warns(ShardlineWarning):
        assert torch.equal(together(gpu.refused, lenient)[0], lenient(gpu.refused[0]))


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("no room"),
        RuntimeError("Error while decoding JPEG images: CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("Error while decoding JPEG images: Failed to decode batch: 5"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("Failed to initialize nvjpeg with hardware backend: 6"),
        RuntimeError("decode_jpegs_cuda: torchvision not compiled with nvJPEG support"),
    ],
)
def test_a_fault_of_the_device_is_raised_as_it_is(gpu, error):
    gpu.refused, gpu.error = jpegs(), error
    with pytest.raises(RuntimeError) as caught:
        together(jpegs())
    assert caught.value is error
