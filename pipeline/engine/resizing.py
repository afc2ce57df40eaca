"""Hands the rest of an epoch that is not countable to another layout or other data. See `ordering.carry`."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, cast

from shardline.engine.binder import Binder
from shardline.engine.changes import added_addresses, history_after_change, without_gone
from shardline.engine.migration import upgraded_notes
from shardline.engine.operators.base import Operator, leave, shares_at
from shardline.engine.operators.epochs import Cycles, FixedEpoch
from shardline.engine.operators.source import Read
from shardline.engine.ordering.carry import ADDED, LOSSY, SALT, Carry, Leftovers
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.draws import OUTLASTS_COUNTS
from shardline.engine.planning.plan import Node, Plan
from shardline.engine.running.chunks import END, Position
from shardline.engine.state import State
from shardline.sources.errors import StateError
from shardline.sources.hashing import digest


def leftovers(operator: Operator, position: Position) -> Leftovers:
    """What a rank's operator has not given."""
    leave(operator, position, left := Leftovers())
    return left


def carry_at(operator: Operator, state: State) -> list[Any]:
    """The state's carry, with only what this rank still needs at its position.

    It is [[facts, shares], the origins of remnants, what tells this dealing from others]. An origin is
    [its name, its layout, its settings, its shape, whether the data has changed since].
    """
    if (carry := operator.reader.carry) is None:
        return []
    shares = shares_at(operator, state.position)
    text = json.dumps(shares)
    return [carry.to_json(shares), [origin for origin in state.carry[1] if origin[0] in text], state.carry[2]]


def dealt_afresh(binder: Binder, members: list[State], ours: State, has_changed: bool) -> State:
    """`ours`, which is at the start of the epoch, with its share of what all of `members` have left."""
    first = next(member for member in members if member.begun)
    carrier = next((member for member in members if member.carry), first)  # A rank that has finished has none.
    shape = first.shape if has_changed else ours.shape
    plan, origin = binder.plan(first.layout, first.settings, shape), [first.layout, first.settings, shape]
    name, pool = "origin " + digest(origin)[:8], defaultdict[tuple[str, str], list[Any]](list)
    for member in members:
        for kind, key, record in _records(binder, replace(member, shape=shape), plan, name):
            pool[kind, key].append(record)
    facts = _cycles(binder, replace(carrier, shape=shape), plan, pool) | _facts(pool)
    origins = {each[0]: each for member in members if member.carry for each in member.carry[1]}
    origins = {
        key: [*each[:4], each[4] or has_changed] for key, each in (origins | {name: [name, *origin, False]}).items()
    }
    dealing = digest([name, carrier.carry[2:], [member.position for member in members[:8]], [m.steps for m in members]])
    facts[SALT] = dealing
    if any(each[4] for each in origins.values()):
        facts[LOSSY] = True
    if has_changed:
        facts[ADDED] = added_addresses(shape, ours.shape)
    carry = Carry(
        facts, pool={key: records for (kind, key), records in pool.items() if kind in ("held", "spans", "portions")}
    )
    carry.editions = {node.name: node.edition for node in plan.root.walk() if node.edition and has_changed}
    history = first.history
    if has_changed:
        origins = {key: [*each[:3], without_gone(each[3], ours.shape), each[4]] for key, each in origins.items()}
        history = history_after_change(history, shape, ours.shape)
    state = replace(ours, history=history, portable=False, carry=[[], list(origins.values()), dealing])
    operator = binder.bind(state, carry=carry)
    return replace(state, carry=carry_at(operator, state), countable_parts=operator.reader.plan.countable_parts())


def _records(binder: Binder, member: State, plan: Plan, origin: str) -> list[list[Any]]:
    """What a rank has left. Its own remnants are told their origin, and the notes that they need."""
    notes = member.notes if member.countable_parts else upgraded_notes(member.notes, member.settings, plan)
    if member.left:
        obstacle, records = member.left
    else:
        left = leftovers(binder.bind(replace(member, notes=notes), plan=plan), member.position)
        obstacle, records = left.obstacle, left.records
    if obstacle:
        raise StateError(
            f"The rest of the epoch cannot be dealt afresh. {obstacle} Until then, keep the world size and the data."
        )
    # A note matters only while a mixture has drawn by other weights than those that were saved.
    weights = [setting for setting in member.settings if len(setting) == 2]  # A batch's setting is longer.
    notes = [[n, own] for n, own in notes if own is True or any(e[1] != weights[int(n.split()[1])] for e in own)]
    return [
        [kind, key, [[*record[0], origin, notes], *record[1:]] if kind == "held" and len(record[0]) == 3 else record]
        for kind, key, record in records
    ]


