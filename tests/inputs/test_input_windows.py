import random

import numpy as np
import pytest
import torch

import shardline as sl
from shardline.testing import check

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def frames_of(lengths):
    return [{"episode": e, "x": 100 * e + t} for e, length in enumerate(lengths) for t in range(length)]


def by_hand(lengths, offsets, step=1, pad=True):
    windows = []
    for e, length in enumerate(lengths):
        fitting = [t for t in range(length) if pad or all(0 <= t + offset < length for offset in offsets)]
        for t in fitting[::step]:
            values = [100 * e + min(max(t + offset, 0), length - 1) for offset in offsets]
            windows.append((values, [not 0 <= t + offset < length for offset in offsets] if pad else []))
    return windows


def plain(window):
    return window["x"].tolist(), window["x_pad"].tolist() if "x_pad" in window else []


@pytest.mark.parametrize("seed", range(40))
def test_windows_are_those_worked_out_by_hand_on_any_ranks(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 5, 9, 40]) for _ in range(rng.randint(1, 6))]
    offsets = sorted(rng.sample(range(-5, 6), rng.randint(1, 4)))
    options, world_size = {"step": rng.choice([1, 1, 3]), "pad": rng.random() < 0.7}, rng.randint(1, 5)
    episodes = [{"x": 100 * e + np.arange(length)} for e, length in enumerate(lengths)]
    for make in (
        lambda **r: sl.dataset(episodes, **r).windows(offsets, **options),
        lambda **r: sl.dataset(frames_of(lengths), **r).windows(offsets, episode="episode", **options),
        lambda **r: sl.iterable(frames_of(lengths), **r).windows(offsets, episode="episode", **options).shuffle(4),
    ):
        got = [plain(window) for rank in range(world_size) for window in make(rank=rank, world_size=world_size)]
        assert sorted(got) == sorted(by_hand(lengths, offsets, **options))


@pytest.mark.parametrize("options", [{}, {"pad": False, "step": 2}], ids=str)
def test_episodes_that_straddle_row_groups_ranks_and_workers(tmp_path, options):
    import pyarrow.parquet

    lengths, path = [7, 1, 5, 4], tmp_path / "frames.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(frames_of(lengths)), path, row_group_size=3)
    check(
        lambda **r: sl.parquet(path, **r).windows([-1, 0, 2], episode="episode", **options).shuffle(3),
        expected=by_hand(lengths, [-1, 0, 2], **options),
        samples=lambda window: [plain(window)],
        skip=["processes"],
    )


def test_a_countable_source_stays_countable_and_is_read_once():
    loaded = []
    source = sl.dataset(frames_of([50, 50]), rank=1, world_size=4).map(lambda frame: loaded.append(frame["x"]) or frame)
    pipeline = source.windows([-2, 0], episode="episode")
    assert (len(pipeline), pipeline.keys(3)) == (25, [28])
    assert next(iter(pipeline))["x"].tolist() == [23, 25]
    assert loaded[0] == 23
    assert len(loaded) < 60


def test_each_field_has_its_own_offsets():
    sample = {"video": torch.arange(3), "action": np.arange(6).reshape(3, 2), "goal": np.zeros(5), "words": list("abc")}
    last = list(sl.dataset([sample]).windows({"video": [-1, 0], "action": 2, "words": [-2]}))[-1]
    assert torch.equal(last["video"], torch.tensor([1, 2]))
    assert (last["action"].tolist(), last["action_pad"].tolist()) == ([[4, 5], [4, 5]], [False, True])
    assert (last["words"], last["__frame__"], last["goal"].shape) == (["a"], 2, (5,))


def test_frames_stack_by_their_kind():
    frames = [{"e": np.int64(0), "image": torch.full((2,), t), "state": [t, 0.5], "note": str(t)} for t in range(2)]
    window = next(iter(sl.dataset(frames).windows(2, episode="e")))
    assert torch.equal(window["image"], torch.tensor([[0, 0], [1, 1]]))
    assert (window["state"].tolist(), window["note"]) == ([[0, 0.5], [1, 0.5]], ["0", "1"])


FRAMES = frames_of([2, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.dataset(FRAMES).windows(0), "number of frames"),
        (lambda: sl.dataset(FRAMES).windows([0.5]), "whole numbers"),
        (lambda: sl.dataset(FRAMES).windows(2), "episode="),
        (lambda: sl.dataset([{"a": np.zeros(2), "b": np.zeros(3)}]).windows(2), "different numbers of frames"),
        (lambda: sl.dataset(FRAMES).windows(2, episode="run"), "'run', which item 0 lacks"),
        (lambda: sl.dataset(FRAMES * 2).windows(2, episode="episode"), "Episode 0 comes again at item 4"),
        (lambda: sl.concat([sl.dataset(FRAMES, shuffle=True)]).windows(2, episode="episode"), "stored order"),
        (lambda: sl.dataset(FRAMES, weights=[1] * 4).windows(2, episode="episode"), "stored order"),
        (lambda: sl.iterable(FRAMES).shuffle(2).windows(2, episode="episode"), "stored order"),
        (lambda: sl.generate(lambda: FRAMES, live=True, lanes=2).windows(2, episode="episode"), "live"),
    ],
)
def test_misuse(make, message):
    with pytest.raises(sl.ShardlineError, match=message):
        list(make())


def test_stages_that_could_join_two_episodes_are_refused():
    frames = sl.dataset([{"run": 0, "state": number} for number in range(3)])
    for joined in (frames.repeat(2), frames.with_epoch(5), sl.mix([frames, frames]), sl.interleave([frames, frames])):
        with pytest.raises(sl.UsageError, match="Put it after windows"):
            list(joined.windows(2, episode="run"))
