"""How a built-in stage is given many values at a time, among which there may be holes and bad samples."""

from __future__ import annotations

from typing import Any

from shardline.engine.running.faults import Fault
from shardline.sources.errors import is_fatal
from shardline.sources.storage.turns import Turns
from shardline.stages.base.buffers import Group, Work
from shardline.stages.base.items import HOLE, Items, filled
from shardline.stages.base.stage import PartlyDone


def without_holes(group: Group | Items) -> Any:
    """The group with repeats of its good members in its holes, or a hole if it has no good member."""
    members = group.members if isinstance(group, Group) else group
    if not (holes := members.holes()) or len(holes) == len(members):
        return HOLE if holes else group
    if not isinstance(group, Group):
        return filled(members)
    group.buffers.vacant = holes
    return Group(filled(members), group.buffers)


def apply_around(
    holes: list[int], stage: Any, values: list[Any], work: Work, skips: bool
) -> tuple[list[Any], list[Fault]]:
    """`apply_all` on each stretch between the holes, so that every image still goes to its own row of the batch."""
    results, faults = list[Any](), list[Fault]()
    for start, stop in zip([0, *(hole + 1 for hole in holes)], [*holes, len(values)]):
        own = work.part(start, stop) if holes else work
        try:
            results += stage.apply_all(values[start:stop] if holes else values, own) if stop > start else []
        except PartlyDone as done:
            if done.stage is not stage:
                raise
            results += done.results
            for number in sorted(done.errors):
                faults.append(Fault(start + number, work.labels[start + number], done.errors[number]))
                results[start + number] = HOLE
                if not skips:
                    return results[: start + number + 1], faults
        results += [[] if stage.many else HOLE] * (stop < len(values))
    return results, faults


def apply_apart(turns: Turns, stage: Any, values: list[Any], work: Work, skips: bool) -> tuple[list[Any], list[Fault]]:
    """`apply_all` on each value by itself, and on many at once, for a stage that waits for a server."""
    errors = dict[int, Exception]()

    def apply(number: int) -> Any:
        if values[number] is HOLE or (not skips and min(errors.copy(), default=number) < number):
            return HOLE
        try:
            return stage.apply_all([values[number]], work.part(number, number + 1))[0]
        except Exception as error:
            errors[number] = error
            return HOLE

    results, faults = turns.each(apply, range(len(values))), list[Fault]()
    for number in sorted(errors):
        faults.append(Fault(number, work.labels[number], errors[number]))
        if not skips or is_fatal(errors[number]):
            return results[: number + 1], faults
    return results, faults
