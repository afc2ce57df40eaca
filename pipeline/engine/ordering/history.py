"""What earlier layouts of this epoch delivered, so that a new layout gets exactly the rest.

A state lists its epoch's layouts and how many steps each ran. Each is bound again without I/O, and its
steps are traced back to the sources by `Operator.mark_delivered`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shardline.engine.ordering.order import Order
from shardline.engine.ordering.spans import complement, union

_ORDERS_KEPT = 256
Value = TypeVar("Value")


class History:
    """The records that one layout's operators leave, each under its key, and those of the layouts before it.

    With `of_all_ranks`, every rank of one plan is about to be bound, and what is the same for them all is kept.
    """

    def __init__(self, previous: History | None = None, of_all_ranks: bool = False) -> None:
        self._common: dict[Hashable, Any] | None = {} if of_all_ranks else None
        self.earlier: list[History] = [*previous.earlier, previous] if previous else []
        self._records: dict[Hashable, list[Any]] = {}
        self._orders: dict[Hashable, Order] = {}

    def common(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gives, which must be the same for every rank."""
        if self._common is None:
            return make()
        if key not in self._common:
            self._common[key] = make()
        value: Value = self._common[key]
        return value

    def forget_common(self) -> None:
        """An earlier layout's deliveries have just been traced, which changes what is left."""
        self._common = None if self._common is None else {}

    def add(self, key: Hashable, record: Any) -> None:
        """Keep one reader's record."""
        self._records.setdefault(key, []).append(record)

    def before(self, key: Hashable) -> list[list[Any]]:
        """The readers' records from each earlier layout that has any, oldest first."""
        return [history._records[key] for history in self.earlier if key in history._records]

    def remaining(
        self,
        key: Hashable,
        whole: Callable[[], Order],
        revise: Callable[[Order], Order] | None = None,
        edition: str = "",
    ) -> Order:
        """What is left of a source's order. Its records are (order, delivered positions in it).

        `revise` brings what an earlier layout left up to this `edition` of the data.
        """
        earlier = self.before(key)
        key = (key, len(earlier), edition)
        # A cycle keeps the order that the first layout to plan it gave it. Stored states rest on that.
        if planned := [history._orders[key] for history in self.earlier if key in history._orders]:
            return planned[0]
        if key not in self._orders:
            # All lanes share one order, but an endless source must not keep one for every cycle.
            if len(self._orders) >= _ORDERS_KEPT:
                del self._orders[next(iter(self._orders))]
            if earlier:
                order: Order = earlier[-1][0][0]
                order = order.select(complement(union(spans for _, spans in earlier[-1]), order.size))
                self._orders[key] = revise(order) if revise else order
            else:
                self._orders[key] = whole()
        return self._orders[key]