def _cycles(binder: Binder, first: State, plan: Plan, pool: dict[tuple[str, str], list[Any]]) -> dict[str, Any]:
    """For each cycled input: the first cycle with anything left, and the first that no lane has touched.

    A lane that is behind the others leaves its shares of the cycles between. Those are added to the pool.
    """
    facts: dict[str, Any] = {}
    history = binder.bind(first, plan=plan).reader.history if first.history else binder.history(first)
    while waiting := [key for kind, key in pool if kind == "cycles" and key not in facts]:
        key = min(waiting, key=lambda key: key.count("/"))  # The outer ones first, as they may add inner ones.
        records = pool["cycles", key]
        (_, _, lanes, _, _), _, _, cycles = records[0]
        # A lane without a record has finished them all.
        untouched = max(record[2] for record in records) if len(records) == lanes or cycles > 1 << 40 else cycles
        facts[key] = [min(record[1] for record in records), untouched]
        if not (behind := [record for record in records if record[2] < untouched]):
            continue
        # The cycles that a lane has not entered are in no carry, but the facts set where they begin.
        own = next((Carry(member[0]) for member in first.carry[:1] if key in dict(member[0])), None)
        operator = binder.bind_part(plan, history, first.epoch, behind[0][0], carry=own)
        operator = operator.upstream if isinstance(operator, FixedEpoch) else operator
        for cycle in range(min(record[2] for record in behind), untouched) if isinstance(operator, Cycles) else ():
            lanes = [where[1] for where, _, begun, _ in behind if begun <= cycle]
            for kind, inner, record in _untouched(cast(Cycles, operator), cycle, lanes).records:
                pool[kind, inner].append(record)
    return facts


def _untouched(cycles: Cycles, cycle: int, lanes: list[int]) -> Leftovers:
    """What some lanes leave of a cycle that they have not begun."""
    left, inner = Leftovers(), cycles.cycle_of_lane(cycle, lanes[0])
    while inner.node.kind in ("samples", "shuffle", "window", "pack", "fill", "close"):
        inner = inner.upstream
    reader = inner.reader
    # A source by itself needs no operator for each lane, which would be slow for a thousand.
    if isinstance(inner, Read) and inner.count != ENDLESS and reader.layout.nodes == 1 and not reader.history.earlier:
        inner.leave_untouched(lanes, left)
    else:
        for lane in lanes:
            leave(cycles.cycle_of_lane(cycle, lane), None, left)
    return left


def _facts(pool: dict[tuple[str, str], list[Any]]) -> dict[str, Any]:
    """What holds for all lanes, from what each has said."""
    facts: dict[str, Any] = {}
    for (kind, key), records in pool.items():
        if kind == "held":
            facts[key] = sum(stop - start for _, start, stop in records)
        elif kind == "mix":
            quotas = sum((Counter(dict(own)) for _, own in records), Counter[int]())
            slots = [slot for slot, _ in records[0][1]]
            facts[key] = [sum(drawn for drawn, _ in records) // len(records), [[slot, quotas[slot]] for slot in slots]]
        elif kind in ("most", "order", "same"):
            facts[key] = max(records) if kind == "most" else records[0]
    return facts


def lanes_dealt(binder: Binder, members: list[State], ours: State) -> State | None:
    """`ours` with the positions of its lanes, if the members are of an elastic plan on the same lanes."""
    plan, (world_size, lanes, _) = binder.plan(ours.layout, shape=ours.shape), ours.layout
    first = next((member for member in members if member.position not in (None, END)), None)
    above = _above_lanes(plan.root)
    if first is None or above is None or not plan.elastic or first.layout[1] != lanes:
        return None
    positions, turns, old = dict[int, Position](), 0, first.layout[0]
    for member in members:
        inner = _inner(above, member.position)
        turn, own = (0, [inner] * (lanes // old)) if inner in (None, END) else inner
        positions |= dict(zip(range(member.rank, lanes, old), own))
        turns += turn
    # The lanes take their turns in order, so the next is the same on any world size.
    mine = range(ours.rank, lanes, world_size)
    turn = sum(lane < turns % lanes for lane in mine) % len(mine)
    notes = {name: note for member in members for name, note in member.notes}
    notes = {name: note for name, note in notes.items() if name == OUTLASTS_COUNTS or int(name.split()[-1]) in mine}
    state = replace(
        ours,
        position=_around(above, first.position, [turn, [positions[lane] for lane in mine]]),
        steps=first.steps,
        history=first.history,
        portable=False,
        countable_parts=plan.countable_parts(),
        notes=list(map(list, notes.items())),
    )
    if carries := [member.carry for member in members if member.carry]:
        facts, shares = ({key: value for carry in carries for key, value in carry[0][side]} for side in (0, 1))
        origins = {origin[0]: origin for carry in carries for origin in carry[1]}
        state = replace(
            state, carry=[[list(facts.items()), list(shares.items())], list(origins.values()), carries[0][2]]
        )
        state = replace(state, carry=carry_at(binder.bind(state), state))
    return state


def _above_lanes(node: Node) -> list[str] | None:
    """The kinds of the operators that wrap the lanes' position, from the last. None if one holds items."""
    if node.kind == "lanes":
        return []
    passes_on = node.kind in ("device", "fill") or (node.kind == "samples" and not node.expands)
    if not passes_on and node.kind not in ("batch", "epoch", "slice", "together"):
        return None
    inner = _above_lanes(node.inputs[0])
    return inner if passes_on or inner is None else [node.kind, *["cycles"] * (node.kind == "epoch"), *inner]


def _inner(above: list[str], position: Position) -> Position:
    for kind in above:
        position = position if position in (None, END) else position[kind == "cycles"]
    return position


def _around(above: list[str], model: Position, inner: Position) -> Position:
    """The position `model`, with another for the lanes."""
    if not above or model == END:
        return inner
    if above[0] == "cycles":
        return [model[0], _around(above[1:], model[1], inner)]
    # The position before `end_together`'s latest item was that of other lanes.
    return [_around(above[1:], model[0], inner), None if above[0] == "together" else model[1]]
