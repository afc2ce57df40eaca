"""The fields of a sample that go with its image: finding them, moving them, and putting them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardline.sources.arguments import check_choice
from shardline.sources.codecs.arrays import Npy
from shardline.sources.codecs.gzipped import Gzipped
from shardline.sources.errors import DataError, UsageError
from shardline.sources.image import whole
from shardline.sources.image.fusing import following
from shardline.sources.image.fusing.following import BOX_FORMATS, Move
from shardline.sources.image.fusing.steps import name_of
from shardline.sources.limits import Limits


@dataclass(frozen=True)
class Companions:
    """The fields' names. A slash leads into a dict, or each of a list of them, as in "json/boxes"."""

    masks: Sequence[str]
    boxes: Sequence[str]
    keypoints: Sequence[str]
    crop: str | None
    box_format: str

    def __post_init__(self) -> None:
        paths = [*self.masks, *self.boxes, *self.keypoints, *([] if self.crop is None else [self.crop])]
        if not all(isinstance(path, str) and path for path in paths) or len(set(paths)) < len(paths):
            raise UsageError(f"masks, boxes, keypoints and crop take the names of different fields, not {paths!r}.")
        check_choice("box_format", self.box_format, BOX_FORMATS)

    def fields(self) -> dict[str, bool]:
        """As `Decoder.companions`."""
        others = [*self.boxes, *self.keypoints, *([self.crop] if self.crop else [])]
        return dict.fromkeys(others, False) | dict.fromkeys(self.masks, True)

    def move(
        self,
        sample: dict[str, Any],
        views: list[list[Move]],
        mask_dtypes: list[Any],
        size: tuple[int, int],
        single: bool,
        limits: Limits,
    ) -> None:
        """Replace each field by what it becomes in each view: a tuple, unless there is a `single` one."""

        def gathered(values: list[Any]) -> Any:
            return values[0] if single else tuple(values)

        def masks(value: Any, path: str) -> Any:
            import torch
            from torchvision.tv_tensors import Mask

            mask = _mask(value, path, limits)
            moved = [torch.from_numpy(following.mask_after(mask, moves, *size)) for moves in views]
            return gathered([each.to(dtype or each.dtype).as_subclass(Mask) for each, dtype in zip(moved, mask_dtypes)])

        def points(after: Callable[[Any, list[Move]], Any], value: Any, path: str) -> Any:
            shapes = [moves[-1].after[::-1] if moves else size[::-1] for moves in views]
            return gathered([_like(value, after(value, moves), shape) for moves, shape in zip(views, shapes)])

        for path in self.masks:
            _change(sample, path, masks)
        for path in self.boxes:
            _change(sample, path, partial(points, partial(self._boxes, size)))
        for path in self.keypoints:
            _change(sample, path, partial(points, following.keypoints_after))
        if self.crop:
            if self.crop in sample:
                raise UsageError(f"crop={self.crop!r} would overwrite that field of the sample. Choose another name.")
            sample[self.crop] = gathered([following.crop_of(moves, *size) for moves in views])

    def _boxes(self, size: tuple[int, int], value: Any, moves: list[Move]) -> Any:
        own = value.format.name.lower() if name_of(value) == "tv_tensors.BoundingBoxes" else self.box_format
        if own not in BOX_FORMATS:
            raise UsageError(f"Boxes in the format {own} cannot follow an image. Use one of {list(BOX_FORMATS)}.")
        return following.boxes_after(value, moves, own, size)


def _change(holder: dict[str, Any], path: str, function: Callable[[Any, str], Any], depth: int = 0) -> None:
    """The dicts on the way are copied: a dataset in memory would otherwise be changed."""
    names = path.split("/")
    name = names[depth].lower() if names[depth] not in holder and "__key__" in holder else names[depth]
    if name not in holder:
        raise DataError(f"it has no field {path!r} to follow its image. Give it one, which may be None, or skip it")
    if holder[name] is None:
        return
    if depth + 1 < len(names):
        listed = isinstance(holder[name], (list, tuple))
        inner = [
            dict(each) if isinstance(each, Mapping) else each for each in (holder[name] if listed else [holder[name]])
        ]
        holder[name] = inner if listed else inner[0]
        for each in inner:
            if each is not None:
                _change(each if isinstance(each, dict) else {}, path, function, depth + 1)
        return
    try:
        holder[name] = function(holder[name], path)
    except DataError as error:
        raise type(error)(f"its field {path!r} cannot follow its image: {error}") from error


def _mask(value: Any, path: str, limits: Limits) -> Any:
    value = value["bytes"] if isinstance(value, Mapping) and "bytes" in value else value
    if isinstance(value, bytes):
        is_array = value.startswith(b"\x93NUMPY") or path.lower().endswith(".npy.gz")
        decoder = Npy() if is_array else whole.tensor(None)
        value = (Gzipped(decoder) if path.lower().endswith(".gz") else decoder).decode(value, 0, limits)
    elif hasattr(value, "getbands"):
        value = np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError("it is no regular array") from None


def _like(original: Any, moved: Any, shape: tuple[int, ...]) -> Any:
    """A tensor, of torchvision's class if the original was."""
    import torch

    tensor = torch.from_numpy(moved)
    if name_of(original) in ("tv_tensors.BoundingBoxes", "tv_tensors.KeyPoints"):
        tensor = tensor.as_subclass(type(original))
        vars(tensor).update(vars(original), canvas_size=shape)
    return tensor
