"""The default way to make one batch of some samples, and its inverse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardline.sources.codecs.stacks import Row
from shardline.sources.errors import DataError, UsageError
from shardline.stages.base.buffers import BatchBuffers
from shardline.stages.base.items import describe
from shardline.stages.samples import own_name

PAD = "__pad__"

_MEDIA = {
    "audio": ("flac", "mp3", "wav", "ogg", "opus", "m4a"),
    "video": ("mp4", "mov", "mkv", "webm", "avi"),
    "image": ("jpg", "jpeg", "png", "webp"),
}


def _renaming(name: Any, lacking: Mapping[Any, Any], having: Mapping[Any, Any]) -> str:
    """Further advice, if one sample seems to have under another name what the other has under `name`."""
    others = [other for other in lacking if other not in having]
    if len(others) != 1:
        return ""
    common = next((medium for medium, extensions in _MEDIA.items() if name in extensions), "data")
    return f'. If {others[0]!r} stands for it, give both one name first: .rename({common}="{name};{others[0]}")'


class Collator:
    """Collates the samples with these labels. `Pipeline.batched` has the rules."""

    def __init__(self, labels: Sequence[Any], buffers: BatchBuffers | None, defaults: Mapping[str, Any] | None) -> None:
        self._labels, self._buffers, self._defaults = labels, buffers, defaults or {}

    def collate(self, values: Sequence[Any], where: str = "the sample", top: bool = True) -> Any:
        """The batch of `values`. `where` names them in a message."""
        import torch

        first, kinds = values[0], set(map(type, values))
        if kinds <= {int, float, bool}:
            try:
                array = np.array(values, float if float in kinds else np.int64 if int in kinds else bool)
            except OverflowError:
                return list(values)
            return torch.from_numpy(array)
        if kinds == {np.ndarray} and first.ndim == 1 and len({value.shape for value in values}) == 1:
            array = np.concatenate(values)  # For short rows this is several times faster than np.stack.
            if array.dtype.kind in "biufc" and array.dtype.isnative:
                return torch.from_numpy(array.reshape(len(values), len(first)))
        if kinds == {Row} and self._buffers and (stack := self._buffers.whole(values)):
            return stack if stack.is_unfinished else stack.as_tensor(stack.images)
        if Row in kinds:
            return self.collate(self._listed(values), where, top)
        if all(issubclass(kind, torch.Tensor) for kind in kinds):
            return typed_like(self._tensors(values, where), values)
        if all(issubclass(kind, (np.ndarray, np.generic, int, float)) for kind in kinds):
            self._check_shapes([np.shape(value) for value in values], where)
            array = np.stack(values)
            if array.dtype.kind not in "biufc":
                return list(values)
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        if all(issubclass(kind, tuple) for kind in kinds):
            self._check_shapes([len(value) for value in values], f"the length of {where}")
            columns = [self.collate(column, f"element {n}", False) for n, column in enumerate(zip(*values))]
            return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
        if all(issubclass(kind, Mapping) for kind in kinds) and (top or any(map(_is_array, first.values()))):
            return {name: self.collate(column, f"field {name!r}", False) for name, column in self._columns(values)}
        return self._listed(values)

    def _listed(self, values: Sequence[Any]) -> list[Any]:
        """The values, with a tensor for each image that stands as a row."""
        return list(map(_with_tensors, values) if self._buffers and self._buffers.stacks else values)

    def _columns(self, samples: Sequence[Mapping[Any, Any]]) -> list[tuple[Any, list[Any]]]:
        names, present = dict.fromkeys(samples[0]), set().union(*samples)
        defaults = {own_name(present, name): value for name, value in self._defaults.items()}
        names |= dict.fromkeys(sorted(present.union(defaults) - names.keys(), key=str))
        columns = []
        for name in names:
            try:
                columns.append((name, [sample[name] for sample in samples]))
            except KeyError:
                if name not in defaults:
                    label, lacking = next(pair for pair in zip(self._labels, samples) if name not in pair[1])
                    raise DataError(
                        f"{describe(label)} has no field {name!r}, which others in its batch have. "
                        f"If the field is optional, pass defaults={{{name!r}: ...}} to batched"
                        + _renaming(name, lacking, next(sample for sample in samples if name in sample))
                    ) from None
                columns.append((name, [sample.get(name, defaults[name]) for sample in samples]))
        return columns

    def _tensors(self, tensors: Sequence[Any], where: str) -> Any:
        import torch

        self._check_shapes([tuple(tensor.shape) for tensor in tensors], where)
        if tensors[0].dim() == 3 and tensors[0].stride(0) == 1 and tensors[0].dtype == torch.uint8:
            # The same layout in memory as when the images are decoded straight into their batch.
            return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).permute(0, 3, 1, 2)
        return torch.stack(list(tensors))

    def _check_shapes(self, shapes: list[Any], where: str) -> None:
        if shapes.count(shapes[0]) != len(shapes):
            odd = next(number for number, shape in enumerate(shapes) if shape != shapes[0])
            raise DataError(
                f"{where} is {shapes[0]} for {describe(self._labels[0])} but {shapes[odd]} for "
                f"{describe(self._labels[odd])}. Crop or resize to one shape (sl.image.center_crop, say), "
                "pad with .bucket(), or pass your own collate="
            )


def _with_tensors(value: Any) -> Any:
    if type(value) is Row:
        return value.stack.as_tensor(value.numpy())
    if type(value) is dict:
        return {name: _with_tensors(each) for name, each in value.items()}
    return tuple(map(_with_tensors, value)) if type(value) is tuple else value


def typed_like(tensor: Any, originals: Sequence[Any]) -> Any:
    """`tensor` as torchvision's `Image`, `Mask` and so on, if the originals are all that, with the same attributes."""
    first = originals[0]
    if torchvision_type(first) is None or any(
        (type(each), vars(each)) != (type(first), vars(first)) for each in originals
    ):
        return tensor
    typed = tensor.as_subclass(type(first))
    vars(typed).update(vars(first))
    return typed


