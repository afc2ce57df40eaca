"""Masks, boxes and keypoints follow their image, and the crop says which part of it is shown."""

import json

import numpy as np
import pytest
import torch
from photos import photo, saved
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import shardline as sl

WIDTH, HEIGHT, BOX = 120, 90, [40, 30, 70, 64]
NEAREST = v2.InterpolationMode.NEAREST_EXACT


def scene():
    """A white box on black, as an image, a palette mask, a box and a point."""
    classes = np.zeros((HEIGHT, WIDTH), np.uint8)
    classes[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 7
    mask = Image.fromarray(classes)
    mask.putpalette([9, 200, 30] * 256)
    notes = json.dumps({"boxes": [BOX], "points": [[55, 47, 2], [1, 1, 2]]}).encode()
    return {"png": saved(Image.fromarray(classes // 7 * 255), "PNG"), "seg.png": saved(mask, "PNG"), "json": notes}


def moved(transform, sample, count=1, **names):
    return list(sl.dataset([sample] * count).decode(png=sl.image.fuse(transform, **names)))


RANDOM = {
    "crop": [v2.RandomResizedCrop((64, 80), (0.5, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
    "padding": [v2.Resize(70), v2.RandomCrop(100, (3, 9), pad_if_needed=True)],
    "affine": [v2.RandomAffine(40, (0.1, 0.1), (0.8, 1.1), 10), v2.CenterCrop(110)],
    "expand": [v2.RandomRotation(90, expand=True), v2.Resize((90, 90))],
}


@pytest.mark.parametrize("name", RANDOM)
def test_they_stay_on_what_they_mark(name):
    names = {"masks": "seg.png", "boxes": "json/boxes", "keypoints": "json/points"}
    for sample in moved(v2.Compose(RANDOM[name]), scene(), 25, **names):
        white, mask = sample["png"][0] > 127, sample["seg.png"]
        assert type(mask) is tv_tensors.Mask and mask.unique().tolist() == [0, 7]
        assert ((mask[0] == 7) != white).sum() < 0.06 * white.sum()
        rows, columns = white.nonzero().T
        around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (sample["json"]["boxes"][0] - around).abs().max() < 2.5
        (x, y, seen), corner = sample["json"]["points"].tolist()
        assert seen == 2 and white[int(y), int(x)]
        if not (0 <= corner[0] <= white.shape[1] and 0 <= corner[1] <= white.shape[0]):
            assert corner[2] == 0


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH"])
def test_they_equal_torchvisions(box_format):
    padding = {"fill": {tv_tensors.Mask: 255, "others": (1, 2, 3)}}
    steps = [v2.Resize((45, 80)), v2.Pad((1, 2, 3, 4), **padding), v2.RandomHorizontalFlip(1), v2.CenterCrop((49, 60))]
    classes = torch.randint(9, (HEIGHT, WIDTH), generator=torch.Generator().manual_seed(0))
    boxes = tv_tensors.BoundingBoxes([[30.0, 24, 50, 44]], format=box_format, canvas_size=(HEIGHT, WIDTH))
    (ours,) = moved(v2.Compose(steps), {"png": scene()["png"], "m": classes, "b": boxes}, masks="m", boxes="b")
    picture = photo("coffee", (WIDTH, HEIGHT))
    theirs = v2.Compose(steps)(picture, boxes)[1]
    assert torch.allclose(ours["b"], theirs, atol=1e-4)
    assert (ours["b"].format, ours["b"].canvas_size) == (theirs.format, (49, 60))
    resized = torch.nn.functional.interpolate(classes[None, None].float(), (45, 80), mode="nearest-exact")[0, 0]
    assert torch.equal(ours["m"], v2.Compose(steps[1:])(picture, tv_tensors.Mask(resized.long()))[1])


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_a_mask_is_padded_as_its_image_is(mode):
    data = saved(photo("coffee", (WIDTH, HEIGHT)), "PNG")
    (sample,) = moved(v2.Pad((1, 20, 9, 4), padding_mode=mode), {"png": data, "m": data}, masks="m")
    assert torch.equal(sample["m"], sample["png"])


def test_the_crop_says_what_is_shown():
    picture = photo("coffee", (WIDTH, HEIGHT))
    transform = v2.Compose([v2.Resize(45), v2.RandomCrop((32, 40)), v2.RandomHorizontalFlip()])
    samples = moved(transform, {"png": saved(picture, "PNG")}, 20, crop="crop")
    resized = v2.functional.pil_to_tensor(v2.Resize(45)(picture)).float()
    for sample in samples:
        crop, (top, left) = sample["crop"], sample["crop"]["top_left"]
        shown = (resized.flip(2) if crop["flipped"] else resized)[:, top : top + 32, left : left + 40]
        assert (shown - sample["png"]).abs().mean() < 1
        unflipped = 20 - left if crop["flipped"] else left
        assert crop["box"].tolist() == [2 * unflipped, 2 * top, 2 * unflipped + 80, 2 * top + 64]
        assert (crop["original_size"].tolist(), crop["size"].tolist()) == ([HEIGHT, WIDTH], [32, 40])
    assert {sample["crop"]["flipped"] for sample in samples} == {False, True}


def test_each_view_has_its_own_and_they_are_batched():
    views = [v2.RandomResizedCrop(side, (0.6, 1), interpolation=NEAREST) for side in (32, 20)]
    fused = sl.image.fuse(views, masks="seg.png", crop="crop")
    batch = next(iter(sl.dataset([scene()] * 8).decode(png=fused).batched(8).parallel(2)))
    for images, masks, crop in zip(batch["png"], batch["seg.png"], batch["crop"], strict=True):
        assert ((images[:, :1] > 0) != (masks > 0)).float().mean() < 0.01 and crop["top_left"].shape == (8, 2)


def test_a_dataset_in_memory_is_left_as_it_was():
    sample = {"png": scene()["png"], "notes": {"boxes": [BOX]}}
    moved(v2.Resize(9), sample, boxes="notes/boxes")
    assert sample["notes"] == {"boxes": [BOX]}


@pytest.mark.parametrize(
    ("field", "message"),
    [({}, "no field 'm'"), ({"m": np.zeros((WIDTH, HEIGHT))}, r"shape \(120, 90\)"), ({"m": "road"}, "cannot follow")],
)
def test_a_mask_that_does_not_fit_is_an_error(field, message):
    with pytest.raises(sl.DataError, match=message):
        moved(v2.Resize(9), {"png": scene()["png"], **field}, masks="m")


def test_nothing_follows_through_an_unknown_step():
    with pytest.raises(sl.UsageError, match="cannot follow the image through RandomPerspective"):
        sl.image.fuse(v2.Compose([v2.Resize(9), v2.RandomPerspective()]), masks="m")


def test_a_dtype_for_each_type():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    (sample,) = moved(
        v2.Compose([v2.ToImage(), v2.Resize(9), v2.ToDtype(dtypes, scale=True)]), scene(), masks="seg.png"
    )
    assert (sample["png"].dtype, sample["png"].max(), sample["seg.png"].dtype) == (torch.float32, 1, torch.int64)


def test_boxes_in_a_list_of_objects():
    sample = {"png": scene()["png"], "objects": [{"bbox": [20, 10, 40, 30], "kind": 3}]}
    (sample,) = moved(v2.Resize(45), sample, boxes="objects/bbox", box_format="xywh")
    assert [(each["bbox"].tolist(), each["kind"]) for each in sample["objects"]] == [([10, 5, 20, 15], 3)]


@pytest.mark.parametrize("box", [[100, 160, 280, 250], [50, 50, 10, 10]])
def test_boxes_of_another_size_or_format_are_noticed(box):
    with pytest.warns(sl.ShardlineWarning, match="Check box_format"):
        moved(v2.Resize(9), {"png": scene()["png"], "b": [box]}, boxes="b")


def test_mixing_refuses_to_leave_a_mask_behind():
    batches = sl.dataset([scene() | {"cls": 1}] * 2).decode(png=sl.image.fuse(v2.Resize(9), masks="seg.png")).batched(2)
    with pytest.raises(sl.UsageError, match="no longer fit"):
        list(batches.to_device("cpu", mix=sl.distill.Mixup(label="cls", image="png")))
