"""The work on a batch's images once they are on their device: normalising, erasing, and Mixup."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardline.sources.codecs.stacks import Stack
from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.sources.image.native import _transform
from shardline.stages.base.buffers import BufferPool
from shardline.stages.collate import torchvision_type, typed_like
from shardline.stages.distill.mixing import Mixup, draw_mixing, image_field

OnTensor = Callable[[torch.Tensor], torch.Tensor]


class Normalizer:
    """Turns bytes into floats. On the CPU that is one pass into reused memory, with the same result as on a GPU."""

    def __init__(self) -> None:
        self._buffers, self._figures = BufferPool(), dict[Any, torch.Tensor]()

    def normalized(
        self, images: torch.Tensor, scale: Sequence[float], shift: Sequence[float], channels_last: bool
    ) -> torch.Tensor:
        """`images * scale + shift`, with one figure for all channels or one for each."""
        if images.device.type == "cpu" and images.dim() == 4 and images.shape[1] == 3 and images.numel():
            return self._natively(images.numpy(), [(*side, *side, *side)[:3] for side in (scale, shift)], channels_last)
        if (key := (*scale, *shift)) not in self._figures:
            self._figures[key] = torch.tensor(key, dtype=torch.float32).view(2, -1, 1, 1).to(images.device)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return images.to(torch.float32, memory_format=layout).mul_(self._figures[key][0]).add_(self._figures[key][1])

    def _natively(self, images: Any, scaling: Any, channels_last: bool) -> torch.Tensor:
        pixels = images.transpose(0, 2, 3, 1)
        from_planes = not (channels_last or pixels.flags.c_contiguous)
        source = np.ascontiguousarray(images if from_planes else pixels)
        out = self._buffers.take(pixels.shape if channels_last else images.shape, np.float32)
        _transform.normalize(source, out, images[0, 0].size, scaling, from_planes, not channels_last)
        return torch.from_numpy(out.transpose(0, 3, 1, 2) if channels_last else out)

    def finished(self, stack: Stack, copy: OnTensor, channels_last: bool) -> torch.Tensor:
        """The floats that an unfinished stack stands for. `copy` takes a tensor to the device."""
        scale, shift = (side[: stack.form.channels] for side in stack.form.scaling or ())
        images = self.normalized(copy(torch.from_numpy(stack.images)), scale, shift, channels_last)
        patches = [(row, patch) for row, own in stack.patches.items() for patch in own]
        if patches:
            together = copy(torch.from_numpy(np.concatenate([patch.values.ravel() for _, patch in patches])))
            for (row, (left, top, values)), own in zip(patches, together.split([p.values.size for _, p in patches])):  # type: ignore[no-untyped-call,unused-ignore]
                images[row, :, top : top + values.shape[1], left : left + values.shape[2]] = own.view(values.shape)
        return images


def mixed_batch(mix: Mixup, batch: Any, seed: int, copy: OnTensor, made: OnTensor) -> Any:
    """The batch with rows 2j and 2j + 1 mixed. An odd one out is its own partner. `made` hears of new tensors."""
    if not isinstance(batch, (Mapping, tuple, list)):
        raise UsageError(
            f"mix needs batches that are dicts or tuples of images and labels, not {type(batch).__name__}."
        )
    fields = dict(batch if isinstance(batch, Mapping) else enumerate(batch))
    for name, value in fields.items():
        if torchvision_type(value) in ("Mask", "BoundingBoxes", "KeyPoints"):
            raise UsageError(f"mix would leave {name!r} as it is, so that it no longer fits its image. Leave one out.")
    name = image_field(mix, fields, axes=4)
    images, labels = fields[name], fields[mix.label]
    count, (height, width) = len(images), images.shape[-2:]
    draws = [draw_mixing(mix, height, width, derive(seed, "mix", pair)) for pair in range((count + 1) // 2)]
    partners = [min(row ^ 1, count - 1) for row in range(count)]
    plain = images.as_subclass(torch.Tensor)
    mixed = made(torch.empty_like(plain))
    for first, (weight, box) in zip(range(0, count, 2), draws):
        own, into = plain[first : first + 2], mixed[first : first + 2]
        if box is not None:
            into.copy_(own)[..., box[0], box[1]] = own[..., box[0], box[1]].flip(0)
        elif own.is_floating_point():
            torch.lerp(own.flip(0), own, weight, out=into)
        else:
            into.copy_(torch.lerp(own.flip(0).float(), own.float(), weight).round_())
    weights = copy(torch.tensor([draws[row // 2].weight for row in range(count)], dtype=torch.float32))
    if isinstance(labels, torch.Tensor):
        theirs: Any = made(labels[copy(torch.tensor(partners))])
    elif isinstance(labels, list) and len(labels) == count:
        theirs = [labels[row] for row in partners]
    else:
        raise UsageError(f"Mixup's label={mix.label!r} must be a tensor or a list, not {type(labels).__name__}.")
    fields[name], fields[mix.label] = typed_like(mixed, [images]), (labels, theirs, weights)
    if isinstance(batch, Mapping):
        return fields
    return type(batch)(*fields.values()) if hasattr(batch, "_fields") else type(batch)(fields.values())
