"""The fluent methods for media."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from shardline.fluent.chain import Chain
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import OnError
from shardline.stages.base.source import ShuffleShards
from shardline.stages.frames import EpisodeWindows, Frames, SampleWindows, StoredOrder

Self = TypeVar("Self", bound="MediaMethods")


class MediaMethods(Chain):
    """Part of `Pipeline`."""

    def windows(
        self: Self,
        frames: Frames | Mapping[str, Frames],
        *,
        episode: str | None = None,
        step: int = 1,
        pad: bool = True,
        on_error: OnError | None = None,
        mix_bytes: int | None = None,
    ) -> Self:
        """Give a window of frames about each frame of a trajectory or a video, never across an episode's edge.

        Without `episode`, each sample is an episode, whose arrays have time as their first axis. A window keeps
        the sample's other fields, and has its frame's number under "__frame__".

        Args:
            frames: A number of successive frames, or offsets such as `[-2, -1, 0]`, or a dict of those by field.
                Without a dict, every array gets a window, or with `episode`, every other field.
            episode: Each sample is one frame, and this field names its episode. The source is read in its stored
                order, unless you ask for `.shuffle_shards()` or `shuffle=True`. Windows of about 200 episodes are
                then mixed at once, and the pipeline stays countable. `.shuffle(n)` goes after this stage.
            step: Give a window for every `step`-th frame.
            pad: Repeat the edge frame where a window passes it, and mark the repeats in the field "<name>_pad".
                If false, such windows are left out.
            on_error: Without `episode`, for a sample that lacks a field or whose arrays differ in length.
            mix_bytes: About how much memory the frames that are mixed at once may take, judged by their stored
                size. A lane also reads the next ones. The default is 256 MiB. It changes the order.

        >>> import numpy as np
        >>> windows = sl.dataset([{"x": np.array([5, 6, 7])}]).windows([-1, 0])
        >>> [(window["x"].tolist(), window["x_pad"].tolist()) for window in windows]
        [([5, 5], [True, False]), ([5, 6], [False, False]), ([6, 7], [False, False])]
        """
        if episode is None and mix_bytes is not None:
            raise UsageError("mix_bytes goes with episode=. Where each sample is an episode, use .shuffle(n).")
        if episode is None:
            return self.compose(SampleWindows(frames, step=step, pad=pad, on_error=on_error))
        if on_error is not None:
            raise UsageError("With episode=, windows skips nothing: leaving a frame out would shift its neighbours.")
        chosen = any(isinstance(stage, ShuffleShards) for stage in getattr(self, "stages", ()))
        windows = EpisodeWindows(frames, episode, step=step, pad=pad, mix_bytes=mix_bytes)
        return self.compose(*[StoredOrder()] * (not chosen), windows)
