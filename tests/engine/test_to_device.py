import contextlib
import dataclasses
import io
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from PIL import Image
from shardsets import flat, jpeg, make_shards, stop_after, write_tar
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors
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


def pixels(*shape):
    return torch.full(shape, 255, dtype=torch.uint8)


def moved(*batches, device="cpu", **options):
    return list(sl.dataset(list(batches)).to_device(device, **options))


@pytest.mark.parametrize("mode", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_torchvisions_types_survive_the_collate_and_decide(mode):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(4, 4))
    sample = {"a": tv_tensors.Image(pixels(3, 4, 4)), "b": tv_tensors.Mask(pixels(3, 4, 4)), "boxes": boxes}
    batches = sl.mock(sample, 2).map(dict).batched(2).parallel(1, mode=mode)
    (batch,) = batches.to_device("cpu", normalize="unit")
    assert [type(batch[name]) for name in sample] == [type(value) for value in sample.values()]
    assert (batch["a"].max(), batch["b"].max(), batch["boxes"].canvas_size) == (1, 255, (4, 4))
    assert [type(each["b"]) for each in batches.unbatched()] == [tv_tensors.Mask] * 2
    (nested,) = moved({"both": {"a": pixels(2, 3, 4, 4), "b": batch["b"]}}, normalize="unit", images=["both"])
    assert (nested["both"]["a"].max(), nested["both"]["b"].max()) == (1, 255)
    with pytest.raises(sl.UsageError, match="figures for 3 channels"):
        moved({"a": tv_tensors.Image(pixels(2, 1, 4, 4))}, normalize="imagenet", images=["a"])


def test_untyped_masks_are_known_by_name_or_refused_when_their_count_varies():
    (batch,) = moved({name: pixels(2, 3, 4, 4) for name in ("masked_image", "gt_masks", "mask.png")}, normalize="unit")
    assert [value.max() for value in batch.values()] == [1, 255, 255]
    (columns,) = moved([pixels(3, 3, 4, 4), pixels(3, 4, 4)], normalize="unit")
    assert [column.max() for column in columns] == [1, 255]
    with pytest.raises(sl.UsageError, match=r"cannot tell whether batch\[1\] holds images"):
        moved(*[(pixels(2, 3, 4, 4), pixels(2, count, 4, 4)) for count in (3, 5)], normalize="imagenet")
    with pytest.raises(sl.UsageError, match="named by images="), pytest.warns(sl.ShardlineWarning):
        moved(([pixels(3, 4, 4)] * 2, [pixels(3, 4, 4), pixels(5, 4, 4)]), normalize="imagenet")


def test_views_and_images_of_any_size_in_lists_are_finished():
    (batch,) = sl.mock({"local": [pixels(3, 2, 2)] * 3}, 2).batched(2).to_device("cpu", normalize="unit")
    assert [[view.max() for view in views] for views in batch["local"]] == [[1] * 3] * 2
    ((first, missing, second),) = moved([pixels(3, 2, 2), None, pixels(3, 5, 4)], normalize="unit")
    assert (first.max(), missing, second.max()) == (1, None, 1)


@pytest.mark.parametrize("images", [None, ["pixels"]])
def test_a_batch_may_have_none_for_its_images(images):
    text = torch.zeros(2, 2, 2, 2)
    batches = [{"pixels": None}, {"pixels": pixels(2, 3, 2, 2)}, {"pixels": [None, None], "text": text}]
    assert moved(*batches, normalize="clip", images=images)[2]["pixels"] == [None, None]
    with pytest.raises(sl.UsageError, match=r"no images|for uint8"):
        moved({"pixels": torch.zeros(2, 3, 2, 2), "note": None}, normalize="clip", images=images)
    with pytest.raises(sl.UsageError, match="no images"):
        moved({"unbatched": pixels(3, 2, 2), "note": None}, normalize="clip")


