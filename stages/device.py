"""Moving batches to the device, and finishing images there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.stages.base.stage import PipelineStage

if TYPE_CHECKING:
    import torch

Normalize = str | tuple[Sequence[float], Sequence[float]] | None

_STATISTICS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "unit": ((0.0,), (1.0,)),
}


@dataclass(frozen=True, eq=False, repr=False)
class ToDevice(PipelineStage):
    """Move each batch to `device`. See `Pipeline.to_device`."""

    device: torch.device | str | int
    normalize: Normalize = None
    dtype: torch.dtype | None = None
    channels_last: bool = False
    images: Sequence[str | int] | None = None

    level = "rank"

    def __post_init__(self) -> None:
        self.statistics()

    def statistics(self) -> tuple[Any, Any] | None:
        """The mean and the deviation of each channel, on a scale of 0 to 1."""
        if self.normalize is None:
            return None
        try:
            given = _STATISTICS[self.normalize] if isinstance(self.normalize, str) else self.normalize
            mean, deviation = np.broadcast_arrays(*(np.array(side, float).reshape(-1) for side in given))
        except (KeyError, TypeError, ValueError):
            mean = deviation = np.zeros(1)
        if not deviation.all():
            raise UsageError(f"normalize must be one of {list(_STATISTICS)} or (mean, std), not {self.normalize!r}.")
        return mean, deviation

    def signature(self) -> None:
        return None

    def mover(self) -> Mover:
        """What moves this process's batches."""
        import torch

        device = torch.device(self.device)
        if device.type != "cpu" and torch.utils.data.get_worker_info():
            raise UsageError(
                f"to_device({str(device)!r}) cannot run in a DataLoader's worker. Iterate over the pipeline itself, "
                "with .parallel() in place of the workers."
            )
        if device.type == "cuda" and not torch.cuda.is_available():
            raise UsageError('to_device("cuda") found no GPU. The same call works with "cpu".')
        return (CudaMover if device.type == "cuda" else Mover)(self, device)


class Mover:
    """Moves batches by plain copies, and finishes their images."""

    ahead = 0

    def __init__(self, stage: ToDevice, device: torch.device) -> None:
        import torch

        self.stage, self.device = stage, device
        self._scale = self._shift = None
        if statistics := stage.statistics():
            mean, deviation = statistics
            self._scale, self._shift = (
                torch.tensor(side, dtype=torch.float32).view(-1, 1, 1).to(device)
                for side in (1 / (255 * deviation), -mean / deviation)
            )

    def send(self, batch: Any) -> Callable[[], Any]:
        """Start the move. The result gives the batch, ready for use."""
        found: list[Any] = []
        moved = self._walk(batch, None, found)
        if not found and (self.stage.normalize or self.stage.images):
            raise UsageError(
                "to_device found no images to finish in the batch. They must be uint8 tensors of shape "
                "(N, 3, H, W), or be named by images=, and to_device must come after batched."
            )
        return lambda: moved

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on the device."""
        return tensor.to(self.device)

    def _walk(self, value: Any, name: Any, found: list[Any]) -> Any:
        import torch

        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value if value.flags.writeable else value.copy())
        if isinstance(value, list) and value and hasattr(value[0], "decode_together"):
            found.append(name)
            return self._finish(value[0].decode_together(value, self.device))
        if isinstance(value, torch.Tensor):
            if not self._is_image(value, name):
                return self.copy(value)
            found.append(name)
            return self._finish(self.copy(value))
        if isinstance(value, Mapping):
            return {key: self._walk(item, key if name is None else name, found) for key, item in value.items()}
        if isinstance(value, (tuple, list)) and not (isinstance(value, list) and set(map(type, value)) <= {str, bytes}):
            items = [self._walk(item, at if name is None else name, found) for at, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    def _is_image(self, tensor: torch.Tensor, name: Any) -> bool:
        import torch

        if self.stage.images is not None:
            return name in self.stage.images and tensor.dim() >= 3
        # With one figure for all channels, grey images count too; otherwise those are masks.
        channels = (3,) if self._scale is None else (1, 3) if len(self._scale) == 1 else (len(self._scale),)
        return tensor.dtype == torch.uint8 and tensor.dim() >= 4 and tensor.shape[-3] in channels

    def _finish(self, images: torch.Tensor) -> torch.Tensor:
        import torch

        last = self.stage.channels_last and images.dim() == 4
        images = images.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
        if self._scale is not None and self._shift is not None:
            if images.dtype != torch.uint8:
                raise UsageError(f"normalize= is for uint8 images, and these are {images.dtype}.")
            images = images.to(torch.float32).mul_(self._scale).add_(self._shift)
        return images.to(self.stage.dtype or images.dtype)


class CudaMover(Mover):
    """Copies through pinned memory on a side stream, one batch ahead of the training step."""

    ahead = 1

    def __init__(self, stage: ToDevice, device: torch.device) -> None:
        import torch

        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(stage, torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call,unused-ignore]
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._made: list[torch.Tensor] = []

    def send(self, batch: Any) -> Callable[[], Any]:
        import torch

        with torch.cuda.stream(self._stream):
            arrival = super().send(batch)
        done, made, self._made = self._stream.record_event(), self._made, []

        def arrive() -> Any:
            consumer = torch.cuda.current_stream(self.device)
            consumer.wait_event(done)
            for tensor in made:
                tensor.record_stream(consumer)  # Or the allocator would reuse it while the step reads it.
            return arrival()

        return arrive

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        import torch

        if tensor.device.type == "cpu" and not tensor.is_pinned():
            # Torch's host allocator keeps pinned buffers, and reuses one only once its copy has finished.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        elif tensor.is_cuda:
            self._stream.wait_stream(torch.cuda.default_stream(tensor.device))
        self._made.append(tensor.to(self.device, non_blocking=True))
        return self._made[-1]

    def _finish(self, images: torch.Tensor) -> torch.Tensor:
        self._made.append(super()._finish(images))
        return self._made[-1]
