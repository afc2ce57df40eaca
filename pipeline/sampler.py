"""The orders of `sl.dataset`, for a DataLoader over a map-style dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import torch.utils.data

from shardline.builders.memory import OrderOptions, indices

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Sampler(torch.utils.data.Sampler[int]):
    """This rank's indices, in the order that `sl.dataset` has with the same arguments.

    The epoch advances after each whole pass, so `set_epoch` is needed only to choose one.

    Args:
        data: The dataset, or its length.
        shuffle: A full permutation in each epoch. True by default, as for `DistributedSampler`.
        endless: Go on for ever, with a fresh permutation in each pass.
        limit: Give each rank exactly this many indices in an epoch, in as many passes as that takes.
        options: As for `sl.dataset`. Under DDP, pass `pad` or `drop_last`, so that all ranks get as many.

    >>> list(sl.Sampler(5, shuffle=False, share="strided", drop_last=True, rank=0, world_size=2))
    [0, 2]
    """

    def __init__(
        self,
        data: int | Sized,
        *,
        shuffle: bool = True,
        endless: bool = False,
        limit: int | None = None,
        **options: Unpack[OrderOptions],
    ) -> None:
        self._indices = indices("Sampler", len(data) if isinstance(data, Sized) else data, shuffle, options)
        if endless or limit is not None:
            self._indices = self._indices.repeat(items=limit)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._indices.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self._indices.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The indices handed out so far. DataLoader workers run ahead of the loop: save a `StatefulDataLoader`'s."""
        return self._indices.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state."""
        self._indices.load_state_dict(state_dict)
