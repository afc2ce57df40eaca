"""From a config's tree to a pipeline: datasets, their mixture, the mode's defaults and the stages."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardline.config import signatures
from shardline.config.overrides import copied
from shardline.config.signatures import COMBINERS
from shardline.config.spelling import inside, nearest, unknown
from shardline.config.values import Converter
from shardline.sources.errors import UsageError

if TYPE_CHECKING:
    from shardline.pipeline import Pipeline

VERSION = 1
MODES = ("train", "evaluate")
WINDOW = 10_000
"""The shuffle that the mode "train" implies. The datasets of a mixture share it."""

_TOP_KEYS = ("version", "mode", "global_batch_size", *MODES)
_LEAST_WINDOW = 100
# What the mode "evaluate" leaves out, so that it gives every sample once, in order.
_TRAINING_STAGES = ("shuffle", "shuffle_shards", "resample_shards", "repeat_samples", "weighted")
_TRAINING_KEYS = ("shuffle", "resample", "drop_last", "drop_short", "last", "weights", "draws")
_BATCHERS = ("batched", "batched_by", "bucket")
_AFTER_BATCHES = ("parallel", "to_device", "end_together")

Tree = dict[str, Any]


class _Step(NamedTuple):
    name: str
    arguments: Tree
    where: str


def choose_mode(
    tree: Tree, mode: str | None, override: Callable[[Tree], None], converter: Converter
) -> tuple[Tree, str | None]:
    """The tree with its mode's section merged in and the overrides on top, and that mode."""
    if converter.convert(tree.get("version", VERSION), float | str, "version") != VERSION:
        raise UsageError(f"The config has version {tree['version']!r}, and this release reads version {VERSION}.")
    # An override may choose the mode, and may also rest on that mode's section, so each mode is tried.
    failures = []
    for candidate in [mode] if mode else [None, *MODES]:
        converter.convert(candidate, Literal["train", "evaluate"] | None, "mode")
        merged = _in_mode(tree, candidate or "")
        try:
            override(merged)
        except UsageError as error:
            failures.append((candidate != tree.get("mode"), error))
            continue
        if mode or converter.convert(merged.get("mode"), Literal["train", "evaluate"] | None, "mode") == candidate:
            for name in MODES:
                if merged.get(name) != tree.get(name):
                    raise UsageError(f"Overrides apply to the chosen mode: leave {name}. out of their paths.")
                if name in tree and candidate is None:
                    raise UsageError(f"The config has a section {name}, so choose: mode=train or mode=evaluate.")
            if candidate == "evaluate":
                _refuse_added_datasets(tree.get("datasets"), _section(tree.get(candidate), candidate).get("datasets"))
            return merged, candidate
    raise min(failures, key=lambda failure: failure[0])[1] if failures else UsageError("mode belongs at the top.")


def _refuse_added_datasets(shared: Any, own: Any) -> None:
    if isinstance(shared, dict) and isinstance(own, dict) and own and not own.keys() & shared.keys():
        raise UsageError(
            f"evaluate.datasets would be added to {', '.join(map(str, shared))}, and not replace them. If those are "
            "for training, move them under train. To evaluate on all, list all in evaluate.datasets."
        )


def _section(value: Any, where: str) -> Tree:
    if not isinstance(value, (dict, type(None))):
        raise UsageError(f"{where} takes a mapping.")
    return value or {}


def _in_mode(tree: Tree, mode: str) -> Tree:
    """A copy of the tree under a mode's section. Data of another kind there takes the place of the top's."""
    base, section, kinds = copied(tree), _section(tree.get(mode), mode), {"datasets", *signatures.source_names()}
    if (own := section.keys() & kinds) and not own & base.keys():
        replaced = kinds | ({*COMBINERS} if "datasets" in base else set())
        base = {key: value for key, value in base.items() if key not in replaced}
    return _merged(base, section)


def _merged(base: Tree, over: Tree) -> Tree:
    for key, value in copied(over).items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        base[key] = _merged(base[key], value) if both else value
    return base


def build(tree: Tree, mode: str | None, converter: Converter) -> Pipeline:
    """The pipeline that a whole config describes."""
    for name in MODES:
        section = _section(tree.get(name), name)
        for key in section.keys() - {*_TOP_KEYS, *_every_key()}:
            raise unknown(name, "key", key, [*_TOP_KEYS, *_every_key()])
    size = converter.convert(tree.get("global_batch_size"), int | None, "global_batch_size")
    own = {key: value for key, value in tree.items() if key not in _TOP_KEYS}
    return _Builder(converter, mode).dataset(own, {}, "", WINDOW if mode == "train" else 0, size)


