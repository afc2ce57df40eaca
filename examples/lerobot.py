"""Stream a LeRobot dataset, v2.1 or v3.0, in shuffled windows: python examples/lerobot.py FOLDER_OR_URL"""

import json
import sys

import shardline as sl


def under(row, prefix):
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}


def find_episodes(root, info, cameras):
    """For each episode: its Parquet file, and for each camera its video and the second at which it starts there."""
    episodes, number, data, video = {}, 0, info["data_path"].format, (info["video_path"] or "").format
    while len(episodes) < info["total_episodes"]:
        chunk, file = divmod(number, info["chunks_size"])
        if info["codebase_version"].startswith("v2"):  # Each episode has its own files.
            at = {"episode_chunk": chunk, "episode_index": number}
            episodes[number] = data(**at), {name: (video(video_key=name, **at), 0.0) for name in cameras}
        else:  # Episodes share files, and a table says where each lies.
            table = sl.parquet(f"{root}/meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet")
            for row in table.split_by_rank(False):
                places = {name: under(row, f"videos/{name}/") for name in cameras}
                videos = {name: (video(video_key=name, **at), at["from_timestamp"]) for name, at in places.items()}
                episodes[row["episode_index"]] = data(**under(row, "data/")), videos
        number += 1
    return episodes


def make_windows(root, observations=(-1, 0), actions=range(16), size=None, **options):
    """Offsets count frames. Each camera gives uint8 (observations, height, width, 3)."""
    info = json.loads(sl.LazyFile(f"{root}/meta/info.json").read())
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]
    episodes = find_episodes(root, info, cameras)

    def with_videos(window):
        for name, (path, start) in episodes[window["episode_index"]][1].items():
            window[name], window[f"{name}_seconds"] = sl.LazyFile(f"{root}/{path}"), start + window["timestamp"]
        return window

    frames = sl.parquet([f"{root}/{path}" for path in sorted({path for path, _ in episodes.values()})], **options)
    offsets = {"observation.state": observations, "timestamp": observations, "action": actions}
    windows = frames.shuffle_shards().windows(offsets, episode="episode_index").map(with_videos)
    return windows.decode(**{n: sl.video.at(f"{n}_seconds", tolerance=0.25 / info["fps"], size=size) for n in cameras})


if __name__ == "__main__":
    batch = next(iter(make_windows(sys.argv[1].rstrip("/")).batched(64).parallel()))
    print({name: tuple(value.shape) for name, value in batch.items() if hasattr(value, "shape")})
