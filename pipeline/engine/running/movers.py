"""Moves the tensors of a batch to the device, and finishes its images there."""

from __future__ import annotations

import copy
import dataclasses
import re
import warnings
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from shardline.engine.running.finishing import Normalizer, mixed_batch
from shardline.sources.codecs.stacks import Stack
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.stages.collate import torchvision_type, typed_like
from shardline.stages.device import ToDevice

Path = tuple[Any, ...]
"""The keys, attributes and positions that lead to a value. `_ROW` stands for any element of a list of like things."""
_ROW = ...

_PLAIN = {str, bytes, int, float, bool}
_MASK_NAME = re.compile(r"(^|[._ -])masks?(\.|$)", re.IGNORECASE)
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class FloatImages(NamedTuple):
    """How many of a sample's images the decoders give as floats, at most, and their numbers of channels."""

    most: int
    channels: frozenset[int]


def mover_for(stage: ToDevice, float_images: FloatImages) -> Mover:
    """What moves this process's batches."""
    device = torch.device(stage.device)
    if device.type != "cpu" and torch.utils.data.get_worker_info():
        raise UsageError(
            f"to_device({str(device)!r}) cannot run in a DataLoader's worker. Iterate over the pipeline itself, "
            "with .parallel() in place of the workers."
        )
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError('to_device("cuda") found no GPU. The same call works with "cpu".')
    return (CudaMover if device.type == "cuda" else Mover)(stage, device, float_images)


