"""The contract of a built-in decoder, which lets the engine run it on threads and a chunk at a time."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import ShardlineWarning
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits
from shardline.sources.scope import current
from shardline.sources.storage.lazy import Encoded, read_whole


class Failed(NamedTuple):
    """What `decode_all` gives for a field that does not decode, so that the others need not be decoded again."""

    error: Exception


class Decoder:
    """Turns a field's bytes into a value. It is frozen, thread-safe, and draws only from its seed."""

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        return False

    @property
    def runs_user_code(self) -> bool:
        """Whether it calls code of the user's, which needs seeded global generators and holds the GIL."""
        return False

    @property
    def float_images(self) -> Sequence[int]:
        """For each image that it is known to give as floats already, the number of channels."""
        return ()

    @property
    def reads_ranges(self) -> bool:
        """Whether `decode` also takes a `LazyFile`, and reads only what it needs. Others are given all its bytes."""
        return False

    @property
    def reads_fields(self) -> bool:
        """Whether some of its arguments name fields of the sample, which `given` fills in."""
        return False

    def given(self, sample: Mapping[str, Any]) -> Decoder:
        """This decoder with the values of the fields that it names, from a sample whose other fields are decoded."""
        return self

    @property
    def companions(self) -> Mapping[str, bool]:
        """The sample's other fields that `accompany` sets, each with whether it wants that field undecoded."""
        return {}

    def accompany(self, sample: dict[str, Any], data: bytes, seed: int, limits: Limits) -> None:
        """Change the `companions` of a decoded sample to go with what `data` became."""

    def details(self) -> list[tuple[str, str]]:
        """For `explain`: its steps, and how each runs."""
        return []

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        """Decode one field, or raise an exception that says what is wrong with it."""
        raise NotImplementedError

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        """The same values as `decode` gives. An exception may stand in the place of one, as a `Failed`.

        If it raises, the engine finds the culprit with `decode`.
        """
        return [self.decode(data, seed, limits) for data, seed in zip(fields, seeds.tolist())]

    def __call__(self, data: Encoded, seed: int | None = None) -> Any:
        """Decode one field yourself. In a function that a pipeline calls, the seed comes from the sample."""
        if isinstance(data, Mapping):  # The Hub's form of a file.
            data = data["bytes"]
        if (scope := current.scope) is not None:
            seed = scope.seed_for(self, data) if seed is None else seed
        elif seed is None and self.is_random:
            message = "Outside a pipeline, a random decoder makes the same choice at every call. Pass seed=."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        limits = scope.limits if scope else Limits()
        return self.decode(cast(bytes, data) if self.reads_ranges else read_whole(data, limits), seed or 0, limits)
