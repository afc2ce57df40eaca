"""A step, a subclass or an option that `fuse` does not know runs as it is."""

import pytest
import torch
from fusing_kit import explained, mean_error, original, wholly_fused
from photos import photo, saved
from PIL import ImageFilter
from torchvision import transforms as v1
from torchvision.transforms import v2

import shardline as sl

DATA = saved(photo("coffee", (90, 70)), "PNG")


def edges(picture):
    return picture.filter(ImageFilter.FIND_EDGES)


class Upside(v1.CenterCrop):
    def forward(self, picture):
        return super().forward(picture).rotate(180)


def with_option():
    step = v1.CenterCrop(20)
    step.jitter = 3
    return step


def with_hook():
    step = v2.CenterCrop(20)
    step.register_forward_hook(lambda module, given, result: result.rotate(90))
    return step


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (edges, r"edges \(it is not known"),
        (v1.Lambda(edges), "Lambda"),
        (Upside(20), "Upside .it is a subclass of CenterCrop"),
        (with_option(), "its option jitter is not known"),
        (with_hook(), "it has hooks"),
        (v1.Resize(20, v1.InterpolationMode.LANCZOS), "it interpolates by LANCZOS"),
        (v1.RandomApply([v1.Lambda(edges)], 1), "it holds Lambda"),
        (lambda picture: picture.convert("L"), "lambda"),
    ],
)
def test_it_runs_as_it_is_and_one_warning_names_it(step, reason):
    transform = v1.Compose([v1.CenterCrop(40), step, v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(0.5, 0.3)])
    with pytest.warns(sl.ShardlineWarning, match=reason) as caught:
        fused = sl.image.fuse([transform, transform])
    assert len(caught) == 1
    assert all(mean_error(view, original(transform, DATA)) < 1e-6 for view in fused(DATA, 0))


@pytest.mark.filterwarnings("ignore:These steps")
def test_it_gets_the_cropped_image_in_the_type_that_it_would_have_got():
    seen = []

    def note(value):
        seen.append((type(value).__name__, tuple(value.shape if torch.is_tensor(value) else value.size)))
        return value

    sl.image.fuse(v2.Compose([v2.RandomResizedCrop((8, 12)), note, v2.ToImage(), note]))(DATA, 0)
    assert seen == [("Image", (12, 8)), ("Image", (3, 8, 12))]


@pytest.mark.filterwarnings("ignore:These steps")
@pytest.mark.parametrize("workers", [0, 2])
def test_its_randomness_follows_the_sample(workers):
    fused = sl.image.fuse(v1.Compose([v1.CenterCrop(24), v1.RandomPerspective(p=1)]))
    pipeline = sl.dataset([{"png": DATA}] * 6).decode(png=fused).to_tuple("png").batched(3)
    first, again = (torch.cat([batch[0] for batch in each]) for each in (pipeline.parallel(workers), pipeline))
    assert torch.equal(first, again) and len(first.flatten(1).unique(dim=0)) == 6


@pytest.mark.filterwarnings("ignore:These steps")
def test_explain_shows_which_is_which():
    def plan(*steps):
        fused = sl.image.fuse(v1.Compose([v1.RandomResizedCrop(8), *steps]))
        return explained(sl.dataset([{"png": DATA}]).decode(png=fused).batched(1).parallel(2))

    assert "png: RandomResizedCrop native" in plan() and "2 threads" in plan()
    assert "png: edges as it is: it is not known" in plan(edges) and "2 processes" in plan(edges)


@pytest.mark.parametrize("wrong", [None, [], "crop", v1.ToTensor, sl.image.tensor()])
def test_what_is_no_transform_is_refused(wrong):
    with pytest.raises(sl.UsageError, match="fuse takes a transform"):
        sl.image.fuse(wrong)


def test_a_decoded_image_is_refused():
    with pytest.raises(sl.UsageError, match="takes a file's bytes"):
        wholly_fused(v1.Resize(8))(photo(), 0)


def test_an_image_that_is_too_small_is_an_error_as_in_the_original():
    with pytest.raises(sl.DataError, match="90 x 70 image is too small"):
        wholly_fused(v1.RandomCrop(80))(DATA, 0)


@pytest.mark.filterwarnings("ignore:These steps")
def test_its_draw_is_shared_by_fields_and_not_by_views():
    transform = v1.Compose([v1.RandomCrop(20), v1.RandomPerspective(p=1)])
    state, fused = torch.get_rng_state(), sl.image.fuse(transform)
    (sample,) = sl.dataset([{"a.png": DATA, "b.png": DATA}]).decode(png=fused)
    assert torch.equal(sample["a.png"], sample["b.png"]) and torch.equal(fused(DATA, 3), fused(DATA, 3))
    assert not torch.equal(*sl.image.fuse([v1.RandomPerspective(p=1)] * 2)(DATA, 3))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:These steps")
@pytest.mark.parametrize(
    "steps",
    [
        [v2.functional.pil_to_tensor, v2.CenterCrop(32), torch.clone, v2.ToDtype(torch.float32, scale=True)],
        [v1.Lambda(v1.functional.to_tensor), v1.CenterCrop(32), v1.Normalize(0.5, 0.5)],
        [v2.FiveCrop(20), v2.Resize(9), lambda crops: crops[3]],
        [edges, v2.CenterCrop(32), edges, v2.RandomInvert(1)],
    ],
)
def test_what_it_gives_goes_on_as_it_is(steps):
    transform = v2.Compose(steps)
    assert mean_error(sl.image.fuse(transform)(DATA, 0), original(transform, DATA)) < 1e-6


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_on_threads_several_images_are_refused_since_they_could_not_share_its_draw():
    def on_threads(sample):
        return list(sl.dataset([sample]).decode(png=sl.image.fuse(v1.RandomPerspective())).parallel(2, mode="threads"))

    assert len(on_threads({"png": DATA})) == 1
    for sample in ({"a.png": DATA, "b.png": DATA}, {"png": [DATA, DATA]}):
        with pytest.raises(sl.UsageError, match="draw differently"):
            on_threads(sample)
