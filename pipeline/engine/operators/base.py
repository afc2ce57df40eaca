"""An operator is a plan's node, bound to one reader. A stream is an operator opened at a position."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.spans import Spans
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import END, NOTHING, After, Chunk, Chunks, Mark, Position, bare
from shardline.sources.errors import ShardlineError, StateError
from shardline.sources.hashing import derive
from shardline.stages.base.items import Items

Input = Callable[[Reader], "Operator"]
"""Binds one of a node's inputs."""

OPEN_ENDED = -1
"""How many items an operator holds, if they are the rest of a generator."""

_WORRYING = 10_000


def common_seed(node: Node, reader: Reader, *parts: int | str) -> int:
    """A seed for this stage, epoch and cycle, on which all readers agree."""
    return derive(node.placement.seed, reader.epoch, *reader.path, node.placement.order_index, *parts)


def own_seed(node: Node, reader: Reader, *parts: int | str) -> int:
    """A seed for this stage, epoch and cycle that is this reader's alone."""
    return common_seed(node, reader, reader.loader_seed, reader.lane, reader.worker, *parts)


def history_key(node: Node, reader: Reader, name: str = "") -> Hashable:
    """Names what a node records in the history. It is the same for every reader and layout."""
    return node.number, reader.path, name or node.kind


def carry_key(node: Node, reader: Reader, name: str = "") -> str:
    """Names what a node leaves to another layout. Unlike its number, it stays when a `map` is added at a resume."""
    return f"{path_key(reader)}{name}:{node.name}"


def path_key(reader: Reader) -> str:
    """How the `carry_key` of every operator that this reader leads to begins."""
    return "/" + "".join(f"{step}/" for step in reader.path)


def whereabouts(operator: Operator) -> list[Any]:
    """What it takes to bind an operator again by itself."""
    reader = operator.reader
    return [operator.node.name, reader.lane, reader.lanes, reader.rotation % reader.layout.lanes, list(reader.path)]


def leave(operator: Operator, at: Position, left: Leftovers) -> None:
    """Note what an operator has not given at a position of its stream."""
    if at == END:
        operator.leave_nothing(left)
    else:
        operator.leave(_opened(operator, at), left)


def shares_at(operator: Operator, at: Position) -> dict[str, Any]:
    """The shares of a `Carry` that an operator still needs, to go on from a position of its stream."""
    return {} if at == END or operator.reader.carry is None else operator.share_at(_opened(operator, at))


def _opened(operator: Operator, at: Position) -> Position:
    return (operator.seek(at) if at else None) if operator.countable else at


def count_passes(node: Node, times: float, left: Leftovers) -> None:
    """Note that all of a node's items were given, so many `times`."""
    if node.kind == "read":
        left.passes[node.number] += times
    for upstream in node.inputs:
        count_passes(upstream, times * ((node.stage.epochs or 1) if node.kind == "cycles" else 1), left)


def as_check(digest: int) -> str:
    """A hash of what a stage holds, as it is kept at the end of a position."""
    return f"#{int(digest) & 0xFFFFFFFF:08x}"


