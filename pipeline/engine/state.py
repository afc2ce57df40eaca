"""The checkpoint format, and the comparison of a checkpoint with a pipeline."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from shardline.engine.running.runtime import Runtime
from shardline.sources.catalog import TABLE_CHOICE, TABLE_VALUES, Catalog
from shardline.sources.errors import StateError
from shardline.sources.hashing import digest
from shardline.sources.storage.commits import COMMIT

VERSION = 2
_MOST_DESCRIBED = 4
_LATER_FIELDS = ("countable_parts", "commits", "elastic", "shape", "consumed", "left", "carry", "members")
_CHECK = re.compile("#[0-9a-f]{8}")


@dataclass(frozen=True)
class State:
    """Where one reader is in one epoch.

    As JSON it is one flat object whose values hold no objects. torch.distributed.checkpoint flattens
    nested ones, and then loads only the keys that a fresh pipeline's state happens to have. It also refuses
    a checkpoint that lacks one of them, so the keys are those of version 1 for good: later fields go in "notes".

    Attributes:
        steps: Items delivered under the present layout.
        position: The last operator's position: `steps` again if it is countable, and None at the start.
        portable: Whether the position holds for every rank.
        countable_parts: Which inner positions are numbers, if the whole is not.
        layout: [world size, lanes, nodes].
        worker: [the DataLoader worker, how many there are].
        loader_seed: What DataLoader workers shuffled by, if they never heard of an epoch.
        history: [layout, settings, steps] for each earlier layout of this epoch that was countable, and its shape
            if the data has changed since.
        notes: [name, value] pairs that stages keep beside a position.
        stages: The signature of each stage that fixes the order.
        sources: [what was known, a description] for each listed source.
        commits: [a digest of its name, its commit] for each branch that is read on the Hub.
        shape: The sources and mixtures, as `planning.shape` has them.
        consumed: The rows of `accounting`.
        left: If it is not countable: [why not, or else] the records of all that this rank has not given.
        carry: This rank's share of what an earlier layout has left, as `resizing.carry_at` has it.
        members: In a merged state: the states of the ranks, compressed.
        complete: Works out the last four, which only a state that is saved needs. It is not stored.
    """

    epoch: int
    seed: int
    stages: list[str]
    sources: list[list[str]]
    settings: list[Any]
    layout: list[int]
    rank: int
    worker: list[int]
    loader_seed: int = 0
    steps: int = 0
    position: Any = None
    countable: bool = False
    portable: bool = True
    countable_parts: str = ""
    history: list[Any] = field(default_factory=list)
    notes: list[Any] = field(default_factory=list)
    commits: list[Any] = field(default_factory=list)
    elastic: bool = False
    members: str = ""
    shape: list[Any] = field(default_factory=list)
    consumed: list[Any] = field(default_factory=list)
    left: list[Any] = field(default_factory=list)
    carry: list[Any] = field(default_factory=list)
    complete: Callable[[State], State] | None = field(default=None, compare=False, repr=False)

    @property
    def begun(self) -> bool:
        """Whether anything of the epoch has been delivered."""
        return bool(self.position or self.history or self.carry or (self.members and not self.portable))

    def unchecked(self) -> State:
        """The state without the checks in its position."""
        return replace(
            self, position=_unchecked(self.position), left=_unchecked(self.left), carry=_unchecked(self.carry)
        )

    def to_json(self) -> dict[str, Any]:
        """A fresh dict, which shares nothing with this state."""
        own = dict(vars(self.complete(self) if self.complete else self))
        del own["complete"]
        later = [[f"@{name}", value] for name in _LATER_FIELDS if (value := own.pop(name))]
        own |= {"salt": own.pop("loader_seed"), "notes": [*self.notes, *later]}
        copy: dict[str, Any] = json.loads(json.dumps({"version": VERSION, **own}))
        return copy

    @staticmethod
    def from_json(saved: Any) -> State:
        """The state in `saved`, or a `StateError`."""
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise StateError("This is not what a shardline pipeline's state_dict() returned: it has no version.")
        if saved["version"] not in (1, VERSION):
            raise StateError(f"The state has version {saved['version']!r}, and this is {VERSION}. Upgrade shardline.")
        saved, values = _unpacked(saved), {}
        for entry in fields(State):
            kind = {"int": int, "bool": bool, "str": str, "Any": object}.get(str(entry.type), list)
            if entry.name == "complete" or (entry.name in _LATER_FIELDS and entry.name not in saved):
                continue
            if entry.name not in saved or not isinstance(saved[entry.name], kind):
                raise StateError(f"The state is damaged: its {entry.name!r} is missing or of the wrong type.")
            values[entry.name] = saved[entry.name]
        state = State(**json.loads(json.dumps(values)))
        shapes = (
            len(state.layout),
            len(state.worker),
            *map(len, state.sources),
            *(len(each[:3]) for each in state.history),
        )
        if shapes != (3, 2, *[2] * len(state.sources), *[3] * len(state.history)) or (
            state.steps < 0 or (state.countable and (state.position or 0) != state.steps)
        ):
            raise StateError("The state is damaged: its parts do not fit together. Use skip() to move a position.")
        if not all(map(_names_commit, state.commits)):
            raise StateError("The state is damaged: its 'commits' hold something that is no commit.")
        return state


def _unpacked(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The stored object with a key for each of its fields."""
    notes = saved.get("notes")
    if not isinstance(notes, list) or not all(
        isinstance(n, list) and len(n) == 2 and isinstance(n[0], str) for n in notes
    ):
        raise StateError("The state is damaged: its 'notes' are missing or of the wrong type.")
    later = {name[1:]: value for name, value in notes if name.startswith("@")}
    return {**saved, **later, "loader_seed": saved.get("salt"), "notes": [n for n in notes if n[0][1:] not in later]}


