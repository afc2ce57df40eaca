"""A plan in words."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator

from shardline.engine.planning.plan import Node, Plan
from shardline.engine.planning.promises import ALL, EQUAL_STEPS, LENGTH, ONCE, SAME_BATCHES
from shardline.sources.lazy_fields import LazyFields
from shardline.stages.base.source import Files
from shardline.stages.base.stage import Composite, Part
from shardline.stages.inputs.shards import ReadTar
from shardline.stages.planned import PlannedBy
from shardline.stages.ranks import SplitByRank
from shardline.stages.segments import Segments
from shardline.stages.tables import Join, Weigh, Where

_WIDEST_STAGE, _WIDTH = 56, 116
_ROLES = {"batch": "form the groups", "window": "sort each window", "pack": "cut the blocks"}


def explain(plan: Plan, ranks: SplitByRank, total: int | None) -> str:
    """A row for each stage, in the order in which a sample meets them, and then the promises and their losses.

    `total` is the number of items of all ranks, if that is known.
    """
    promises, world_size = plan.root.promises, plan.layout.world_size
    if not ranks.enabled:
        promises = promises.regaining(EQUAL_STEPS).losing(ranks, "gives every rank everything", "Enable it", ONCE)
    if ranks.lanes is None:
        promises = promises.losing(ranks, "has as many lanes as ranks", "Pass lanes= to the source", SAME_BATCHES)
    if ranks.lanes not in (None, plan.layout.lanes):
        promises = promises.losing(
            ranks, "has lanes that the world size does not divide", "Use one that does", SAME_BATCHES
        )
    if total and total % world_size and promises.holds(EQUAL_STEPS) and not promises.endless:
        promises = promises.losing(ranks, "has too few samples for its ranks", "Batch with pad=True", EQUAL_STEPS)
    table = [("Stage", "Works on", "Runs in"), *_rows(plan.root, plan, "")]
    widths = [max(len(row[column]) for row in table) for column in (0, 1)]
    lines = [f"World size {world_size}, lanes {plan.layout.lanes}.", ""]
    lines += [f"{stage:{widths[0]}}  {level:{widths[1]}}  {where}".rstrip() for stage, level, where in table]
    lines += ["", "Promises"]
    notes: dict[str, int] = {}
    for promise in ALL:
        cited = sorted({notes.setdefault(str(loss), len(notes) + 1) for loss in promises.lost.get(promise, ())})
        remark = ": it is endless" * (promise == LENGTH and promises.endless) + f" {cited}" * bool(cited)
        remark += ", unless you add .end_together() or .with_epoch(n)" * bool(cited and promise == EQUAL_STEPS)
        lines.append(f"  {'no ' if cited else 'yes'}  {promise}{remark}")
    notes_and_warnings = [*(f"[{n}] {note}" for note, n in notes.items()), *map("Warning: {}".format, plan.warnings)]
    notes_and_warnings += _on_threads(plan)
    lines += [""] * bool(notes_and_warnings)
    return "\n".join([*lines, *(textwrap.fill(text, _WIDTH, subsequent_indent="    ") for text in notes_and_warnings)])


def _on_threads(plan: Plan) -> list[str]:
    """What the user's functions lose on threads, or what they could gain there."""
    modes = {
        node.placement.parallel.mode
        for node in plan.root.walk()
        if node.placement.parallel and any(step.work.runs_user_code for step in (*node.member_steps, *node.steps))
    }
    if "threads" in modes:
        return [
            "On threads, your functions share their variables, and the global generators of random, NumPy and torch "
            "are not seeded. Only draws from sl.rng() are reproducible."
        ]
    if "auto" in modes and not getattr(sys, "_is_gil_enabled", lambda: True)():
        return [
            'This Python has no GIL. If your functions are thread-safe and draw only from sl.rng(), mode="threads" '
            "gives the same batches, with no processes to start and no copies."
        ]
    return []


def _rows(node: Node, plan: Plan, indent: str) -> Iterator[tuple[str, str, str]]:
    for index, upstream in enumerate(node.inputs):
        if names := node.stage.names if node.kind in ("mix", "sizes", "interleave", "concat") else None:
            cycles = ", in cycles" * (upstream.kind == "cycles" and upstream.number == node.number)
            yield f"{indent}source {names[index]!r}{cycles}:", "", ""
        yield from _rows(upstream, plan, indent + "  " * bool(names))
    level = "each lane" if node.placement.in_lane else "the rank"
    pool = "the caller" if node.pool == "caller" else f"{plan.workers} {node.pool.replace('ray', 'Ray actors')}"
    for index, step in enumerate((*node.member_steps, *node.steps)):
        role = f": {step.work.role}" if isinstance(step.work, Part) else ""
        how = ", on each group's members" * (index < len(node.member_steps)) + ", fused with the row above" * bool(
            index
        )
        yield _shown(indent, step.work) + role, level, pool + how
        for field, decoder in step.work.chosen_decoders().items():
            yield from ((f"{indent}  {field}: {name}", "", how) for name, how in decoder.details())
    if node.leaves_unfinished:
        yield f"{indent}(images are normalised by to_device, after the copy)", "", ""
    if node.kind == "close":
        yield f"{indent}(bad samples are left out)", "", ""
    elif node.kind == "fill":
        yield f"{indent}(a bad {'batch' if node.stage else 'sample'} is replaced by the next good one)", "", ""
    elif node.kind == "lanes" and plan.layout.lanes > plan.layout.world_size:
        yield f"{indent}(the rank takes from its lanes in turn)", "", ""
    elif node.kind not in ("samples", "lanes", "teacher") and node.stage is plan.stages[node.number]:
        role = f": {_ROLES[node.kind]}" if isinstance(node.stage, Composite) and node.kind in _ROLES else ""
        where = "a read-ahead thread, or the caller" if isinstance(node.stage, Files) else "the caller"
        yield _shown(indent, node.stage) + role, level, where
        if node.sends:
            what, _, why = node.sends.partition(": ")
            yield f"{indent}  (sends {what})", "", why
        for directive in node.stage.directives if isinstance(node.stage, Files) else ():
            if isinstance(directive, PlannedBy):
                yield f"{indent}  (gives groups, planned in windows of {directive.window:,})", "", "on the table"
            elif isinstance(directive, ReadTar) and (lazy := LazyFields.of(directive.lazy)):
                yield f"{indent}  (lazy: {', '.join(sorted(lazy.names))})", "", "read by whoever opens them"
            elif isinstance(directive, (Join, Segments, Where, Weigh)):
                yield _shown(indent + "  ", directive), "", "on the table"


def _shown(indent: str, stage: object) -> str:
    text = indent + repr(stage)
    return text if len(text) <= _WIDEST_STAGE else text[: _WIDEST_STAGE - 3] + "..."