class Operator:
    """What one reader gets from a node in one epoch. Making one reads no sample.

    Unless a subclass says otherwise, it gives one item for each item of `upstream`, and shares its positions.

    Attributes:
        count: The items that this reader gets, if known; `ENDLESS` if they never end.
        total: The same over all readers. They are dealt in turn: `count == reader.share(total)`.
        countable: Whether a position follows from the number of items taken. It then *is* that number.
        patience: How many `unit`s in a row may give nothing before an endless stream is taken for empty.
    """

    upstream: Operator
    count: int | None = None
    total: int | None = None
    countable = False
    patience, unit = 1_000_000, "samples"

    def __init__(self, node: Node, reader: Reader, upstream: Operator | None = None, keeps_count: bool = True) -> None:
        self.node, self.reader = node, reader
        if upstream is not None:
            self.upstream = upstream
            if keeps_count or upstream.count == ENDLESS:
                self.count, self.total = upstream.count, upstream.total
            self.countable = keeps_count and upstream.countable

    def chunks(self, at: Position) -> Chunks:
        """Yield everything after `at`, which is None at the start."""
        return self.upstream.open(at).rest()

    def seek(self, taken: int) -> Position:
        """If countable: what `chunks` needs in order to go on after `taken` items."""
        return taken

    def mark_delivered(self, taken: Spans) -> None:
        """If countable: record in the reader's history that these items were delivered."""
        self.upstream.mark_delivered(taken)

    def inputs_at(self, at: Position) -> Sequence[tuple[Operator, Position]]:
        """The operators that `chunks(at)` opens, now or later, and where."""
        return [(self.upstream, at)]

    def leave(self, at: Position, left: Leftovers) -> None:
        """Note all that `chunks(at)` would give, without reading anything."""
        for operator, position in self.inputs_at(at):
            leave(operator, position, left)

    def leave_nothing(self, left: Leftovers) -> None:
        """Note that its stream has ended."""
        count_passes(self.node, 1 / self.reader.lanes, left)

    def share_at(self, at: Position) -> dict[str, Any]:
        """The shares of the reader's carry that `chunks(at)` needs."""
        return {k: v for operator, position in self.inputs_at(at) for k, v in shares_at(operator, position).items()}

    def held_at(self, at: Position) -> Items:
        """If it can hold items: those that it holds at `at`, read again."""
        raise NotImplementedError

    def pieces_held_at(self, at: Position) -> Iterator[Items]:
        """The same, in several pieces if they are `OPEN_ENDED`."""
        yield self.held_at(at)

    def leave_held(self, at: Position, count: int | None, left: Leftovers) -> None:
        """Note a remnant: the `count` items that `held_at(at)` gives."""
        reader, node = self.reader, self.node
        if count is None:
            left.obstacle = (
                f"The state is from a release that did not note what {node.stage!r} held. Resume on the same world "
                "size, and save again once every open window has been finished."
            )
        elif count:
            carried = reader.carry and reader.carry.to_json(self.share_at(at), path_key(reader))
            # If a source that has ended is removed, only what `holding` adds can show where it ended.
            remnant = [whereabouts(self), at if repr(END) in repr(at) else bare(at), carried]
            name = "open" if count == OPEN_ENDED else "held"  # The rest of a generator is dealt as one item.
            left.records.append(["held", carry_key(node, reader, name), [remnant, 0, abs(count)]])

    def open(self, at: Position = None) -> Stream:
        """A stream of everything after `at`."""
        return Stream(self, at)

    @property
    def length(self) -> int | None:
        """`count`, if it is known and finite."""
        return None if self.count is None or self.count >= ENDLESS else self.count

    def changed(self, what: str) -> StateError:
        """The error for a resume that reads `what` again, and does not find what the position's check says."""
        plan, named = self.reader.plan, {self.node.number}
        for node in self.node.walk():
            named |= {step.number for step in (*node.member_steps, *node.steps)}
            named |= {node.number} if node.kind in ("generate", "iterate", "generator", "window") else set()
        suspects = ", ".join(repr(plan.stages[number]) for number in sorted(named))
        return StateError(
            f"The state does not fit this pipeline, and going on would lose and repeat samples: {what} is not as it "
            f"was. The data or what on_error skips has changed, or one of these stages: {suspects}. Resume with them "
            f"as they were. Or accept that, with load_state_dict(state, strict=False), or start the epoch afresh with "
            f"set_epoch({self.reader.epoch})."
        )

    def guard(self, fruitless: int) -> None:
        """Hear that an endless stream has given nothing for so much work, which must not go on for ever."""
        if fruitless < min(self.patience, _WORRYING):
            return
        reader, source = self.reader, next(self.node.walk())
        stages = ", ".join(repr(step.work) for step in self.node.steps) or repr(self.node.stage)
        said = f"{stages}{f' over {source.stage!r}' * (source is not self.node)} gave nothing for"
        if fruitless >= self.patience:
            skipped = (f" Samples were skipped, such as: {m.last_skip}" for m in reader.runtime.meters if m.skips)
            raise ShardlineError(
                f"{said} {self.patience:,} {self.unit} in a row, so an endless stream stays empty on reader "
                f"{reader.number} of {reader.readers}. Check that the data has samples, that the filters let some "
                f"pass, and that a window can fill a batch.{next(skipped, '')}"
            )
        reader.runtime.warn_once(f"{said} {_WORRYING:,} {self.unit} in a row, and the source is endless.")


class Stream:
    """Takes items from an operator and knows its position. Use it in a `with` block."""

    def __init__(self, operator: Operator, at: Position) -> None:
        self._operator, self._countable = operator, operator.countable
        self._passed: int = (at or 0) if operator.countable else 0
        self._chunks: Chunks | None = None
        if operator.countable:
            at = self._passed
            self._chunks = operator.chunks(operator.seek(at) if at else None)
        elif at != END:
            self._chunks = operator.chunks(at)
        self._items, self._taken = NOTHING, 0
        self._after: After = lambda _: at
        self.mark: Mark = lambda: at
        """The position after what has been taken so far."""

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the operator and release what it holds."""
        chunks, self._chunks, self._items, self._taken = self._chunks, None, NOTHING, 0
        if chunks is not None:
            chunks.close()

    @property
    def buffered(self) -> int:
        """How many items `pull` can give without any work."""
        return len(self._items) - self._taken

    def ready(self) -> int:
        """`buffered`, after waiting for at least one item. 0 at the end."""
        fruitless = 0
        while self._taken == len(self._items) and self._chunks is not None:
            self._passed += self._taken
            self._items, self._taken = NOTHING, 0
            chunk = next(self._chunks, None)
            if chunk is None:
                self.close()
                if not self._countable:
                    self.mark = lambda: END
            elif chunk.fruitless and self._operator.count == ENDLESS:
                self._operator.guard(fruitless := fruitless + chunk.fruitless)
            else:
                self._items = chunk.items
                self._after = self._passed.__add__ if self._countable else chunk.after
        return self.buffered

    def pull(self, most: int = ENDLESS) -> Chunk | None:
        """At least one item and at most `most`, or None at the end. Its `after` also takes 0."""
        count = min(self.ready(), most)
        if not count:
            return None
        before, after, start = self.mark, self._after, self._taken
        self._taken += count
        self.mark = partial(after, self._taken)
        items = self._items if count == len(self._items) else self._items[start : self._taken]
        return Chunk(items, lambda taken: after(start + taken) if taken else before())

    def gather(self, most: int, whole: bool = False) -> tuple[Chunk | None, Exception | None]:
        """`pull`, or with `whole` as many pulls as make `most` items, and the error that follows the items."""
        chunks, error = [], None
        try:
            while most > 0 and (chunk := self.pull(most)):
                chunks.append(chunk)
                most = most - len(chunk.items) if whole else 0
        except Exception as raised:
            error = raised
        return Chunk.join(chunks) if chunks else None, error

    def take(self, count: int) -> Items:
        """Exactly `count` items, or all that are left."""
        pieces = []
        while count > 0 and (chunk := self.pull(count)):
            pieces.append(chunk.items)
            count -= len(chunk.items)
        return Items.join(pieces)

    def rest(self) -> Chunks:
        """Every chunk that is left. The stream is closed with the generator."""
        with self:
            yield from iter(self.pull, None)  # A loop's variable would hold each chunk while the next is made.