def _names_commit(entry: Any) -> bool:
    return isinstance(entry, list) and list(map(type, entry)) == [str, str] and bool(COMMIT.fullmatch(entry[1]))


def _unchecked(position: Any) -> Any:
    if not isinstance(position, list):
        return position
    return [_unchecked(part) for part in position if not (isinstance(part, str) and _CHECK.fullmatch(part))]


def describe_sources(runtime: Runtime) -> list[list[str]]:
    """`State.sources` for this pipeline. Of many sources, only digests are kept, so that states stay small."""
    catalogs = list(map(runtime.catalog, runtime.sources))
    show = digest if len(catalogs) > _MOST_DESCRIBED else lambda facts: json.dumps(facts, sort_keys=True)
    return [[catalog.known, "|".join([show(_facts(catalog)), *_of_tables(catalog)])] for catalog in catalogs]


def describes(description: str, catalog: Catalog) -> bool:
    """Whether `describe_sources` says this of the catalog, in either form, but for the values that tables give."""
    facts, _, choice = split_description(description)
    is_same = facts in (digest(_facts(catalog)), json.dumps(_facts(catalog), sort_keys=True))
    return is_same and choice == catalog.describe().get(TABLE_CHOICE, "")


def split_description(description: str) -> list[str]:
    """[the facts of the files, the values that tables give, what tables make of the order]."""
    return [*description.split("|"), "", ""][:3]


def _facts(catalog: Catalog) -> dict[str, Any]:
    facts = {name: fact for name, fact in catalog.describe().items() if name not in (TABLE_VALUES, TABLE_CHOICE)}
    return facts | {"samples per block": catalog.block}


def _of_tables(catalog: Catalog) -> list[str]:
    facts = [catalog.describe().get(name, "") for name in (TABLE_VALUES, TABLE_CHOICE)]
    return facts if any(facts) else []


def differences(theirs: State, ours: State, them: str, us: str) -> list[str]:
    """In words, each way in which two states come from other data or another order."""
    found = []
    if theirs.seed != ours.seed:
        found.append(f"the seed is {theirs.seed} {them} and {ours.seed} {us}")
    if theirs.stages != ours.stages:
        found.append(f"the stages that fix the order are {theirs.stages} {them} and {ours.stages} {us}")
    commits = dict(ours.commits)
    found += [
        f"a branch on the Hub is at commit {commit} {them} and {commits[branch]} {us} (start again, or name one in "
        "the URL: hf://datasets/OWNER/NAME@COMMIT/...)"
        for branch, commit in theirs.commits
        if commits.get(branch, commit) != commit
    ]
    for number, (their, our) in enumerate(zip(theirs.sources, ours.sources)):
        which = "the data" if len(ours.sources) == 1 else f"source {number}"
        (facts, *tables), (our_facts, *our_tables) = split_description(their[1]), split_description(our[1])
        if their[0] != our[0]:
            found.append(f"what is known of {which} is {their[0]!r} {them} and {our[0]!r} {us}")
        elif facts == our_facts and tables[1] != our_tables[1]:
            found.append(
                f"a table of {which}, or a function of it, keeps, weighs or groups other samples {them} than {us}"
            )
        elif facts == our_facts and tables != our_tables:
            found.append(f"a table that is joined to {which} has other values {them} than {us}")
        elif facts != our_facts and facts.startswith("{") and our_facts.startswith("{"):
            before, now = json.loads(facts), json.loads(our_facts)
            found += [
                f"{which} has {name} {before.get(name)!r} {them} and {now.get(name)!r} {us}"
                for name in sorted(before.keys() | now.keys())
                if before.get(name) != now.get(name)
            ]
        elif their[1] != our[1]:
            found.append(f"{which} has other files, sizes or counts")
    return found
