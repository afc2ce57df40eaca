"""Stages that map, filter and reshape samples."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from shardline.sources.errors import DataError, UsageError
from shardline.stages.base.arguments import brief, check_function
from shardline.stages.base.buffers import Work
from shardline.stages.base.randomness import next_field
from shardline.stages.base.stage import PipelineStage, SampleStage


def fields_of(sample: Any) -> Mapping[str, Any]:
    """The sample, if it is a dict of fields."""
    if not isinstance(sample, Mapping):
        raise UsageError(f"This stage needs samples that are dicts of fields, but it got a {type(sample).__name__}.")
    return sample


ADDED_ENDINGS = (".npy", ".txt", ".msgpack")
"""`write_shards` adds one of these to a field whose name gives no format."""


def own_name(sample: Container[str], name: str) -> str:
    """`name` as the sample spells it: by `folded`, or else with an ending that `write_shards` has added."""
    if (own := folded(sample, name)) in sample or "__key__" not in sample or not isinstance(name, str):
        return own
    return next((own for ending in ADDED_ENDINGS if (own := folded(sample, name + ending)) in sample), name)


def folded(sample: Container[str], name: str) -> str:
    """`name` in the sample's case. A tar's fields are in lower case, whatever its files are called."""
    folds = name not in sample and "__key__" in sample and isinstance(name, str)
    return name.lower() if folds and name.lower() in sample else name


def find_field(sample: Any, alternatives: str) -> str | None:
    """The first of the names in `"jpg;png"` that the sample has, or else the first that it has by `own_name`."""
    fields = fields_of(sample)
    for name in alternatives.split(";"):
        if name in fields:
            return name
    return next((own for name in alternatives.split(";") if (own := own_name(fields, name)) in fields), None)


def get_field(sample: Any, alternatives: str, defaults: Mapping[str, Any] | None = None) -> Any:
    """The first field of `"jpg;png"` that the sample has, or else its default."""
    if (name := find_field(sample, alternatives)) is not None:
        return sample[name]
    if defaults and (name := find_field(defaults, alternatives)) is not None:
        return defaults[name]
    if defaults and alternatives in defaults:
        return defaults[alternatives]
    raise DataError(
        f"{no_field(sample, alternatives)}. If the field is optional, give to_tuple or "
        f"batched defaults={{{alternatives!r}: ...}}"
    )


def no_field(sample: Any, alternatives: str) -> str:
    """For a message: that the sample lacks this field, and which it has."""
    present = ", ".join(str(name) for name in sample if not str(name).startswith("__")) or "none"
    return f"it has no field {alternatives!r} (its fields: {present})"


@dataclass(frozen=True, eq=False, repr=False)
class _Calling(SampleStage):
    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function(type(self).__name__, self.function)


class Map(_Calling):
    """Replace each item by `function(item)`. See `Pipeline.map`."""

    def apply(self, value: Any) -> Any:
        return self.function(value)


class Select(_Calling):
    """Keep the items for which `function` is true. See `Pipeline.select`."""

    many = True

    def apply(self, value: Any) -> list[Any]:
        return [value] if self.function(value) else []


@dataclass(frozen=True, eq=False, repr=False)
class FlatMap(_Calling):
    """Replace each item by all that `function(item)` gives. See `Pipeline.flat_map`."""

    stream: bool | None = field(default=None, kw_only=True)

    many = True

    def apply(self, value: Any) -> list[Any]:
        return list(self.results(value))

    def results(self, value: Any) -> Iterable[Any]:
        """What the function gives, which may be a generator that has not begun."""
        results: Iterable[Any] = self.function(value)
        if isinstance(results, (Mapping, str, bytes)):
            raise UsageError(f"flat_map's function must give a list of items, not one {type(results).__name__}.")
        return results if isinstance(results, Sized) else map(_as_given, results)


def _as_given(item: Any) -> Any:
    """A generator may change a dict and give it again, while the first is still waiting for the next stage."""
    return item.copy() if type(item) is dict else item


@dataclass(frozen=True, eq=False, repr=False)
class MapDict(SampleStage):
    """Apply a function to each named field. See `Pipeline.map_dict`."""

    functions: Mapping[str, Callable[[Any], Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        for function in self.functions.values():
            check_function("map_dict", function)

    def apply(self, value: Any) -> Any:
        sample = dict(fields_of(value))
        for names, function in self.functions.items():
            next_field()
            sample[find_field(sample, names) or names] = function(get_field(sample, names))
        return sample


@dataclass(frozen=True, eq=False, repr=False)
class MapTuple(SampleStage):
    """Apply the n-th function to a tuple's n-th element. See `Pipeline.map_tuple`."""

    functions: Sequence[Callable[[Any], Any] | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        for function in self.functions:
            check_function("map_tuple", print if function is None else function)

    def apply(self, value: Any) -> Any:
        if not isinstance(value, (tuple, list)) or len(value) < len(self.functions):
            got = f"{len(value)} elements" if isinstance(value, (tuple, list)) else f"a {type(value).__name__}"
            raise UsageError(f"map_tuple has {len(self.functions)} functions, but got {got}. Put to_tuple before it.")
        mapped = (item if function is None else function(item) for function, item in zip(self.functions, value))
        return (*mapped, *value[len(self.functions) :])


@dataclass(frozen=True, eq=False, repr=False)
class Rename(SampleStage):
    """Give fields new names. See `Pipeline.rename`."""

    names: Mapping[str, str]
    keep: bool = True

    @property
    def reads_images(self) -> bool:
        return False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        old = {name for names in self.names.values() for name in names.split(";")}
        renamed = []
        for sample in map(fields_of, values):
            gone = old if sample.keys() >= old else old | {find_field(sample, names) for names in self.names.values()}
            kept = {name: v for name, v in sample.items() if name.startswith("__") or (self.keep and name not in gone)}
            renamed.append(kept | {new: get_field(sample, names) for new, names in self.names.items()})
        return renamed


@dataclass(frozen=True, eq=False, repr=False)
class ToTuple(SampleStage):
    """Turn a sample into a tuple of some of its fields. See `Pipeline.to_tuple`."""

    fields: Sequence[str]
    defaults: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = [self.fields] if isinstance(self.fields, str) else self.fields
        if not fields or not all(isinstance(name, str) for name in fields):
            raise UsageError(f'to_tuple takes field names, such as ("jpg;png", "cls"), not {brief(self.fields)}.')
        object.__setattr__(self, "fields", tuple(fields))

    @property
    def reads_images(self) -> bool:
        return False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        try:
            columns = [list(map(itemgetter(names.split(";")[0]), values)) for names in self.fields]
        except (LookupError, TypeError):
            columns = [[get_field(sample, names, self.defaults) for sample in values] for names in self.fields]
        return list(zip(*columns))


@dataclass(frozen=True, eq=False, repr=False)
class Compose(PipelineStage):
    """A function from an iterator of items to another. See `Pipeline.compose`."""

    function: Callable[[Iterator[Any]], Iterable[Any]]

    def __post_init__(self) -> None:
        check_function("compose", self.function)
        if isinstance(self.function, type) and issubclass(self.function, PipelineStage):
            raise UsageError(f"compose takes a stage, not its class. Write {self.function.__name__}().")

    def run(self, items: Iterator[Any]) -> Iterable[Any]:
        return self.function(items)
