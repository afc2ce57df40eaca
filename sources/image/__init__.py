"""Image decoders, for `pipeline.decode(jpg=...)`. They need the `image` extra."""

from shardline.sources.image.crops import center_crop, random_resized_crop, resize
from shardline.sources.image.deferred import on_device
from shardline.sources.image.fusing.decoder import fuse
from shardline.sources.image.whole import pil, size, tensor

__all__ = ["center_crop", "fuse", "on_device", "pil", "random_resized_crop", "resize", "size", "tensor"]
