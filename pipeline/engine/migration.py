"""Brings states of earlier versions up to date."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from shardline.engine.ordering.draws import OUTLASTS_COUNTS, note_name
from shardline.engine.planning.plan import Node, Plan
from shardline.sources.errors import ShardlineWarning, StateError
from shardline.sources.hashing import digest


def upgraded_notes(notes: list[Any], settings: list[Any], plan: Plan) -> list[Any]:
    """The notes under today's names. Version 1 named a note by how its mixture looked, so that siblings shared one."""
    numbers = [number for number, stage in enumerate(plan.stages) if stage.setting() is not None]
    renamed, setting_of = dict(notes), dict(zip(numbers, settings))
    for node, path in _mixtures(plan.root, ()):
        if node.stage.until == "first":
            renamed[OUTLASTS_COUNTS] = True
        old = f"mix {digest([node.stage.signature(), node.stage.names, len(path)])[:6]} "
        for name, entries in ((name, entries) for name, entries in notes if name.startswith(old)):
            own = [entry for entry in entries if all(ours in (None, its) for ours, its in zip(path, entry[0][0]))]
            renamed.pop(name, None)
            renamed[note_name(plan.mixture_index(node), int(name.removeprefix(old)))] = own
            if own != entries and node.stage.setting() != setting_of[node.number]:
                raise StateError(
                    f"The state does not say how far {node.stage!r} had drawn, so its weights cannot change now. "
                    "Resume with the old ones and save again."
                )
            if None in path and any(entry[1] != node.stage.setting() for entry in entries if entry not in own):
                message = (
                    f"When this state was saved, {node.stage!r} may have been drawing by a sibling's weights. It now "
                    "keeps its own, so samples that a later shuffle or window then held may be lost or repeated, once."
                )
                warnings.warn(message, ShardlineWarning, stacklevel=2)
    return [list(note) for note in renamed.items()]


def _mixtures(node: Node, path: tuple[int | None, ...]) -> Iterator[tuple[Node, tuple[int | None, ...]]]:
    """Each mixture with its path, in which None stands for the number of a cycle."""
    path += node.path
    if node.kind == "mix":
        yield node, path
    for upstream in node.inputs:
        yield from _mixtures(
            upstream, (*path, node.placement.order_index, None) if node.kind in ("cycles", "epoch") else path
        )