class Mover:
    """Moves batches by plain copies, and finishes their images."""

    ahead = 0

    def __init__(self, stage: ToDevice, device: torch.device, float_images: FloatImages) -> None:
        self.stage, self.device, self._float_images = stage, device, float_images
        self._normalizer = Normalizer()
        self._names = [stage.images] if isinstance(stage.images, (str, int)) else stage.images
        self._scale: list[float] | None = None
        if statistics := stage.statistics():
            mean, deviation = statistics
            self._scale, self._shift = (1 / (255 * deviation)).tolist(), (-mean / deviation).tolist()
        # Where this batch has images, where it has None, and whether it has any tensor that could be an image.
        self._images, self._missing, self._could_be = list[Path](), list[Path](), False
        self._had_images: set[Path] = set()
        # Where it has what may be images or masks, which count as images if it has no others, and its own keys.
        self._doubtful, self._top = list[Path](), set[Any]()
        self._listed: Path = ()  # The list that was found to hold the images.
        self._guesses: dict[Path, bool] = {}
        self._open: set[int] = set()  # The objects that the walk is inside, as one may refer to its parent.

    def send(self, batch: Any, seed: int = 0) -> Callable[[], Any]:
        """Start the move. The result gives the batch, ready for use. `seed` is for mixing."""
        self._images, self._missing, self._could_be, self._open = [], [], False, set()
        self._doubtful, self._top = [], set(batch) if isinstance(batch, Mapping) else set()
        self._floats: dict[Path, bool] = {}  # The images that were decoded as floats, and whether that is a guess.
        moved = self._walk(batch, ())
        if self.stage.dtype and any(self._floats.values()) and len(self._floats) > self._float_images.most:
            raise UsageError(
                f"to_device cannot tell which of {', '.join(map(_shown, self._floats))} are the images that dtype= is "
                "for. Name them with images=."
            )
        named_none = any(_ROW not in path for path in self._missing)
        if len(set(self._doubtful)) == 1 and not (self._images or named_none or self._had_images or self._listed):
            self._listed = self._doubtful[0]  # Nothing else in the batch could be its images.
            return Mover.send(self, batch, seed)
        for path in self._doubtful if self.stage.normalize else ():
            message = (
                f"to_device does not normalise {_shown(path)}, which may be images or masks. "
                "Name the images with images=, or make masks tv_tensors.Mask."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        self._had_images.update(path[:length] for path in self._images for length in range(1, len(path) + 1))
        self._images += filter(self._stands_for_images, self._missing)
        if not self._images and (self.stage.normalize or self._names):
            raise UsageError(
                "to_device found no images to finish in the batch. They must be uint8 tensors of shape "
                "(N, 3, H, W), or be named by images=, as clips must be, and to_device must come after batched."
                + " If a fused transform makes floats, leave normalize= out. Normalise only once."
                * bool(self._float_images.most)
            )
        if not self._images and (self.stage.dtype or self.stage.channels_last):
            message = "to_device found no images, so dtype= and channels_last= have no effect. Name them with images=."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        for name in self._names or ():
            if not any(self._leads_through(path, name) for path in self._images):
                warnings.warn(f"to_device found no image under {name!r} in a batch.", ShardlineWarning, stacklevel=2)
        if self.stage.mix:
            moved = mixed_batch(self.stage.mix, moved, seed, self.copy, self.made)
        return lambda: moved

    def made(self, tensor: torch.Tensor) -> torch.Tensor:
        """Hear of a tensor that was worked out on the device for the batch."""
        return tensor

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary tensor on the device."""
        narrower = _NARROWER.get(tensor.dtype) if self.device.type == "mps" else None  # MPS has no doubles.
        return (tensor if narrower is None else tensor.to(narrower)).to(self.device)

    def let_move(self, value: Any) -> Any:
        """A value that knows how to move, on the device: a sparse tensor, a `PackedSequence`, a graph."""
        return Mover.copy(self, value) if isinstance(value, torch.Tensor) else _moved_copy(value, self.device)

    def _walk(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
            if not (value.flags.writeable and value.dtype.isnative and all(_usable(s, value) for s in value.strides)):
                value = value.astype(value.dtype.newbyteorder("="), order="C")
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, Stack):
            floats = value.typed(self.made(self._normalizer.finished(value, self.copy, self.stage.channels_last)))
            if self._names is not None and not self._is_named(path):
                return value.typed(self.made(floats.contiguous()))
            self._images.append(path)
            self._floats[path] = False
            return typed_like(self._finish(floats), [floats])
        if value is None:
            self._missing.append(path)
        if value is None or type(value) in _PLAIN or isinstance(value, (type, ModuleType)) or id(value) in self._open:
            return value
        self._open.add(id(value))
        moved = self._container(value, path)
        self._open.remove(id(value))
        return moved

    def _container(self, value: Any, path: Path) -> Any:
        if hasattr(type(value), "decode_together"):
            return self._container([value], path)[0]
        if isinstance(value, list) and value and all(hasattr(type(each), "decode_together") for each in value):
            self._images.append(path)
            return self._finish(value[0].decode_together(value, self.device))
        if isinstance(value, Mapping):
            items = {key: self._walk(item, (*path, key)) for key, item in value.items()}
            if type(value) is dict or not isinstance(value, (dict, UserDict)):
                return items
            moved = _copied(value)
            for key, item in items.items():
                moved[key] = item
            return moved
        if dataclasses.is_dataclass(value):
            return self._attributes(value, [f.name for f in dataclasses.fields(value) if hasattr(value, f.name)], path)
        if callable(getattr(value, "to", None)) and not hasattr(value, "unit"):  # A quantity's `to` converts units.
            return self.let_move(value)
        if isinstance(value, (tuple, list, deque)):
            return self._sequence(value, path)
        own = [*getattr(value, "__dict__", ()), *(n for n in getattr(value, "__slots__", ()) if hasattr(value, n))]
        if isinstance(value, SimpleNamespace) or any(_holds_tensor(getattr(value, name)) for name in own):
            return self._attributes(value, own, path)
        return value

    def _sequence(self, value: Any, path: Path) -> Any:
        if set(map(type, value)) <= _PLAIN:
            return value
        # A DataLoader's collate gives a list for a tuple. Its columns differ in kind, and a list's rows do not.
        kinds = {
            (type(each), getattr(each, "ndim", 0), getattr(each, "dtype", 0)) for each in value if each is not None
        }
        rows = not isinstance(value, tuple) and len(kinds) <= 1
        names = getattr(value, "_fields", range(len(value)))
        items = []
        for at, (name, item) in enumerate(zip(names, value)):
            step = (
                (_ROW if rows else name,)
                if path or self._names is None
                else (at, *[name] * (name != at), *[_ROW] * rows)
            )
            items.append(self._walk(item, (*path, *step)))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    def _attributes(self, value: Any, names: list[str], path: Path) -> Any:
        moved = copy.copy(value)
        for name in names:
            object.__setattr__(moved, name, self._walk(getattr(value, name), (*path, name)))  # It may be frozen.
        return moved

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return self.let_move(tensor)
        self._could_be |= tensor.dim() >= 4 or (tensor.dim() == 3 and (_ROW in path or tensor.dtype == torch.uint8))
        if not self._is_image(tensor, path):
            return typed_like(self.copy(tensor), [tensor])
        self._images.append(path)
        return typed_like(self._finish(self.copy(tensor)), [tensor])

    def _leads_through(self, path: Path, name: str | int) -> bool:
        """A position or key of the batch itself counts only there, and any other key at any depth."""
        return name in (path if isinstance(name, str) and name not in self._top else path[:1])

    def _is_named(self, path: Path) -> bool:
        return any(self._leads_through(path, name) for name in self._names or ())

    def _stands_for_images(self, path: Path) -> bool:
        """Whether a None at `path` means that this batch has no images, as a batch of text alone may."""
        if self._names is not None:
            return self._is_named(path)
        return not self._could_be or tuple(step for step in path if step is not _ROW) in self._had_images

    def _is_image(self, tensor: torch.Tensor, path: Path) -> bool:
        kind = torchvision_type(tensor)
        if kind not in (None, "Image", "Video") or tensor.dim() < 3:
            return False
        if self._names is not None:
            beside_frames = path[-2:] == ("audio", "samples") or (len(path) > 1 and path[-1] == "times")
            return self._is_named(path) and not (beside_frames and tensor.is_floating_point())
        mask_name = next((step for step in path if isinstance(step, str) and _MASK_NAME.search(step)), None)
        if (
            tensor.dtype == torch.float32
            and tensor.shape[-3] in self._float_images.channels
            and not self.stage.normalize
            and (kind or (not mask_name and (tensor.dim() > 3 or _ROW in path)))
        ):
            self._floats[path] = not kind
            return True
        # Outside a list, three axes are a batch of masks.
        if tensor.dtype != torch.uint8 or (tensor.dim() == 3 and _ROW not in path and not kind):
            return False
        # With one figure for all channels, batches of grey images count too; otherwise those are masks.
        channels = (3,) if self._scale is None else (1, 3) if len(self._scale) == 1 else (len(self._scale),)
        guess = tensor.shape[-3] in channels and (tensor.dim() > 3 or tensor.shape[0] > 1)
        if kind:
            self._doubtful += [path] * (tensor.shape[-3] not in channels)
            return tensor.shape[-3] in channels or self._scale is None or len(self._scale) == 1
        if mask_name:
            self._doubtful += [path] * (guess and not mask_name.lower().endswith("masks"))
            return False
        # One tensor for each sample may be its instances' masks. Several for each are views.
        if tensor.dim() == 3 and path.count(_ROW) == 1 and path != self._listed:
            self._doubtful += [path] * guess
            return False
        # The whole batch as a list of 4-axis tensors is a DataLoader's tuple: its columns are different fields.
        one_field = path != (_ROW,) or tensor.dim() == 3
        if one_field and self._guesses.setdefault(path, guess) != guess and (self.stage.normalize or self.stage.dtype):
            raise UsageError(
                f"to_device cannot tell whether {_shown(path)} holds images: it has {tensor.shape[-3]} channels now, "
                "and had another number before. Name the images with images=, or make masks tv_tensors.Mask."
            )
        return guess

    def _finish(self, images: torch.Tensor) -> torch.Tensor:
        last = self.stage.channels_last and images.dim() == 4
        if self._scale is None:
            images = images.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
        else:
            if images.dtype != torch.uint8:
                raise UsageError(f"normalize= is for uint8 images, and these are {images.dtype}. Normalise only once.")
            fits = len(self._scale) in (1, images.shape[-3])
            if not fits and images.dim() >= 5 and images.shape[-1] == len(self._scale):  # Clips have channels last.
                frames = images.flatten(0, -4).permute(0, 3, 1, 2)
                frames = self._normalizer.normalized(frames, self._scale, self._shift, True).permute(0, 2, 3, 1)
                return self.made(frames.reshape(images.shape).to(self.stage.dtype or frames.dtype))
            if not fits:
                raise UsageError(
                    f"normalize= has figures for {len(self._scale)} channels, and these images have "
                    f"{images.shape[-3]}. Give a (mean, std) that fits, or name the right images with images=."
                )
            images = self._normalizer.normalized(images, self._scale, self._shift, last)
        return self.made(images.to(self.stage.dtype or images.dtype))


def _copied(mapping: Any) -> Any:
    try:
        return copy.copy(mapping)
    except (KeyError, TypeError):  # A dict whose attributes are its keys answers `copy`'s questions wrongly.
        return type(mapping)(mapping)


def _moved_copy(value: Any, device: torch.device) -> Any:
    """Some classes move in place, and of those some return nothing."""
    moved = (duplicate := copy.copy(value)).to(device)
    return duplicate if moved is None else moved


def _shown(path: Path) -> str:
    return "batch" + "".join(f"[{'i' if step is _ROW else repr(step)}]" for step in path)


def _usable(stride: int, array: Any) -> bool:
    """Whether torch can share memory that has this stride."""
    return stride >= 0 and not stride % array.itemsize


def _holds_tensor(value: Any) -> bool:
    """An object with only arrays, such as a SciPy matrix, needs them to stay arrays."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return any(isinstance(each, torch.Tensor) for each in inner)


class CudaMover(Mover):
    """Copies through pinned memory on a side stream, one batch ahead of the training step."""

    ahead = 1

    def __init__(self, stage: ToDevice, device: torch.device, float_images: FloatImages) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(stage, torch.device("cuda", index), float_images)
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call,unused-ignore]
        self._callers = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(self._callers)
        self._made: list[torch.Tensor] = []

    def send(self, batch: Any, seed: int = 0) -> Callable[[], Any]:
        self._callers = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            arrival = super().send(batch, seed)
        done, made, self._made = self._stream.record_event(), self._made, []

        def arrive() -> Any:
            consumer = torch.cuda.current_stream(self.device)
            consumer.wait_event(done)
            for tensor in made:
                tensor.record_stream(consumer)  # Or the allocator would reuse it while the step reads it.
            return arrival()

        return arrive

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == "cpu" and not tensor.is_pinned():
            # Torch's host allocator keeps pinned buffers, and reuses one only once its copy has finished.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        elif tensor.is_cuda:  # The caller's stream may still be writing it, and may free it once it is copied.
            self._stream.wait_stream(self._callers)
            tensor.record_stream(self._stream)
        self._made.append(tensor.to(self.device, non_blocking=True))
        return self._made[-1]

    def let_move(self, value: Any) -> Any:
        # Its memory cannot be handed from one stream to another: `record_stream` takes only ordinary tensors.
        with torch.cuda.stream(self._callers):
            return super().let_move(value)

    def made(self, tensor: torch.Tensor) -> torch.Tensor:
        self._made.append(tensor)
        return tensor
