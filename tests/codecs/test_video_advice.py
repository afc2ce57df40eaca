"""What a newcomer to videos, segments and windows is told, and what simply works."""

import functools
import http.server
import threading

import numpy as np
import pytest
import torch

import shardline as sl
from shardline.sources.errors import DataError, NotFoundError, ShardlineWarning, UsageError

pytest.importorskip("av")
pytest.importorskip("pyarrow")

WITHIN = sl.video.clip(2, within=("start", "end"), start=0, times=True)


@pytest.fixture
def videos(tmp_path):
    film = np.arange(40, dtype=np.uint8).reshape(40, 1, 1, 1) * np.ones((16, 32, 3), np.uint8)
    with sl.ShardWriter(str(tmp_path / "film.tar")) as writer:
        writer.write({"__key__": "film", "mp4": (film, 10)})
    (tmp_path / "videos").mkdir()
    for name in ("a", "b"):
        (tmp_path / "videos" / f"{name}.mp4").write_bytes(next(iter(sl.shards(tmp_path / "film.tar")))["mp4"])
    return tmp_path / "videos"


def captioned(videos, rows="a,0,1\nb,1,2\n"):
    (videos.parent / "rows.csv").write_text("video,start,end\n" + rows)
    return sl.files(videos, lazy=["mp4"]).join(videos.parent / "rows.csv", on="video", many=True)


def test_windows_of_single_frames_warn():
    with pytest.warns(ShardlineWarning, match="'frame_index'.*episode="):
        list(sl.dataset([{"action": np.zeros(3), "frame_index": 0}]).windows(2))


@pytest.mark.parametrize("more", [{"frame_index": np.arange(3)}, {"timestamp": 1.7e9}, {"step": 5000}], ids=str)
def test_windows_of_episodes_do_not_warn(recwarn, more):
    assert len(list(sl.dataset([{"action": np.zeros(3), **more}]).windows(2))) == 3
    assert not [each for each in recwarn if each.category is ShardlineWarning]


def test_a_decoder_that_ignores_a_segments_times_warns(videos):
    with pytest.warns(ShardlineWarning, match="within="):
        list(captioned(videos).decode(mp4=sl.video.spread(2)))


def test_rows_that_nearly_match_are_counted(videos):
    with pytest.warns(ShardlineWarning, match="^2 rows .* 'a.mp4'"):
        assert len(captioned(videos, "a,0,1\na.mp4,1,2\nb,0,1\nB,1,2\nother,0,1\n")) == 2


def test_a_decoder_under_another_name_warns(videos):
    with pytest.warns(ShardlineWarning, match="have 'mp4'"):
        list(captioned(videos).decode(video=WITHIN))


@pytest.mark.parametrize("blank", [None, "", float("nan")], ids=["null", "blank", "nan"])
def test_a_blank_bound_is_the_videos_own(videos, blank):
    source = sl.files(videos).map(lambda sample: {**sample, "start": 2.0, "end": blank})
    named, literal = (sl.video.spread(2, within=within, times=True) for within in (("start", "end"), (2, None)))
    times = next(iter(source.decode(mp4=named)))["mp4"]["times"]
    assert times.tolist() == literal((videos / "a.mp4").read_bytes())["times"].tolist()


def test_clips_are_normalised_and_keep_their_shape():
    frames = torch.randint(256, (2, 2, 4, 5, 6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    times, sound = torch.ones(2, 2, 4, dtype=torch.float64), sl.audio.Audio(torch.ones(2, 2, 9), 8000)
    mean, deviation = (0.1, 0.2, 0.3), (0.5, 0.25, 1.0)
    batches = sl.dataset([{"mp4": {"frames": frames, "times": times, "audio": sound}}])
    clips = next(iter(batches.to_device("cpu", normalize=(mean, deviation), images="mp4")))["mp4"]
    torch.testing.assert_close(clips["frames"], (frames / 255 - torch.tensor(mean)) / torch.tensor(deviation))
    assert clips["times"].equal(times) and clips["audio"].samples.equal(sound.samples)


def test_loose_videos_are_measured_for_segments(videos, tmp_path):
    sl.tools.measure(videos, tmp_path / "durations.parquet", duration=True, workers=1)
    segments = sl.files(videos, lazy=["mp4"]).join(tmp_path / "durations.parquet").segments(2)
    assert list(segments.to_tuple("__key__", "end")) == [("a#0", 2), ("a#1", 4), ("b#0", 2), ("b#1", 4)]
    with pytest.raises(UsageError, match="one table"):
        sl.tools.measure(videos, tmp_path / "tables", duration=True, workers=1)


def test_measuring_a_missing_field_advises_alternatives(videos, tmp_path):
    with pytest.raises(DataError, match=r"no field 'flac'. Where samples differ"):
        sl.tools.measure(tmp_path / "film.tar", tmp_path / "out.parquet", duration="flac", workers=1)


def test_a_folder_that_is_not_listed_advises_a_listing(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(NotFoundError, match=r"404.*listing"):
                len(sl.files(f"http://127.0.0.1:{server.server_port}/videos"))
        finally:
            server.shutdown()


def test_a_batch_of_two_kinds_of_sound_advises_renaming():
    with pytest.raises(DataError, match=r'rename\(audio="flac;mp3"\)'):
        list(sl.dataset([{"flac": 1}, {"mp3": 2}]).batched(2))
