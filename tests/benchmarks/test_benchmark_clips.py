"""The benchmarks of long files: their data is what they say, their yardsticks are right, and wrong clips fail."""

import random
import struct
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

sys.path.append(str(Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks.data import recordings
from benchmarks.data.recordings import FPS, GROUP, Group, Layout
from benchmarks.data.utterances import RATE
from benchmarks.harness import clips
from benchmarks.harness.checks import WrongOutput
from benchmarks.suites import clip_bytes, episodes


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    recordings.write_piece(folder / "piece.mp4", 2)
    recordings.write_looped(folder / "file.mp4", folder / "piece.mp4", 6)
    return folder / "file.mp4"


@pytest.fixture(scope="module")
def flac(tmp_path_factory):
    recordings.write_flac(path := tmp_path_factory.mktemp("flac") / "file.flac", 25)
    return path


def test_only_the_groups_that_a_span_overlaps_are_needed_and_each_once():
    layout = Layout(1000, [Group(0, 2, 0, 1), Group(2, 4, 1, 10), Group(4, 6, 11, 100)])
    assert layout.needed([(2, 4)]) == 1010
    assert layout.needed([(1.9, 2.1), (2.5, 2.6)]) == 1011
    assert layout.needed([(0, 0.1), (5.9, 6)]) == 1101


@pytest.mark.slow
def test_a_looped_video_has_b_frames_even_times_and_the_header_that_its_boxes_tell(video):
    with av.open(str(video)) as file:
        times, kinds = zip(*((frame.time, frame.pict_type) for frame in file.decode(video=0)))
    assert times == pytest.approx(np.arange(6 * FPS) / FPS)
    assert av.video.frame.PictureType.B in kinds
    layout = recordings.layout(video)
    assert [(group.start, group.end) for group in layout.groups] == [(0, 2), (2, 4), (4, 6)]
    assert layout.header == video.read_bytes().index(b"mdat") + 4


@pytest.mark.slow
def test_a_clip_that_is_one_frame_late_is_not_the_same_clip(video):
    frames = recordings.frames_at(video, np.arange(GROUP - 2, GROUP + 2) / FPS)
    clips.compare(frames, frames ^ 1)
    with pytest.raises(WrongOutput, match="differs"):
        clips.compare(frames, frames[[0, 1, 2, 2]])


def test_a_sound_must_be_the_same_to_the_sample(flac):
    sound, _ = soundfile.read(flac, 1000, dtype="float32")
    clips.compare(sound, sound.copy())
    for wrong in (np.roll(sound, 1), sound[:-1]):
        with pytest.raises(WrongOutput):
            clips.compare(sound, wrong)


def test_a_seek_table_points_at_frames_and_changes_no_sample(flac, tmp_path):
    recordings.write_with_seek_table(path := tmp_path / "file.flac", flac)
    assert np.array_equal(soundfile.read(path)[0], soundfile.read(flac)[0])
    layout, content = recordings.layout(path), path.read_bytes()
    assert layout.header == recordings.layout(flac).header + 4 + 3 * 18
    assert layout.needed([(0, 25)]) == len(content)
    for number, (sample, place, length) in enumerate(struct.iter_unpack(">QQH", content[46 : 46 + 3 * 18])):
        assert 0 <= sample - number * 10 * RATE < length
        frame = content[layout.header + place :]
        assert (frame[:2], frame[4]) == (b"\xff\xf8", sample // length)


def test_batches_must_be_whole_and_from_new_files():
    job, seen = clips.ClipJob(Path("file.flac"), batch=2), set()
    sounds = np.zeros(job.shape, np.float32)
    clips.checked((sounds, ["a", "b"]), job, seen)
    for wrong in ((sounds, "bc"), (sounds, "dd"), (sounds[:, 1:], "ef"), (sounds.astype(np.int16), "gh")):
        with pytest.raises(WrongOutput):
            clips.checked(wrong, job, seen)


@pytest.mark.parametrize("kind", [clip_bytes.CLIP, clip_bytes.APART, clip_bytes.SOUND])
def test_drawn_clips_lie_within_the_file(kind):
    drawn = np.array([clip_bytes.spans(kind, 20, random.Random(seed)) for seed in range(200)])
    assert drawn.shape == (200, 1 if kind == clip_bytes.SOUND else 16, 2)
    assert 0 <= drawn.min() < 1
    assert 19 < drawn.max() <= 20


def test_a_perfect_shuffle_of_episodes_is_what_drawing_gives():
    lengths, rng = episodes.lengths(100), random.Random(0)
    frames = [episode for episode, length in enumerate(lengths) for _ in range(length)]
    drawn = [len(set(rng.sample(frames, episodes.BATCH))) for _ in range(1000)]
    assert episodes.perfect(lengths) == pytest.approx(np.mean(drawn), rel=0.01)
