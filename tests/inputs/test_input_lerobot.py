"""examples/lerobot.py on a small dataset in each layout, whose frames show their camera, episode and number."""

import json
import runpy
from contextlib import nullcontext
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_http import serve

EXAMPLE = Path(__file__).parents[2] / "examples" / "lerobot.py"
LENGTHS, FPS, CHUNK = [5, 9, 1, 7, 6], 30, 2
CAMERAS = ["observation.images.top", "observation.images.left_Wrist"]
SHADE = 20


def write_video(path, camera, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"crf": "10", "g": "4", "bf": "2"}, width=48, height=16)
        for episode in episodes:
            for number in range(LENGTHS[episode]):
                bands = np.repeat(np.uint8([camera, episode, number]) * SHADE, 16)
                picture = np.ascontiguousarray(np.broadcast_to(bands[None, :, None], (16, 48, 3)))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, path, row_group_size=8)


def frames_of(episodes):
    pairs = [(episode, number) for episode in episodes for number in range(LENGTHS[episode])]
    return pa.table(
        {
            "observation.state": pa.array(pairs, pa.list_(pa.float32(), 2)),
            "action": pa.array([(-e, -n, 0.5) for e, n in pairs], pa.list_(pa.float32())),
            "timestamp": pa.array([number / FPS for _, number in pairs], pa.float32()),
            "frame_index": [number for _, number in pairs],
            "episode_index": [episode for episode, _ in pairs],
        }
    )


def write_v2(root):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    for episode in range(len(LENGTHS)):
        place = {"episode_chunk": episode // CHUNK, "episode_index": episode}
        write_table(root / data.format(**place), frames_of([episode]))
        for camera, name in enumerate(CAMERAS):
            write_video(root / video.format(video_key=name, **place), camera, [episode])
    return data, video


def write_v3(root):
    """The frames, each camera and the table of episodes are divided into files at different episodes."""
    name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    data, video = f"data/{name}.parquet", f"videos/{{video_key}}/{name}.mp4"
    rows = [{"episode_index": episode, "length": length, "tasks": ["pick"]} for episode, length in enumerate(LENGTHS)]

    def files(owner, groups):
        for number, episodes in enumerate(groups):
            place = dict(zip(["chunk_index", "file_index"], divmod(number, CHUNK)))
            for episode in episodes:
                rows[episode] |= {f"{owner}/{key}": value for key, value in place.items()}
            yield place, episodes

    for place, episodes in files("data", [[0, 1], [2], [3, 4]]):
        write_table(root / data.format(**place), frames_of(episodes))
    for camera, (key, groups) in enumerate(zip(CAMERAS, ([[0, 1, 2, 3, 4]], [[0], [1, 2, 3], [4]]))):
        for place, episodes in files(f"videos/{key}", groups):
            write_video(root / video.format(video_key=key, **place), camera, episodes)
            for episode in episodes:
                rows[episode][f"videos/{key}/from_timestamp"] = sum(LENGTHS[episodes[0] : episode]) / FPS
    for place, episodes in list(files("meta/episodes", [[0, 1], [2, 3], [4]])):
        table = pa.Table.from_pylist([rows[episode] for episode in episodes])
        write_table(root / f"meta/episodes/{name}.parquet".format(**place), table)
    return data, video


@pytest.fixture(scope="module", params=["v2.1", "v3.0"])
def root(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot")
    data, video = (write_v2 if request.param == "v2.1" else write_v3)(root)
    features = {"action": {"dtype": "float32"}} | {name: {"dtype": "video"} for name in CAMERAS}
    info = {"codebase_version": request.param, "fps": FPS, "total_episodes": len(LENGTHS), "chunks_size": CHUNK}
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data, "video_path": video, "features": features})
    )
    return root


def checked(batch):
    """Each window's episode and frame."""
    pairs = list(zip(batch["episode_index"].tolist(), batch["frame_index"].tolist()))
    for row, (episode, number) in enumerate(pairs):
        seen, last = [max(number - 2, 0), number], LENGTHS[episode] - 1
        assert batch["observation.state"][row].tolist() == [[episode, each] for each in seen]
        assert batch["action"][row].tolist() == [[-episode, -min(number + ahead, last), 0.5] for ahead in range(4)]
        assert batch["action_pad"][row].tolist() == [number + ahead > last for ahead in range(4)]
        for camera, name in enumerate(CAMERAS):
            shown = (batch[name][row][:, 8, 8::16, 0] / SHADE).round()
            assert shown.tolist() == [[camera, episode, each] for each in seen]
    return pairs


@pytest.mark.parametrize("way", ["disk", "http", pytest.param("http, in processes", marks=pytest.mark.slow)])
def test_states_actions_and_frames_belong_together(root, way):
    make_windows, pairs = runpy.run_path(str(EXAMPLE))["make_windows"], []
    with serve(root) if "http" in way else nullcontext() as server:
        for rank in range(2):
            windows = make_windows(server.url if server else root, [-2, 0], range(4), rank=rank, world_size=2)
            batches = windows.batched(4).parallel(2 if "processes" in way else 0)
            pairs += [pair for batch in batches for pair in checked(batch)]
            assert len(batches) == 4
            batches.close()
    assert pairs != sorted(pairs) == [(e, number) for e, length in enumerate(LENGTHS) for number in range(length)]


def test_the_example_has_at_most_fifty_lines():
    assert len(EXAMPLE.read_text().splitlines()) <= 50
