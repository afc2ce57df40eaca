"""`pack` and `reshard` store images as pixels."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from tool_kit import read_back, run, write_files

import shardline as sl
from shardline.sources.image.encoding import encode_image

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


def saved(kind, mode="RGB", orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).convert(mode).save(out := io.BytesIO(), kind, exif=exif)
    return out.getvalue()


FILES = {"a.jpg": saved("JPEG", orientation=6), "b.png": saved("PNG", "P"), "c.JPEG": saved("JPEG", "L")}


@pytest.mark.parametrize("kind", ["npy", "ppm"])
def test_they_hold_what_the_files_decode_to(tmp_path, capsys, kind):
    write_files(tmp_path / "in", FILES | {f"{stem}.seg.png": saved("PNG", "P") for stem in "abc"})
    common = [tmp_path / "in", "--compound", "seg.png", "--no-shuffle", "-j", 1]
    assert run(capsys, "pack", common[0], tmp_path / "packed", *common[1:], "--pixels", kind)[0] == 0
    assert run(capsys, "pack", common[0], tmp_path / "plain", *common[1:])[0] == 0
    assert run(capsys, "reshard", tmp_path / "plain", tmp_path / "again", "--pixels", kind, "-j", 1)[0] == 0
    samples = read_back(tmp_path / "packed")
    assert samples == read_back(tmp_path / "again")
    for sample, data in zip(samples, FILES.values(), strict=True):
        assert sample.keys() == {"__key__", kind, "seg.png"} and sample["seg.png"] == saved("PNG", "P")
        stored = np.load(io.BytesIO(sample[kind])) if kind == "npy" else np.array(Image.open(io.BytesIO(sample[kind])))
        assert torch.equal(torch.from_numpy(stored).permute(2, 0, 1), sl.image.tensor()(data))


def test_they_shrink_with_their_masks(tmp_path):
    write_files(tmp_path / "in", {"a.jpg": saved("JPEG"), "a.png": saved("PNG", "P")})
    with pytest.raises(sl.UsageError, match=r"would both become 'npy'.*pixel_fields"):
        sl.tools.pack(tmp_path / "in", tmp_path / "refused", pixels="npy", workers=1)
    sl.tools.pack(tmp_path / "in", tmp_path / "out", pixels="npy", pixel_fields=["jpg"], max_side=20, workers=1)
    (sample,) = read_back(tmp_path / "out")
    assert np.load(io.BytesIO(sample["npy"])).shape == (15, 20, 3) and sl.image.size(sample["png"]) == (20, 15)


def test_what_does_not_decode_is_kept_and_named(tmp_path):
    write_files(tmp_path / "in", {"a.jpg": b"<html>"})
    with pytest.warns(sl.ShardlineWarning, match="a.jpg cannot be decoded"):
        sl.tools.pack(tmp_path / "in", tmp_path / "out", pixels="ppm", workers=1)
    assert read_back(tmp_path / "out") == [{"__key__": "a", "ppm": b"<html>"}]


def test_a_field_that_is_not_there_is_noticed(tmp_path):
    write_files(tmp_path / "in", FILES)
    with pytest.warns(sl.ShardlineWarning, match="none of the pixel_fields"):
        sl.tools.pack(tmp_path / "in", tmp_path / "out", pixels="ppm", pixel_fields="jpg", workers=1)


@pytest.mark.parametrize(("kind", "dtype"), [("png", np.uint8), ("png", np.uint16), ("tiff", np.int32)])
def test_a_shrunk_mask_has_no_new_classes(tmp_path, kind, dtype):
    classes = np.kron(np.array([[0, 7], [15, 0]], dtype), np.ones((15, 20), dtype))
    write_files(tmp_path / "in", {"a.jpg": saved("JPEG"), f"a.{kind}": encode_image(classes, kind)})
    with pytest.warns(sl.ShardlineWarning, match="may hold masks"):
        sl.tools.pack(tmp_path / "in", tmp_path / "guessed", max_side=13, workers=1)
    sl.tools.pack(tmp_path / "in", tmp_path / "out", max_side=13, mask_fields=kind, workers=1)
    mask = sl.image.tensor(None)(read_back(tmp_path / "out")[0][kind]).numpy()
    assert mask.shape == (1, 10, 13) and np.unique(mask).tolist() == [0, 7, 15]


def test_a_mask_is_known_by_its_name_and_a_drawing_is_still_interpolated(tmp_path):
    lines = encode_image(np.tile(np.uint8([[0], [255], [255], [255]]), (20, 80)), "png")
    write_files(tmp_path / "in", {"a.png": lines, "a.seg.png": lines})
    sl.tools.pack(tmp_path / "in", tmp_path / "out", compound="seg.png", max_side=20, workers=1)
    drawing, mask = (sl.image.tensor(None)(read_back(tmp_path / "out")[0][name]) for name in ("png", "seg.png"))
    assert abs(drawing.float().mean() - 191) < 3 and set(mask.unique().tolist()) <= {0, 255}


def test_an_image_is_not_shrunk_from_under_its_boxes(tmp_path):
    def packed(name, box, max_side):
        write_files(tmp_path / name, {"a.jpg": saved("JPEG"), "a.json": f'{{"id": 9, "objects": [{{"bbox": {box}}}]}}'})
        return sl.tools.pack(tmp_path / name, tmp_path / f"{name}-out", max_side=max_side, workers=1).samples

    assert packed("fractions", [0.1, 0.2, 0.5, 1], 20) == packed("fits", [4, 4, 30, 20], 40) == 1
    with pytest.raises(sl.UsageError, match="'a' has 'bbox' in pixels"):
        packed("pixels", [4, 4, 30, 20], 20)