def _every_key() -> set[str]:
    keys = {"datasets", "stages", *COMBINERS, *signatures.source_names()}
    for name in signatures.source_names():
        keys |= signatures.parameters(signatures.builder(name)).keys()
    return keys


class _Builder:
    def __init__(self, converter: Converter, mode: str | None) -> None:
        self._converter, self._mode = converter, mode
        self._used: set[str] = set()
        self._offered: set[str] = set()

    def dataset(self, node: Tree, shared: Tree, where: str, window: int, size: int | None = None) -> Pipeline:
        """A source or a mixture, and its stages. It inherits the keywords `shared` and the shuffle `window`."""
        steps = self._steps(node.pop("stages", None), inside(where, "stages"))
        window *= all(step.name != "shuffle" for step in steps)
        pipeline = (self._mixture if "datasets" in node else self._source)(node, shared, where, window)
        if size is not None:
            steps = _with_batches(steps)
        for step in steps:
            if size is not None and step.name in _BATCHERS:
                pipeline, size = _divide(pipeline, step, size), None
            if self._mode != "evaluate" or step.name not in _TRAINING_STAGES:
                pipeline = self._append(pipeline, step)
        return pipeline

    def _source(self, node: Tree, shared: Tree, where: str, window: int) -> Pipeline:
        names, outer = signatures.source_names(), ["stages", "datasets", *(["weight"] if where else _TOP_KEYS)]
        named = [key for key in node if key in names]
        if not named:
            for key in node:
                if key not in _every_key():
                    raise unknown(
                        where, "key", key, [*names, *outer, *signatures.parameters(signatures.builder("shards"))]
                    )
            raise UsageError(f"{where or 'The config'} names no data. Add datasets, or one of: {', '.join(names)}.")
        function = signatures.builder(named[0])
        first, *others = signatures.parameters(function)
        for key in node:
            if key in named[1:] and key not in others:
                raise UsageError(f"{where or 'The config'} has both {named[0]} and {key}. List them under datasets.")
            if key != named[0] and key not in others:
                raise unknown(where, "key", key, [*others, *outer])
        self._offered.update(others)
        self._used.update(shared.keys() & others)
        given = {key: value for key, value in shared.items() if key in others} | node
        given[first] = given.pop(named[0])
        if window and "shuffle" in others:  # It permutes everything itself, with no window.
            given, window = {"shuffle": True} | given, 0
        pipeline: Pipeline = self._converter.call(function, self._for_mode(function, given), where)
        return pipeline.shuffle(window) if window else pipeline

    def _for_mode(self, function: Callable[..., Any], given: Tree) -> Tree:
        dropped = signatures.parameters(function).keys() & _TRAINING_KEYS if self._mode == "evaluate" else ()
        return {key: value for key, value in given.items() if key not in dropped}

    def _mixture(self, node: Tree, shared: Tree, where: str, window: int) -> Pipeline:
        here, entries = inside(where, "datasets"), node.pop("datasets")
        if not isinstance(entries, (dict, list)) or not entries:
            raise UsageError(f"{here} takes a list of datasets, or a mapping of them by name.")
        how, *more = [name for name in COMBINERS if name in node] or ["mix"]
        if more:
            raise UsageError(f"{where or 'The config'} has both {how} and {more[0]}. Keep one.")
        plain, options = how not in node, _section(node.pop(how, None), inside(where, how))
        pipelines, weights, window = {}, {}, window and max(window // len(entries), _LEAST_WINDOW)
        for name, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
            entry = entry if isinstance(entry, dict) else {"shards": entry}
            if entry.keys() <= {"weight", "stages"} and (meant := nearest(name, {*map(str, entries)} - {str(name)})):
                raise UsageError(f"{here}.{name} names no data.{meant}")
            if "weight" in entry:
                weights[name] = self._converter.convert(entry.pop("weight"), float, f"{here}.{name}.weight")
            pipelines[name] = self.dataset(entry, shared | node, inside(here, name), window)
        for key in node.keys() - self._used:
            outer = ["stages", *COMBINERS, *(["weight"] if where else _TOP_KEYS)]
            raise unknown(where, "key", key, [*self._offered, *outer])
        if weights and (how != "mix" or "weights" in options):
            raise UsageError(f"{here} has weights, which do not go with {how if how != 'mix' else 'mix.weights'}.")
        if lacking := weights and [name for name in pipelines if name not in weights]:
            raise UsageError(f"{here}.{lacking[0]} has no weight. Give one to every dataset, or to none.")
        if len(pipelines) == 1 and plain:
            return next(iter(pipelines.values()))
        if self._mode == "evaluate" and how == "mix":
            how, weights = "concat", {}
            weighing = signatures.parameters(signatures.builder("mix")).keys() - signatures.parameters(
                signatures.builder(how)
            )
            if options.get("batched") is not None:
                step = _Step("batched", {"size": options["batched"]}, inside(where, "mix.batched"))
                pipelines = {name: self._append(pipeline, step) for name, pipeline in pipelines.items()}
            options = {key: value for key, value in options.items() if key not in weighing}
        function = signatures.builder(how)
        first, *others = signatures.parameters(function)
        ready = {first: pipelines} | ({"weights": weights} if weights else {})
        if isinstance(entries, list):
            ready = {key: list(value.values()) for key, value in ready.items()}  # type: ignore[misc]
        given = {key: value for key, value in (shared | node).items() if key in others} | options
        pipeline: Pipeline = self._converter.call(function, given, inside(where, how), **ready)
        return pipeline

    def _steps(self, entries: Any, where: str) -> list[_Step]:
        if not isinstance(entries, (list, type(None))):
            raise UsageError(f"{where} takes a list, with one entry for each stage. In YAML, each starts with a dash.")
        steps, known = [], signatures.stages()
        for number, entry in enumerate(entries or []):
            entry = {entry: None} if isinstance(entry, str) else entry
            if not isinstance(entry, dict) or not entry:
                raise UsageError(f"{where}.{number} takes a stage's name, or a mapping from it to its arguments.")
            name = next((key for key in entry if key in known), None)
            if name is None:
                raise unknown(f"{where}.{number}", "stage", next(iter(entry)), known)
            here = inside(
                where, name if sum(name in str(other) for other in entries or []) == 1 else f"{number}.{name}"
            )
            beside = {key: value for key, value in entry.items() if key != name}
            for key in beside.keys() & known.keys() - signatures.parameters(known[name]).keys():
                raise UsageError(f"{where}.{number} has both {name} and {key}. Each stage is an entry of its own.")
            steps.append(_Step(name, self._converter.keywords(known[name], entry[name], here) | beside, here))
        return steps

    def _append(self, pipeline: Pipeline, step: _Step) -> Pipeline:
        method = signatures.stages()[step.name]
        made = self._converter.call(method, self._for_mode(method, step.arguments), step.where, self=pipeline)
        if isinstance(made, tuple):
            if self._mode is None:
                raise UsageError(f"{step.where} has two sides, so choose: mode=train or mode=evaluate.")
            made = made[MODES.index(self._mode)]
        longer: Pipeline = made
        return longer


def _with_batches(steps: list[_Step]) -> list[_Step]:
    """The steps, with `batched` as late as it can be if none makes batches."""
    if any(step.name in _BATCHERS for step in steps):
        return steps
    at = next((number for number, step in enumerate(steps) if step.name in _AFTER_BATCHES), len(steps))
    return [*steps[:at], _Step("batched", {}, "global_batch_size"), *steps[at:]]


def _divide(pipeline: Pipeline, step: _Step, size: int) -> Pipeline:
    """Give `step` this rank's share of the global batch, and the pipeline its guard."""
    from shardline.stages.base.stage import walk
    from shardline.stages.batch import Collating, Unbatch
    from shardline.stages.ranks import ExpectRanks

    earlier = [stage for stage in walk(pipeline.stages) if isinstance(stage, (Collating, Unbatch))]
    if earlier and isinstance(earlier[-1], Collating):
        raise UsageError(f"global_batch_size would batch the batches of {earlier[-1]!r}. Remove one of the two.")
    parameters = signatures.parameters(signatures.stages()[step.name])
    name = next((name for name in ("size", "batch_size") if name in parameters), None)
    if name is None or name in step.arguments:
        raise UsageError(f"{step.where} sets the size of its batches itself. Remove that, or global_batch_size.")
    world_size = pipeline._progress.assembly.ranks.find()[1].world_size
    if size < 1 or size % world_size:
        below = max(size // world_size, 1) * world_size
        raise UsageError(
            f"global_batch_size {size} does not divide among {world_size} ranks. Use {below} or {below + world_size}."
        )
    step.arguments[name] = size // world_size
    return pipeline.compose(ExpectRanks(world_size))
