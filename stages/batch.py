"""Batching and unbatching."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import check_count, check_function
from shardline.stages.base.buffers import BatchBuffers, Group, Work
from shardline.stages.base.items import Items, Padding, as_list
from shardline.stages.base.source import Source
from shardline.stages.base.stage import Composite, Fallible, Level, Part, PipelineStage, SampleStage
from shardline.stages.collate import Collator, marked_as_padding, uncollate


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Collating(Fallible, Composite):
    """The base of the stages that make batches: groups are formed in the caller, and collated in the pool."""

    collate: Callable[[list[Any]], Any] | None = None
    defaults: Mapping[str, Any] | None = None

    level: ClassVar[Level] = "rank"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function("collate", self.collate or print)

    def parts(self) -> tuple[PipelineStage, ...]:
        return self, Collate(self)

    def batch(self, members: Items, buffers: BatchBuffers | None) -> Any:
        """The batch of one group."""
        samples = as_list(members.values)
        return (self.collate or Collator(members.labels, buffers, self.defaults).collate)(samples)


class Collate(Part):
    """Turns each group into its owner's batch."""

    role, counted, skippable = "collate", True, False

    @property
    def runs_user_code(self) -> bool:
        return self.owner.collate not in (None, list)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self.owner.batch(*(group if isinstance(group, Group) else (group, None))) for group in values]


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Collating):
    """Collate each `size` items into a batch. See `Pipeline.batched`."""

    size: int
    drop_last: bool = field(default=False, kw_only=True)
    pad: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("The batch size", self.size)
        if self.drop_last and self.pad:
            raise UsageError("drop_last and pad are two ways to end an epoch. Choose one.")

    def signature(self) -> str:
        return "Batch"

    def setting(self) -> Any:
        return [int(self.size), bool(self.drop_last), bool(self.pad)]

    def with_setting(self, setting: Any) -> Batch:
        return replace(self, size=setting[0], drop_last=setting[1], pad=setting[2])

    def batch(self, members: Items, buffers: BatchBuffers | None) -> Any:
        batch = super().batch(members, buffers)
        if not self.pad:
            return batch
        import torch

        return marked_as_padding(batch, torch.tensor([isinstance(label, Padding) for label in members.labels]))


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(SampleStage):
    """Split each batch into its samples. See `Pipeline.unbatched`."""

    many = True

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [uncollate(batch) for batch in values]


def gives_batches(stages: Sequence[PipelineStage]) -> bool:
    """Whether the items after these stages are batches that one of them has made."""
    return isinstance(
        next((s for s in reversed(stages) if isinstance(s, (Collating, Unbatch, Source))), None), Collating
    )
