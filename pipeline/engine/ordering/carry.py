"""What the lanes of an earlier layout left of the epoch, where no count of steps can say it.

Each lane's position is turned into `Leftovers`: the samples that it had not read, and a remnant for each stage that
held items which it had not given. The leftovers of all lanes are pooled and dealt afresh. A new lane's state then
holds its own share, as a `Carry`, and nothing of the others'.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardline.stages.base.items import Items

# The facts that belong to no operator.
ADDED = "the addresses of the sources that were added"
LOSSY = "some remnants have fewer items than they had"
SALT = "what resampling draws by"


@dataclass
class Leftovers:
    """What some operators leave at their positions.

    Attributes:
        records: [kind, the operator's key, what it has to say], as JSON.
        passes: By source, how much of it these operators have got through in this epoch.
        obstacle: Why the rest cannot be dealt afresh, if so.
    """

    records: list[list[Any]] = field(default_factory=list)
    passes: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    obstacle: str = ""


class Carry:
    """The leftovers as one layout's operators see them. An operator that they do not name had nothing left.

    Attributes:
        facts: What holds for all lanes, by key.
        shares: Each lane's part, by key and lane. Those that are used up may be missing.
        pool: While the rest is being dealt: all lanes' records, by key.
        editions: While it is being dealt: by a source's name, the edition in which the records were made.
        revised: While it is being dealt: facts that are to take the place of others afterwards.
        reread: Gives the items of a remnant, in pieces.
    """

    reread: Callable[[Any], Iterator[Items]]

    def __init__(self, facts: Any = (), shares: Any = (), pool: dict[str, Any] | None = None) -> None:
        self.facts: dict[str, Any] = dict(facts)
        self.shares: dict[str, Any] = dict(shares)
        self.pool = pool
        self.editions: dict[str, Any] = {}
        self.revised: dict[str, Any] = {}
        self._prepared: dict[str, Any] = {}

    def pooled(self, key: str, prepare: Callable[[list[Any]], Any]) -> Any:
        """What `prepare` makes of an operator's pooled records. It runs once for all lanes."""
        if key not in self._prepared:
            self._prepared[key] = prepare((self.pool or {}).get(key, []))
        return self._prepared[key]

    def share(self, key: str, lane: int, deal: Callable[[], Any]) -> tuple[str, Any]:
        """The name of a lane's share, and the share, or None if it is used up."""
        name = f"{key}@{lane}"
        return name, deal() if self.pool is not None else self.shares.get(name)

    def to_json(self, shares: dict[str, Any], path: str = "") -> list[Any]:
        """These shares, and the facts of the operators under `path`."""
        facts = sorted((self.facts | self.revised).items())
        return [
            [[key, fact] for key, fact in facts if key.startswith(path) or key[0] != "/"],
            sorted(map(list, shares.items())),
        ]