def torchvision_type(value: Any) -> str | None:
    """The name of the `tv_tensors` class that `value` belongs to. It needs no import of torchvision."""
    return next((k.__name__ for k in type(value).__mro__ if k.__module__.startswith("torchvision.tv_tensors")), None)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def marked(item: Any, mark: Any, field: str) -> Any:
    """The item with a mark: under `field` in a dict, or else as the last element of a tuple."""
    if isinstance(item, Mapping):
        return {**item, field: mark}
    return (*item, mark) if isinstance(item, tuple) else (item, mark)


def marked_as_padding(item: Any, mark: Any, masked: bool = False) -> Any:
    """The item with `mark`, a bool or one for each row. An earlier mask of padding is kept, and marks these rows too.

    `masked` says that a tuple may end in such a mask.
    """
    if isinstance(item, Mapping):
        return marked(item, _either(item[PAD], mark) if PAD in item else mark, PAD)
    if masked and isinstance(item, tuple) and str(getattr(item[-1], "dtype", "")).endswith("bool"):
        item = (*item[:-1], _either(item[-1], mark))
    return marked(item, mark, PAD)


def all_padding(batch: Any) -> Any:
    """A batch that has a mask of padding, with every row marked."""
    if isinstance(batch, Mapping):
        return {**batch, PAD: _either(batch[PAD], True)}
    return (*batch[:-1], _either(batch[-1], True))


def _either(mask: Any, mark: Any) -> Any:
    if isinstance(mask, Mapping):
        return {name: _either(each, mark) for name, each in mask.items()}
    if isinstance(mask, list):
        return [_either(*pair) for pair in zip(mask, [mark] * len(mask) if isinstance(mark, bool) else mark.tolist())]
    return mask | (mark if isinstance(mark, bool) else mark.reshape(-1, *[1] * (mask.ndim - 1)))


def uncollate(batch: Any) -> list[Any]:
    """The samples of a batch."""
    if not isinstance(batch, (Mapping, tuple)):
        if isinstance(batch, (str, bytes)) or not hasattr(batch, "__len__"):
            raise UsageError(f"unbatched needs batches, but it got a {type(batch).__name__}.")
        return [typed_like(row, [batch]) for row in batch] if torchvision_type(batch) else list(batch)
    columns = [uncollate(column) for column in (batch.values() if isinstance(batch, Mapping) else batch)]
    if len(lengths := {len(column) for column in columns}) > 1:
        raise DataError(f"the batch's columns have different lengths, {sorted(lengths)}")
    return [dict(zip(batch, row)) for row in zip(*columns)] if isinstance(batch, Mapping) else list(zip(*columns))
