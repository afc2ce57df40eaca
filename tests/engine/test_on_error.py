import traceback

import pytest
from shardsets import flat, jpeg, make_shards, stop_after, write_tar

import shardline as sl


def fail_on(*bad):
    def check(sample):
        if int(sample["__key__"]) in bad:
            raise KeyError("broken on purpose")
        return sample

    return check


@pytest.fixture
def urls(tmp_path):
    return make_shards(tmp_path, [10, 10])


def test_the_error_names_shard_key_and_stage_after_the_samples_before_it(urls):
    seen = []
    with pytest.raises(sl.DataError, match=r"Map\(check\) failed on key '000013' of .*s-001\.tar: KeyError") as caught:
        for batch in sl.shards(urls).map(fail_on(13)).batched(4).parallel(2, mode="threads"):
            seen.append(batch)
    assert flat(seen) == list(range(12))
    assert 'raise KeyError("broken on purpose")' in "".join(traceback.format_exception(caught.value))


def test_the_key_is_named_even_after_to_tuple_and_shuffle(urls):
    with pytest.raises(sl.DataError, match="key '000007'"):
        list(sl.shards(urls).decode().to_tuple("cls").shuffle(5).map(lambda row: 1 / (row[0] - 7)))


def test_a_cut_jpeg_is_named(tmp_path):
    write_tar(tmp_path / "a.tar", [("good.jpg", jpeg(0)), ("cut.jpg", jpeg(1)[:-200]), ("fine.jpg", jpeg(2))])
    base, crop = sl.shards(tmp_path / "a.tar"), sl.image.center_crop(8)
    with pytest.raises(sl.DataError, match=r"key 'cut' of .*a\.tar.*'jpg'.*cut short"):
        list(base.decode(jpg=crop).batched(3).parallel(2))
    assert [batch["__key__"] for batch in base.decode(jpg=crop, on_error="skip").batched(3)] == [["good", "fine"]]


def test_skips_are_counted_whatever_the_policy(urls):
    heard = []
    for policy in ("skip", heard.append):
        pipeline = sl.shards(urls, on_error=policy).map(fail_on(0, 13))
        assert flat(pipeline) == [number for number in range(20) if number not in (0, 13)]
        assert pipeline.skipped == 2
    assert [type(error.__cause__) for error in heard] == [KeyError, KeyError]
    with pytest.warns(sl.ShardlineWarning, match="000013"):
        assert len(flat(sl.shards(urls).map(fail_on(13), on_error="warn"))) == 19
    with pytest.raises(sl.DataError, match="000013"):
        list(sl.shards(urls, on_error="skip").map(fail_on(13), on_error=lambda error: False))


@pytest.mark.parametrize("kind", [ImportError, MemoryError, NameError])
def test_faults_of_the_program_are_never_skipped(urls, kind):
    def broken(sample):
        raise kind("no data is to blame")

    with pytest.raises(kind, match="no data"):
        list(sl.shards(urls).map(broken, on_error="skip"))


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.repeat().map(lambda _: 1 / 0),
        lambda p: p.map(lambda _: 1 / 0).repeat(),
        lambda p: p.map(lambda _: 1 / 0).with_epoch(5),
        lambda p: p.resample_shards().map(lambda _: 1 / 0),
        lambda p: p.map(lambda _: 1 / 0),
    ],
)
def test_skipping_everything_is_an_error(urls, build):
    with pytest.raises(sl.ShardlineError, match=r"skipped.*ZeroDivisionError"):
        list(build(sl.shards(urls, on_error="skip")))


def test_many_skips_that_are_not_in_a_row_are_no_error():
    pipeline = sl.mock(0, 1).flat_map(lambda _: range(4000)).map(lambda n: 1 / (n % 2), on_error="skip")
    assert (len(list(pipeline)), pipeline.skipped) == (2000, 2000)


@pytest.mark.parametrize(("index", "lost"), [(True, 10), (False, 1)])
def test_a_missing_shard_is_an_error_or_counted(tmp_path, index, lost):
    urls = make_shards(tmp_path, [10, 10, 10], index=index)
    (tmp_path / "s-001.tar").unlink()
    with pytest.raises(FileNotFoundError, match=r"s-001\.tar"):
        list(sl.shards(urls))
    pipeline = sl.shards(urls, on_error="skip").shuffle(4)
    assert sorted(flat(pipeline)) == [*range(10), *range(20, 30)]
    assert pipeline.skipped == lost


@pytest.mark.parametrize("index", [True, False])
def test_a_damaged_shard_loses_only_what_is_damaged(tmp_path, index):
    (url,) = make_shards(tmp_path, [20], index=index)
    with open(url, "r+b") as file:
        file.seek(10 * 1024 + 3)
        file.write(b"!")
    with pytest.raises(sl.DataError, match=r"s-000\.tar"):
        list(sl.shards(url))
    pipeline = sl.shards(url, on_error="skip")
    kept = flat(pipeline)
    assert 10 not in kept and len(kept) >= 17 and pipeline.skipped >= 1
    for steps in range(1, len(kept)):
        pipeline.set_epoch(0)
        head, state = stop_after(pipeline, steps)
        resumed = sl.shards(url, on_error="skip")
        resumed.load_state_dict(state)
        assert flat(head) + flat(resumed) == kept


@pytest.mark.parametrize("claimed", [9, 11])
def test_a_wrong_count_is_an_error_even_when_skipping(tmp_path, claimed):
    urls = make_shards(tmp_path, [10, 10], index=False)
    with pytest.raises(sl.StaleIndexError):
        list(sl.shards(urls, counts=[10, claimed], on_error="skip").batched(19))


def test_after_a_crash_on_a_bad_sample_the_run_resumes_with_skipping_on(urls):
    pipeline, seen = sl.shards(urls).shuffle(6).map(fail_on(13)).batched(2), []
    with pytest.raises(sl.DataError):
        for batch in pipeline:
            seen.append(batch)
    resumed = sl.shards(urls, on_error="skip").shuffle(6).map(fail_on(13)).batched(2)
    resumed.load_state_dict(pipeline.state_dict())
    assert sorted(flat(seen) + flat(resumed)) == [number for number in range(20) if number != 13]
