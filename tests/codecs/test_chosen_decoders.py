"""Decoders that the user names for a field, or calls in a function."""

import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shardsets import jpeg

import shardline as sl
from shardline.sources.codecs.decoder import Decoder

CROP = sl.image.random_resized_crop(8)


class Draw(Decoder):
    """Gives its seed."""

    def decode(self, data, seed, limits):
        return seed


draw = Draw()
SAMPLES = sl.dataset([{"image": b"image %d" % n, "mask": b"mask %d" % n} for n in range(6)])


def pair(sample):
    return draw(sample["image"]), draw(sample["mask"])


def test_each_call_on_a_field_is_a_new_draw_and_fields_share_their_nth():
    draws = list(SAMPLES.map(lambda sample: (*pair(sample), *pair(sample))))
    assert all(first == mask and second == again for first, mask, second, again in draws)
    assert len({seed for row in draws for seed in row}) == 12


def test_the_first_draw_is_that_of_the_fields_beside_it():
    for sample in SAMPLES.decode(image=lambda data: [draw(data), draw(data), draw(data, seed=7)], mask=draw):
        assert sample["image"][0] == sample["mask"] != sample["image"][1] and sample["image"][2] == 7


def test_fields_are_told_apart_by_place_and_other_bytes_by_content():
    data = b"the same bytes"
    ((image, mask),) = sl.dataset([{"image": data, "mask": bytes(bytearray(data))}]).map(pair)
    ((first, second),) = sl.mock(0, 1).map(lambda _: [draw(bytes(bytearray(data))) for _ in range(2)])
    assert image == mask and first != second


class Window(sl.stages.WindowStage):
    window = 3

    def run(self, items):
        return map(pair, items)


@pytest.mark.parametrize(
    "pipeline",
    [
        SAMPLES.batched(3).flat_map(lambda batch: zip(*([*map(draw, batch[name])] for name in ("image", "mask")))),
        SAMPLES.batched(3, collate=lambda samples: [*map(pair, samples)]).unbatched(),
        SAMPLES.compose(Window()),
        SAMPLES.compose(lambda samples: map(pair, samples)),
        SAMPLES.map(lambda sample: sample | {"input_ids": [1]})
        .pack(3, whole=True)
        .flat_map(lambda block: map(pair, block["samples"])),
    ],
)
def test_each_sample_has_its_own_draw_where_a_function_gets_many(pipeline):
    images, masks = zip(*pipeline)
    assert images == masks and len(set(images)) == 6


def test_two_crops_differ_and_are_the_same_in_a_pool():
    views = sl.mock(jpeg(0, 60, 90), 8).map(lambda data: (sl.image.tensor()(data), CROP(data), CROP(data)))
    for (_, first, second), (_, *pooled) in zip(views, views.parallel(2, mode="threads"), strict=True):
        assert not first.equal(second) and first.equal(pooled[0]) and second.equal(pooled[1])


def test_a_random_decoder_outside_a_pipeline_asks_for_a_seed():
    with pytest.warns(sl.ShardlineWarning, match="Pass seed="):
        assert CROP(jpeg(0)).equal(CROP(jpeg(0), seed=0))


def test_the_hubs_columns_of_files_are_decoded(tmp_path):
    file = {"bytes": jpeg(0, 60, 90), "path": "a.jpg"}
    pq.write_table(pa.table({"image": [file, None], "images": [[file, None], []]}), tmp_path / "a.parquet")
    full, empty = sl.parquet(tmp_path / "a.parquet").decode(image=CROP, images=CROP)
    assert full["image"].shape == (3, 8, 8) and full["images"][0].equal(full["image"]) and full["images"][1] is None
    assert CROP(file, seed=1).equal(CROP(file["bytes"], seed=1))
    assert (empty["image"], empty["images"]) == (None, [])
    assert next(iter(sl.parquet(tmp_path / "a.parquet").decode()))["image"] == file
    assert next(iter(sl.mock({"a": bytearray(b"12")}, 1).decode(a=len))) == {"a": 2}


def test_a_named_decoder_that_cannot_apply_is_an_error():
    with pytest.raises(sl.UsageError, match="'image', but that field holds str"):
        list(sl.mock({"image": "a.jpg"}, 1).decode(image=CROP, on_error="skip"))
    with pytest.raises(sl.DataError, match=r"only the path 'a\.jpg'"):
        list(sl.mock({"image": {"bytes": None, "path": "a.jpg"}}, 1).decode(image=CROP))


def test_a_decoder_under_the_wrong_name_is_reported():
    for field in ("png", "picture"):
        with pytest.warns(sl.ShardlineWarning, match=f"decoders for \\['jpg'\\].*{field}"):
            list(sl.mock({field: jpeg(0)}, 1).decode(jpg=CROP))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(sl.dataset([{"txt": b"text alone"}, {"caml.jpeg": jpeg(0), "png": jpeg(0), "bin": b""}]).decode(jpg=CROP))
        assert next(iter(sl.mock({"__key__": "", "caml.jpg": jpeg(0)}, 1).decode({"camL.jpg": CROP})))[
            "caml.jpg"
        ].shape == (3, 8, 8)


def test_fields_that_were_not_named_in_full_may_hold_anything():
    sample = {"image": b"12", "source.image": "a camera", "Image": "a title", "seg.image": ["decoded"]}
    assert list(sl.mock(sample, 1).decode(image=len)) == [sample | {"image": 2}]


def test_a_samples_objects_and_its_fields_of_one_file_share_its_draw():
    sample = {"image": b"image", "objects": [{"mask": b"one"}, {"mask": b"two"}]}
    (draws,) = sl.mock(sample, 1).map(lambda s: {draw(s["image"]), *(draw(each["mask"]) for each in s["objects"])})
    (both,) = sl.mock(sample, 1).rename(input="image", target="image").map_dict(input=draw, target=draw)
    assert len(draws) == 1 and both["input"] == both["target"]


def test_bytes_that_belong_to_no_sample_of_a_batch_are_reported():
    with pytest.warns(sl.ShardlineWarning, match="cannot tell which sample"):
        list(sl.mock({"jpg": jpeg(0)}, 2).batched(2).map(lambda batch: [CROP(data + b"\0") for data in batch["jpg"]]))


def test_a_kept_copy_and_a_list_of_the_users_own_do_not_make_draws_equal():
    ((first, second),) = sl.mock(dict.fromkeys("ab", b"one"), 1).map(lambda s: (draw(s["a"]), draw(s["a"])))
    (rows,) = SAMPLES.compose(lambda samples: [list(samples)]).map(lambda samples: set(map(pair, samples)))
    assert first != second and len(rows) == 6