def test_a_name_that_leads_to_no_image_is_reported():
    with pytest.warns(sl.ShardlineWarning, match="no image under 'rihgt'"):
        moved({"left": pixels(1, 3, 2, 2), "right": pixels(1, 3, 2, 2)}, images=["left", "rihgt"])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_container_and_array_moves(device):
    x, numbers = torch.ones(2), np.arange(6.0).reshape(2, 3)
    objects = [Frozen(x), Plain(x), SimpleNamespace(x=x), namedtuple("Pair", "x")(x)]
    mappings = [OrderedDict(x=x), UserDict(x=x), defaultdict(list, x=x)]
    arrays = [numbers[::-1], numbers.astype(">i4"), numbers * 1j, np.broadcast_to(numbers, (2, 2, 3))]
    batch = {"objects": objects, "mappings": mappings, "arrays": arrays, "queue": deque([x])}
    batch |= {"packed": pack_sequence([x, x]), "sparse": x.to_sparse(), "scipy": scipy.sparse.eye(2).tocsr()}
    (after,) = moved(batch, device=device)
    tensors = [each.x for each in after["objects"]] + [each["x"] for each in after["mappings"]] + after["arrays"]
    tensors += [after["queue"][0], after["packed"].data, after["sparse"]]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert [*map(type, after["objects"] + after["mappings"])] == [*map(type, objects + mappings)]
    assert after["packed"].batch_sizes.is_cpu and after["scipy"] is batch["scipy"]
    assert all(each.x is x for each in objects) and all(each["x"] is x for each in mappings)
    assert [each.tolist() for each in moved(arrays)[0]] == [each.tolist() for each in arrays]


def test_mps_gets_no_doubles(monkeypatch):
    real = torch.Tensor.to

    def to(tensor, target):
        assert target != torch.device("mps") or tensor.dtype not in (torch.float64, torch.complex128)
        return tensor if target == torch.device("mps") else real(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", to)
    (batch,) = sl.mock((0.5, 1, np.array(1j)), 2).batched(2).to_device("mps")
    assert [column.dtype for column in batch] == [torch.float32, torch.int64, torch.complex64]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_only_ordinary_tensors_use_the_side_stream(monkeypatch):
    """CUDA's streams are stood in for, and the device is the CPU."""
    callers, side, now, copies, recorded = mock.Mock(), mock.Mock(), [], [], []

    @contextlib.contextmanager
    def stream(chosen):
        now.append(chosen)
        yield
        now.pop()

    fakes = {"Stream": lambda _: side, "current_stream": lambda _: now[-1] if now else callers, "stream": stream}
    for name, fake in (fakes | {"is_available": lambda: True, "current_device": lambda: 0}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: copies.append(now[-1]) or tensor)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, to: recorded.append((id(tensor), to)))
    dense = torch.ones(2)
    moved((dense, dense.to_sparse(), torch.nested.nested_tensor([dense])), device="cuda")
    assert copies == [side, callers, callers] and recorded == [(id(dense), callers)]
    callers.wait_event.assert_called_once_with(side.record_event())


def test_a_list_beside_the_images_is_left_alone_with_a_warning():
    batch = {"image": pixels(2, 3, 4, 4), "seg": [pixels(3, 4, 4), pixels(5, 4, 4)], "map": [pixels(1, 4, 4)] * 2}
    batch |= {"target": {"image": pixels(2, 3, 4, 4)}}
    with pytest.warns(sl.ShardlineWarning, match=r"does not normalise batch\['seg'\]") as seen:
        (after,) = moved(batch, normalize="unit")
    assert [each.max() for each in (after["image"], *after["seg"], *after["map"])] == [1] + [255] * 4 and len(seen) == 1
    assert moved(batch, normalize="unit", images=["image"])[0]["target"]["image"].max() == 255


def test_batches_that_move_in_place_or_have_their_keys_as_attributes():
    class InPlace(Plain):
        def to(self, device):
            self.x = self.x.to(device)

    kinds = [type("Attributes", (dict,), {"__getattr__": get}) for get in (dict.get, dict.__getitem__)]
    batches = [InPlace(torch.ones(1)), *(kind(x=torch.ones(1)) for kind in kinds)]
    assert all(after.x.is_meta and before.x.is_cpu for after, before in zip(moved(*batches, device="meta"), batches))
