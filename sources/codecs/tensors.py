"""Torch tensors, in safetensors and in torch's own format."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.codecs.arrays import named_arrays, open_zip
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.limits import Limits


@dataclass(frozen=True)
class Safetensors(Decoder):
    """A dict of tensors, in the order of their names."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> dict[str, Any]:
        library = require("safetensors", "tensors")
        try:
            return dict(sorted(require("safetensors.torch", "tensors").load(data).items()))
        except library.SafetensorError as error:
            raise DataError(f"Not a whole safetensors file: {error}") from None


@dataclass(frozen=True)
class Torch(Decoder):
    """What `torch.save` wrote, on the CPU: only tensors and plain containers, unless `allow_pickle`."""

    allow_pickle: bool = False

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        import torch

        if not self.allow_pickle and torch.__version__ < "2.6":
            raise UsageError(
                "Before version 2.6, torch.load can run code from the data even with weights_only. "
                "Upgrade torch or, if you trust the data, pass allow_pickle=True to decode()."
            )
        if data.startswith(b"PK"):
            open_zip(data, limits).close()
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not self.allow_pickle)
        except pickle.UnpicklingError as error:
            raise DataError(
                "The file is damaged, or holds more than tensors and plain containers, and loading other "
                "objects can run any code. If you trust the data, pass allow_pickle=True to decode()."
            ) from error


def encode_safetensors(value: Any) -> bytes:
    tensors = {name: compact(array) for name, array in named_arrays(value).items()}
    return bytes(require("safetensors.torch", "tensors").save(tensors))


def encode_torch(value: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(_loadable(value), file)
    return file.getvalue()


def compact(value: Any) -> Any:
    """A CPU tensor with a storage of its own: torch would save all that a view was cut from."""
    import torch

    if not isinstance(value, torch.Tensor):
        return torch.from_numpy(np.array(value, order="C"))
    if value.layout != torch.strided:
        return value.detach().cpu().clone()
    return value.detach().cpu().clone(memory_format=torch.contiguous_format)


def _loadable(value: Any) -> Any:
    """`value` in the types that `weights_only` reads."""
    import torch

    if isinstance(value, torch.Tensor | np.ndarray):
        return compact(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {_loadable(key): _loadable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_loadable, value))
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    raise TypeError(f"a {type(value).__name__} could not be loaded safely; use a .pkl field for it")
