"""A plan in words."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from shardline.engine.planning.plan import Node, Plan
from shardline.engine.planning.promises import ALL, LENGTH, POSITION
from shardline.stages.base.source import Files

_WIDEST_STAGE, _WIDTH = 56, 116


def explain(plan: Plan) -> str:
    """A row for each stage, in the order in which a sample meets them, and then the promises."""
    table = [("Stage", "Works on", "Runs in"), *_rows(plan.root, plan, "")]
    widths = [max(len(row[column]) for row in table) for column in (0, 1)]
    lines = [f"World size {plan.layout.world_size}, lanes {plan.layout.lanes}.", ""]
    lines += [f"{stage:{widths[0]}}  {level:{widths[1]}}  {where}".rstrip() for stage, level, where in table]
    lines += ["", "Promises"]
    for promise in ALL:
        loss = plan.root.promises.lost.get(promise)
        endless = ": it is endless" * (promise == LENGTH and plan.root.promises.endless)
        lines.append(f"  {'no ' if loss else 'yes'}  {promise}{endless}")
        lines += textwrap.wrap(str(loss or ""), _WIDTH, initial_indent=" " * 7, subsequent_indent=" " * 7)
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in plan.warnings)])


def _rows(node: Node, plan: Plan, indent: str) -> Iterator[tuple[str, str, str]]:
    for index, upstream in enumerate(node.inputs):
        if names := getattr(node.stage, "names", None) if node.kind in ("mix", "interleave", "concat") else None:
            yield f"{indent}source {names[index]!r}:", "", ""
        yield from _rows(upstream, plan, indent + "  " * bool(names))
    level = "each lane" if node.placement.in_lane else "the rank"
    steps = (*node.member_steps, *node.steps)
    pool = "the caller" if node.pool == "caller" else f"{plan.workers} {node.pool}"
    for index, step in enumerate(steps):
        fused = ", fused with the row above" if index else ""
        members = ", on a batch's members" * (index < len(node.member_steps))
        yield _shown(indent, step.work), level, pool + members + fused
    if node.kind == "read":
        where = "a read-ahead thread, or the caller" if isinstance(node.stage, Files) else "the caller"
        yield _shown(indent, node.stage), level, where
    elif node.kind == "batch":
        dealt = ", which deals whole batches to DataLoader workers" * node.promises.holds(POSITION)
        yield _shown(indent, node.stage), level, f"the caller: forms the groups{dealt}"
    elif node.kind == "lanes" and plan.layout.lanes > plan.layout.world_size:
        yield f"{indent}(the rank takes from its lanes in turn)", "", ""
    elif node.kind not in ("samples", "lanes", "teacher"):
        yield _shown(indent, node.stage), level, "the caller"


def _shown(indent: str, stage: object) -> str:
    text = indent + repr(stage)
    return text if len(text) <= _WIDEST_STAGE else text[: _WIDEST_STAGE - 3] + "..."
