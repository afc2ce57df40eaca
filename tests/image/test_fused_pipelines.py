"""A fused transform gives the same batches wherever it runs, and wherever its images become floats."""

import io

import numpy as np
import pytest
import torch
from fusing_kit import explained, wholly_fused
from photos import FILES, photo, saved
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import shardline as sl

CLOSING = [v1.ToTensor(), v1.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))]
ERASING = v1.Compose([v1.RandomResizedCrop(24), v1.RandAugment(), *CLOSING, v1.RandomErasing(0.7, value="random")])
SMALL = v1.Compose([v1.RandomResizedCrop(8), v1.PILToTensor()])
KINDS = ["JPEG", "PNG", "PPM", "JPEG", "WEBP"]
SAMPLES = [
    {"__key__": f"{n}", "jpg": saved(photo(list(FILES)[n % 5], (50 + n, 40)), KINDS[n // 2 % 5]), "cls": b"%d" % n}
    for n in range(21)
]


def decoded(transform, samples=SAMPLES, **options):
    return sl.dataset(samples, **options).decode(jpg=wholly_fused(transform))


def one_by_one(transform):
    return [sample["jpg"] for sample in decoded(transform)]


def joined(batches, field=0):
    return torch.cat([batch[field] for batch in batches])


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("pool", [(0, "auto"), (3, "threads"), (2, "processes")], ids=str)
def test_batches_hold_what_single_samples_do(pool, device):
    pipeline = decoded(ERASING).to_tuple("jpg", "cls").batched(8).parallel(pool[0], mode=pool[1])
    pipeline = pipeline.to_device(device) if device else pipeline
    later = "normalised by to_device" in explained(pipeline)
    assert later == (device == "cuda" or (device == "cpu" and "processes" in pool))
    batches = list(pipeline)
    assert torch.equal(joined(batches).cpu(), torch.stack(one_by_one(ERASING)))
    assert all(batch[0].is_contiguous() for batch in batches)


def test_bytes_are_what_travels_to_another_device(monkeypatch):
    from shardline.engine.running.movers import Mover

    copied, copy = [], Mover.copy
    monkeypatch.setattr(Mover, "copy", lambda self, tensor: copied.append(tensor) or copy(self, tensor))
    pipeline = decoded(ERASING).to_tuple("jpg").batched(8).to_device("meta", dtype=torch.bfloat16, channels_last=True)
    (images,) = next(iter(pipeline))
    assert (images.device.type, images.dtype, images.shape) == ("meta", torch.bfloat16, (8, 3, 24, 24))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert [tensor.dtype for tensor in copied if tensor.dim() == 4] == [torch.uint8]


def test_a_function_of_the_users_sees_finished_tensors():
    whole = torch.stack(one_by_one(ERASING))
    samples = decoded(ERASING).to_tuple("jpg")
    for pipeline in (
        samples.map(lambda sample: (-sample[0],)).batched(8),
        samples.batched(8).map(lambda batch: (-batch[0],)),
        samples.batched(8, collate=lambda rows: (-torch.stack([row[0] for row in rows]),)),
    ):
        assert "normalised by to_device" not in explained(pipeline.to_device("meta"))
        assert torch.equal(joined(pipeline.to_device("cpu")), -whole)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_dtype_is_for_the_fused_images_alone(device, on_error):
    def first(transform, other, **options):
        samples = decoded(transform, [SAMPLES[0] | {"other": other}] * 2, on_error=on_error)
        batch = next(iter(samples.batched(2).to_device(device, dtype=torch.bfloat16, **options)))
        return batch["jpg"].dtype, batch["other"].dtype

    grey, flow = v1.Compose([v1.Resize((8, 8)), v1.Grayscale(), v1.ToTensor()]), torch.zeros(3, 24, 24)
    assert first(grey, flow) == first(ERASING, flow[:1]) == (torch.bfloat16, torch.float32)
    assert first(ERASING, flow, images=["jpg"]) == (torch.bfloat16, torch.float32)
    with pytest.raises(sl.UsageError, match="cannot tell which"):
        first(ERASING, flow)
    both = sl.mix([decoded(ERASING, [SAMPLES[0] | {"other": flow}] * 2) for _ in range(2)])
    with pytest.raises(sl.UsageError, match="cannot tell which"):
        next(iter(both.batched(2).to_device(device, dtype=torch.bfloat16)))


def test_normalising_twice_is_refused():
    with pytest.raises(sl.UsageError, match="only once"):
        next(iter(decoded(ERASING).batched(4).to_device("cpu", normalize="imagenet")))


def test_the_class_of_the_second_api_survives_the_batch():
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(9), v2.ToDtype(torch.float32, scale=True)])
    assert type(next(iter(decoded(transform).batched(4).to_device("cpu")))["jpg"]) is tv_tensors.Image


@pytest.mark.parametrize("pool", [(0, "auto"), (2, "threads")], ids=str)
def test_views_are_independent_and_each_gets_its_own_batch(pool):
    views = [ERASING, ERASING, SMALL, SMALL]
    batches = [batch["jpg"] for batch in decoded(views).batched(8).parallel(pool[0], mode=pool[1]).to_device("cpu")]
    singles = one_by_one(views)
    for number in range(4):
        assert torch.equal(joined(batches, number), torch.stack([sample[number] for sample in singles]))
    assert not any(torch.equal(a, b) or torch.equal(c, d) for a, b, c, d in singles)
    assert torch.equal(joined(batches), torch.stack(one_by_one(ERASING)))


def test_two_views_crops_are_uncorrelated():
    fused = sl.image.fuse([SMALL, SMALL], crop="crop")
    samples = sl.dataset([SAMPLES[0]] * 600).decode(jpg=fused)
    boxes = np.array([[view["box"] for view in sample["crop"]] for sample in samples])
    assert np.abs(np.corrcoef(boxes[:, 0].T, boxes[:, 1].T)[:4, 4:]).max() < 0.15


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
@pytest.mark.parametrize("pool", [(2, "threads"), (1, "processes")], ids=str)
def test_bad_images_take_nothing_from_their_neighbours(pool):
    bad, whole = {0, 5, 6, 20}, torch.stack(one_by_one(ERASING))
    dirty = [sample | {"jpg": sample["jpg"][:200]} if n in bad else sample for n, sample in enumerate(SAMPLES)]
    for on_error in ("skip", "replace"):
        pipeline = (
            decoded(ERASING, dirty, on_error=on_error)
            .batched(8, pad=True)
            .parallel(pool[0], mode=pool[1])
            .to_device("cpu")
        )
        batches = list(pipeline)
        numbers, real = joined(batches, "cls"), ~joined(batches, "__pad__")
        assert sorted(numbers[real].tolist()) == sorted(set(range(21)) - bad)
        assert torch.equal(joined(batches, "jpg")[real], whole[numbers[real]])
        if on_error == "replace":
            assert torch.equal(joined(batches[:2], "jpg"), whole[numbers[:16]])


def test_a_batch_that_is_kept_is_never_overwritten():
    big = v1.Compose([v1.RandomResizedCrop(160), *CLOSING])
    kept = list(decoded(big).to_tuple("jpg").batched(3).parallel(2).to_device("cpu", channels_last=True))
    assert torch.equal(joined(kept), torch.stack(one_by_one(big)))


def test_a_resume_gives_the_same_pixels_and_the_same_mixing():
    def pipeline():
        batches = decoded(ERASING).shuffle(10).batched(4).parallel(2)
        return batches.to_device("cpu", mix=sl.distill.Mixup(label="cls"))

    whole, first, second = list(pipeline()), pipeline(), pipeline()
    next(batches := iter(first)), next(batches)
    second.load_state_dict(first.state_dict())
    assert torch.equal(joined(list(second), "jpg"), joined(whole[2:], "jpg"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("mix", [{"mixup": 1.0, "cutmix": 0}, {"mixup": 0, "cutmix": 1.0}], ids=["mixup", "cutmix"])
def test_mixing_on_the_device_gives_labels_that_match_the_pixels(mix, device):
    flat = [{"png": saved(photo().resize((1, 1)).point(lambda _, n=n: 10 * n), "PNG"), "cls": n} for n in range(21)]
    fused = wholly_fused(v1.Compose([v1.Resize((16, 16)), v1.ToTensor()]))
    batches = sl.dataset(flat).decode(png=fused).to_tuple("png", "cls").batched(7).parallel(2)
    seen = []
    for images, (own, other, weight) in batches.to_device(device, mix=sl.distill.Mixup(**mix, label=1)):
        assert torch.allclose(images.mean((1, 2, 3)) * 25.5, own * weight + other * (1 - weight), atol=1e-3)
        assert bool((images.std((1, 2, 3)) > 1e-3).any()) == bool(mix["cutmix"])
        seen += weight[:6:2].tolist()
    assert len(set(seen)) > 6


@pytest.mark.parametrize("mix", [None, sl.distill.Mixup(label="cls")], ids=["plain", "mixed"])
def test_it_is_recorded_and_replayed(tmp_path, mix):
    data, seen = sl.dataset(SAMPLES[:20]), {}
    augment = sl.stages.Decode({"jpg": wholly_fused(ERASING)})
    with sl.distill.Writer(tmp_path, data.record(augment, mix=mix).batched(8).parallel(2), epoch=0, k=2) as writer:
        for batch in writer:
            writer.write(batch["__key__"], batch["__seed__"], batch["jpg"].flatten(1)[:, :5])
            seen |= dict(zip(batch["__seed__"].tolist(), batch["jpg"]))
    for batch in data.replay(tmp_path, augment, mix=mix).batched(6).to_device("cpu"):
        assert all(map(torch.equal, batch["jpg"], map(seen.pop, batch["__seed__"].tolist())))
    assert not seen
    other = sl.stages.Decode({"jpg": wholly_fused(v1.Compose([v1.RandomResizedCrop(24), *CLOSING]))})
    with pytest.raises(sl.ShardlineError, match="augment"):
        list(data.replay(tmp_path, other, mix=mix).batched(6))


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


@pytest.mark.parametrize(
    "decoder", [wholly_fused(ERASING), sl.image.random_resized_crop(24, flip=True)], ids=["fused", "crop"]
)
def test_stored_pixels_give_what_their_image_does(decoder):
    picture = photo("china", (61, 47))
    pixels, ppm = np.asarray(picture), saved(picture, "PPM")
    forms = [npy(pixels), npy(np.asfortranarray(pixels)), npy(pixels.transpose(2, 0, 1).copy()), ppm]
    for data in [*forms, ppm.replace(b"P6\n", b"P6\n# a comment\n", 1)]:
        assert torch.equal(decoder(data, 3), decoder(saved(picture, "PNG"), 3))
    for data in (npy(pixels)[:-1], ppm[:-1], npy(pixels.astype(np.float32))):
        with pytest.raises(sl.DataError):
            decoder(data, 3)


def test_a_config_builds_it():
    steps = [
        {"RandomResizedCrop": {"size": 24, "interpolation": "bicubic", "scale": [0.5, 1]}},
        {"RandomApply": {"transforms": [{"ColorJitter": 0.4}, "own"], "p": 0.8}},
        "ToImage",
        {"ToDtype": {"dtype": "float32", "scale": True}},
    ]
    own = v2.RandomInvert()
    crop = v2.RandomResizedCrop(24, (0.5, 1), interpolation=v2.InterpolationMode.BICUBIC)
    jitter = v2.RandomApply([v2.ColorJitter(0.4), own], 0.8)
    transform = v2.Compose([crop, jitter, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def built(value):
        config = {"dataset": "samples", "stages": [{"decode": {"jpg": {"image.fuse": value}}}]}
        return [
            sample["jpg"] for sample in sl.from_config(config, allow={"samples": SAMPLES, "own": own, "small": SMALL})
        ]

    assert all(map(torch.equal, built({"torchvision": steps}), one_by_one(transform)))
    assert all(map(torch.equal, built({"transform": "small", "truncated": True}), one_by_one(SMALL)))
    assert all(map(torch.equal, built([{"torchvision": steps}, "small"])[3], one_by_one([transform, SMALL])[3]))
    for wrong, message in [
        ({"torchvision": ["RandomResizeCrop"]}, "RandomResizedCrop"),
        ({"torchvision": [{"Resize": {"size": 3, "interpolation": "cubic"}}]}, "bicubic"),
        ({"torchvision": [{"Resize": {"sise": 3}}]}, "size"),
        ({"torchvision": ["Resize"]}, "size"),
        ({"torchvision": [{"Lambda": "os.system"}]}, "no step"),
        ({"torchvision": [{"ColorJitter": [0.4, 0.4]}]}, "one argument or several"),
        ("smal", "small"),
    ]:
        with pytest.raises(sl.UsageError, match=message):
            built(wrong)
