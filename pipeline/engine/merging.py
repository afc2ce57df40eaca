"""One state from those of all ranks."""

from __future__ import annotations

import base64
import json
import lzma
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardline.engine import accounting
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.running.chunks import END
from shardline.engine.state import State, differences
from shardline.sources.errors import StateError

_OWN = ("rank", "steps", "position", "countable", "portable", "countable_parts", "notes", "consumed", "left", "carry")


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from those of all ranks, which any pipeline loads on any world size.

    On the same world size each rank goes on as from its own state. On another, the rest of the epoch is dealt afresh,
    and gives every sample and every token once. Ranks that read the same share, as under tensor parallelism, may all
    be given. `sl.trainers.AllRanks` gathers and merges for you.

    >>> def build(rank, world_size):
    ...     return sl.dataset(range(20), rank=rank, world_size=world_size).select(lambda n: n % 2).shuffle(4)
    >>> ranks = [build(0, 2), build(1, 2)]
    >>> before = [next(iter(rank)) for rank in ranks]
    >>> state, alone = sl.merge_states(rank.state_dict() for rank in ranks), build(0, 1)
    >>> alone.load_state_dict(state)
    >>> sorted(before + list(alone))
    [1, 3, 5, 7, 9, 11, 13, 15, 17, 19]
    """
    if isinstance(states, Mapping):
        raise StateError("merge_states takes a list with the state of each rank, not one state.")
    members = _in_order([member for state in states for member in members_of(State.from_json(state))])
    first = next((member for member in members if member.begun), members[0])
    # A rank with fewer items may have left its loop, and be at the start of the next epoch.
    finished: dict[str, Any] = {
        "steps": ENDLESS if first.countable else first.steps,
        "position": ENDLESS if first.countable else END,
    }
    finished |= {"portable": False, "notes": [], "left": [], "carry": []}
    for number, member in enumerate(members):
        if member.epoch == first.epoch + 1 and first.begun and not member.begun:
            rows = [[*row[:3], 0, row[3]] for row in member.consumed] if not first.epoch else member.consumed
            members[number] = member = replace(first, **finished, rank=number, consumed=rows)
        _check_alike(first, member)
    own = [{name: getattr(member, name) for name in _OWN} for member in members]
    packed = base64.b64encode(lzma.compress(json.dumps(own, separators=(",", ":")).encode(), preset=2)).decode()
    consumed = accounting.summed(member.consumed for member in members)
    return replace(
        first,
        rank=0,
        position=None,
        countable=False,
        portable=not first.begun,
        notes=[],
        left=[],
        carry=[],
        consumed=consumed,
        members=packed,
    ).to_json()


def members_of(state: State) -> list[State]:
    """The state of each rank in a merged one. Any other is its own only member."""
    if not state.members:
        return [state]
    try:
        return [
            replace(state, **own, members="") for own in json.loads(lzma.decompress(base64.b64decode(state.members)))
        ]
    except (ValueError, TypeError, lzma.LZMAError):
        raise StateError("The merged state is damaged: its ranks' positions cannot be unpacked.") from None


def _in_order(states: list[State]) -> list[State]:
    if not states:
        raise StateError("merge_states needs the state of each rank, and got none.")
    by_rank, world_size = dict[int, State](), states[0].layout[0]
    for state in states:
        if state.worker[1] > 1 or state.loader_seed:
            raise StateError("The states of DataLoader workers cannot be merged. Use .parallel() in their place.")
        known = by_rank.setdefault(state.rank, state)
        if any(
            getattr(known, name) != getattr(state, name) for name in ("epoch", "seed", "sources", "layout", "position")
        ):
            raise StateError(
                f"Two different states are both those of rank {state.rank}. Merge only the states that the ranks of "
                "one pipeline had at one step."
            )
    if missing := sorted(set(range(world_size)) - set(by_rank)):
        raise StateError(f"merge_states needs the states of all {world_size} ranks, and lacks rank {missing[0]}'s.")
    return [by_rank[rank] for rank in sorted(by_rank)]


def _check_alike(first: State, other: State) -> None:
    them, us = f"on rank {first.rank}", f"on rank {other.rank}"
    found = differences(first, other, them, us)
    for name in ("epoch", "layout", "settings", "history", "elastic"):
        if getattr(first, name) != getattr(other, name):
            found.append(f"the {name} is {getattr(first, name)} {them} and {getattr(other, name)} {us}")
    if first.carry and other.position not in (END, ENDLESS) and first.carry[2] != (other.carry or [0, 0, None])[2]:
        found.append("they went on from different checkpoints")
    if found:
        raise StateError(f"These states are not from the ranks of one run: {'; '.join(found)}.")
