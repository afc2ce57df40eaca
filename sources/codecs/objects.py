"""Python objects, in msgpack and in pickle."""

from __future__ import annotations

import functools
import io
import operator
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgpack

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.stacks import Room
from shardline.sources.codecs.tensors import compact
from shardline.sources.codecs.text import as_builtin
from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits

_unpack = functools.partial(msgpack.unpackb, strict_map_key=False)


@dataclass(frozen=True)
class Msgpack(Decoder):
    """One msgpack value. Its maps may have numbers as keys."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        try:
            return _unpack(data)
        except (ValueError, TypeError) as error:
            raise DataError(f"Not one whole msgpack value: {str(error) or type(error).__name__}") from None

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        with suppress(ValueError, TypeError):
            return list(map(_unpack, fields))
        return super().decode_all(fields, seeds, limits, room)


@dataclass(frozen=True)
class Pickle(Decoder):
    """Any object, if `allow_pickle`; otherwise an error that names the option."""

    allow_pickle: bool = False

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        if not self.allow_pickle:
            raise UsageError(
                "This field is a pickle, and loading one can run any code. "
                "If you trust the data, pass allow_pickle=True to decode()."
            )
        return pickle.loads(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A tensor's own pickle holds its whole storage, under a name made from its address in memory.
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        tensor = compact(value)
        if tensor.dtype.is_floating_point and tensor.dtype not in (torch.half, torch.float, torch.double):
            bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
            return operator.methodcaller("view", tensor.dtype), (bits,)
        return torch.from_numpy, (tensor.numpy(),)


def encode_msgpack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=as_builtin))


def encode_pickle(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(value)
    return file.getvalue()
