import io

import pytest
import torch
from PIL import Image
from shardsets import flat, jpeg, make_shards, stop_after, write_tar
from torchvision.transforms import functional

import shardline as sl

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    urls = make_shards(tmp_path_factory.mktemp("device"), [24], images=True)
    return sl.shards(urls).decode(jpg=sl.image.center_crop(16)).batched(4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "channels_last"), [(None, False), (torch.bfloat16, True)])
def test_images_are_finished_on_the_device_and_the_rest_is_moved(batches, device, dtype, channels_last):
    moved = list(batches.to_device(device, normalize="imagenet", dtype=dtype, channels_last=channels_last))
    for plain, batch in zip(batches, moved, strict=True):
        expected = functional.normalize(plain["jpg"] / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        torch.testing.assert_close(batch["jpg"].cpu(), expected.to(dtype or torch.float32))
        assert batch["jpg"].is_contiguous(
            memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )
        assert batch["cls"].device.type == device and batch["cls"].tolist() == plain["cls"].tolist()
        assert batch["__key__"] == plain["__key__"]


@pytest.mark.parametrize("device", DEVICES)
def test_the_state_leaves_out_the_batch_that_is_on_its_way(batches, device):
    pipeline = batches.to_device(device)
    head, state = stop_after(pipeline, 2)
    pipeline.load_state_dict(state)
    assert head[0]["jpg"].dtype == torch.uint8 and flat(head) + flat(pipeline) == list(range(24))


def test_masks_are_left_alone_and_missing_images_are_an_error():
    batch = sl.mock((torch.full((3, 2, 2), 255, dtype=torch.uint8), torch.ones(1, 2, 2, dtype=torch.uint8)), 2).batched(
        2
    )
    ((images, masks),) = batch.to_device("cpu", normalize=((0.5,) * 3, (0.25,) * 3))
    assert images.allclose(torch.tensor(2.0)) and masks.dtype == torch.uint8
    ((images, masks),) = batch.to_device("cpu", normalize="unit", images=[0])
    assert images.allclose(torch.tensor(1.0)) and masks.dtype == torch.uint8
    with pytest.raises(sl.UsageError, match="found no images"):
        list(sl.mock(1, 2).batched(2).to_device("cpu", normalize="imagenet"))


def resaved(data, mode="RGB", kind="JPEG", orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x112] = orientation
    Image.open(io.BytesIO(data)).convert(mode).save(file, kind, exif=exif, quality=95, subsampling=0)
    return file.getvalue()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "crop",
    [sl.image.random_resized_crop(24, flip=True), sl.image.center_crop(24, resize=30), sl.image.center_crop((70, 100))],
)
def test_decoding_on_the_device_gives_the_crops_of_the_cpu(tmp_path, device, crop):
    images = [resaved(jpeg(turn, 60, 90), orientation=turn) for turn in range(1, 9)]
    images += [resaved(jpeg(9), "L"), resaved(jpeg(10), "CMYK"), resaved(jpeg(11), kind="PNG")]
    write_tar(tmp_path / "a.tar", [(f"{number}.jpg", data) for number, data in enumerate(images)])
    base = sl.shards(tmp_path / "a.tar")
    (expected,) = base.decode(jpg=crop).batched(11)
    (batch,) = base.decode(jpg=sl.image.on_device(crop)).batched(11).parallel(2).to_device(device)
    assert batch["jpg"].dtype == torch.uint8 and batch["jpg"].device.type == device
    assert (batch["jpg"].cpu().float() - expected["jpg"]).abs().mean((1, 2, 3)).max() < 1.5
