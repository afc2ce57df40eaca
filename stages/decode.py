"""Decoding a sample's fields."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from shardline.sources.codecs import as_decoder, decoder_for
from shardline.sources.codecs.decoder import Decoder, Failed
from shardline.sources.errors import DataError, LimitError, ShardlineWarning, UsageError, cause_of, is_fatal
from shardline.sources.scope import current
from shardline.sources.storage.lazy import LazyFile, is_remote, is_storage_fault, read_whole, reworded
from shardline.stages.base.arguments import brief, check_function
from shardline.stages.base.buffers import Work
from shardline.stages.base.randomness import next_field
from shardline.stages.base.stage import PartlyDone, SampleStage
from shardline.stages.samples import ADDED_ENDINGS, fields_of, folded

Choice = Decoder | Callable[[Any], Any] | None

_SPELLINGS = {"jpeg": "jpg", "jpg": "jpeg", "tif": "tiff", "tiff": "tif"}


@dataclass(frozen=True, eq=False, repr=False)
class Decode(SampleStage):
    """Decode each field by its extension, or as `decoders` says. See `Pipeline.decode`."""

    decoders: Mapping[str, Choice] | None = None
    allow_pickle: bool = False
    _chosen: dict[str, Choice] = field(default_factory=dict, init=False, repr=False)
    _companions: dict[str, bool] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for names, choice in (self.decoders or {}).items():
            check_function(f"decode({names}=...)", print if choice is None else choice)
            self._chosen.update(dict.fromkeys(names.split(";"), choice))
            if isinstance(choice, Decoder):
                self._companions.update({name.lower(): raw for name, raw in choice.companions.items()})

    @property
    def runs_user_code(self) -> bool:
        choices = [choice for choice in self._chosen.values() if choice is not None]
        return any(not isinstance(choice, Decoder) or choice.runs_user_code for choice in choices)

    @property
    def reads_images(self) -> bool:
        return self.runs_user_code or bool(self._companions)

    def chosen_decoders(self) -> Mapping[str, Decoder]:
        return {names: choice for names, choice in (self.decoders or {}).items() if isinstance(choice, Decoder)}

    def _named(self, name: str, present: set[Any]) -> str | None:
        """The name under which the user chose a decoder for this field, among those that are `present`."""
        plain = name.removesuffix(".gz")
        extension = plain.rpartition(".")[2]
        for known in (name, plain, extension, _SPELLINGS.get(extension, extension)):
            if known in self._chosen:
                return known
            if alike := [own for own in self._chosen if folded({*present, known}, own) == known]:
                return alike[0]
        return None

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        samples = [sample.copy() if type(sample) is dict else dict(fields_of(sample)) for sample in values]
        present = set().union(*samples)
        names = sorted(name for name in present if isinstance(name, str) and not name.startswith("__"))
        # A mask is left to the decoder that moves it, whatever was chosen for its extension.
        names = [name for name in names if name in self._chosen or not self._companions.get(name.lower())]
        chosen = (
            {name: named for name in names if (named := self._named(name, present)) is not None} if self._chosen else {}
        )
        self._check_draws_are_shared(samples, chosen)
        errors: dict[int, Exception] = {}
        leaders: list[tuple[Decoder, list[Any]]] = []
        for name, decoder in self._decoders(names, chosen, samples):
            next_field()
            blobs = [sample.get(name) for sample in samples]
            if set(map(type, blobs)) != {bytes}:
                strict = name in chosen and chosen[name].lower() == name.lower()
                # A field that nobody chose a decoder for is decoded only if it is bytes: a lazy one may last hours.
                blobs = [_encoded(name, b, strict) if name in chosen or isinstance(b, bytes) else None for b in blobs]
                blobs = blobs if decoder.reads_ranges else [_loaded(name, blob, work) for blob in blobs]
            if self._companions and decoder.companions:
                leaders.append((decoder, blobs))
            if decoder.reads_fields:
                errors = _decode_with_fields(name, decoder, samples, blobs, work, errors) | errors
            else:
                if decoder.reads_ranges and name in chosen:
                    _warn_if_segment(name, samples[0])
                errors = _decode_field(name, decoder, samples, blobs, work) | errors
        if leaders:
            errors |= _accompany(leaders, samples, errors, work)
        if errors:
            raise errors[0] if len(samples) == 1 else PartlyDone(self, samples, errors)
        return samples

    def _decoders(self, names: list[str], chosen: dict[str, str], samples: list[Any]) -> list[tuple[str, Decoder]]:
        """The fields that have a decoder, with it. Those whose decoders read other fields come last."""
        found = []
        for name in names:
            if name not in chosen:
                decoder = decoder_for(name, allow_pickle=self.allow_pickle)
                self._warn_if_missed(name, decoder, samples, chosen)
            else:
                decoder = None if (choice := self._chosen[chosen[name]]) is None else as_decoder(name, choice)
            found += [(name, decoder)] if decoder is not None else []
        return sorted(found, key=lambda pair: pair[1].reads_fields)

    def waits_on(self, values: list[Any]) -> bool:
        samples = [value for value in values if isinstance(value, dict)] if self._chosen else []
        if {LazyFile, list, tuple}.isdisjoint(map(type, chain.from_iterable(map(dict.values, samples)))):
            return False
        return any(
            isinstance(name, str) and self._chosen.get(self._named(name, set(sample)) or "") is not None
            for sample in samples
            for name, value in sample.items()
            if is_remote(value[0] if isinstance(value, (list, tuple)) and value else value)
        )

    def _check_draws_are_shared(self, samples: list[Any], chosen: dict[str, str]) -> None:
        """A transform's unfused steps draw from the global generators, which a pool's threads cannot seed."""
        if current.scope is None or current.scope.seeds_globals:
            return
        choices = {name: self._chosen[known] for name, known in chosen.items()}
        names = [name for name, choice in choices.items() if isinstance(choice, Decoder) and choice.runs_user_code]
        for sample in samples:
            files = [value for name in names if (value := sample.get(name)) is not None]
            if sum(len(value) if isinstance(value, (list, tuple)) else 1 for value in files) > 1:
                raise UsageError(
                    f"A sample has several images in {names}, and on threads the steps that are not fused would draw "
                    'differently for each. Leave mode="threads" out, or use only steps that are fused.'
                )

    def _warn_if_missed(self, name: str, default: Decoder | None, samples: list[Any], chosen: dict[str, str]) -> None:
        """Warn of a sample that none of the user's decoders applies to, where one was probably meant for `name`."""
        named = {known: choice for known, choice in self._chosen.items() if choice is not None}
        if not named or (default is not None and _medium(default) not in map(_medium, named.values())):
            return
        kinds = bytes, LazyFile
        for sample in samples:
            if chosen.keys().isdisjoint(sample) and (isinstance(sample.get(name), kinds) or _is_file(sample.get(name))):
                message = (
                    f"decode has decoders for {list(named)}, but some samples have none of those fields, and have "
                    f"{name!r}. Name that field too: with a decoder, or with None to leave it as it is."
                )
                warnings.warn(message, ShardlineWarning, stacklevel=2)
                return


@dataclass(frozen=True, eq=False, repr=False)
class OwnNames(SampleStage):
    """Take off the endings that `write_shards` adds, where the shorter name is free. See `Pipeline.decode`."""

    @property
    def reads_images(self) -> bool:
        return False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        samples = list(map(fields_of, values))
        return [dict(zip(_own_names(tuple(sample)), sample.values())) for sample in samples]


@lru_cache(maxsize=256)
def _own_names(names: tuple[Any, ...]) -> list[Any]:
    short = [n.rpartition(".")[0] if isinstance(n, str) and n.endswith(ADDED_ENDINGS) else n for n in names]
    return [own if short.count(own) == 1 and own not in names else name for name, own in zip(names, short)]


def _accompany(
    leaders: list[tuple[Decoder, list[Any]]], samples: list[Any], failed: Container[int], work: Work
) -> dict[int, Exception]:
    """Move the fields that go with each sample's image. `leaders` has their decoders, each with one field's bytes."""
    errors = dict[int, Exception]()
    for number, (sample, seed) in enumerate(zip(samples, work.seeds.tolist())):
        own = [(decoder, blobs[number]) for decoder, blobs in leaders if blobs[number] is not None]
        names = [name for decoder, _ in own for name in decoder.companions]
        if len(set(names)) < len(names) or any(isinstance(blob, list) for _, blob in own):
            raise UsageError(
                f"The fields {sorted(set(names))} would follow several images of one sample. Give masks, boxes, "
                "keypoints and crop to one image's decoder alone: the others get the same draw."
            )
        try:
            for decoder, blob in own if number not in failed else ():
                decoder.accompany(sample, blob, seed, work.limits)
        except DataError as error:
            errors[number] = error
    return errors


def _warn_if_segment(name: str, sample: Mapping[str, Any]) -> None:
    """For a decoder that takes a part of a file, and reads no field to learn which."""
    if "start" in sample and "end" in sample and "#" in str(sample.get("__key__")):
        message = (
            f'The samples are segments with a "start" and an "end", but the decoder of {name!r} ignores those, and '
            'takes from the whole file. Pass within=("start", "end") to sl.video.clip, spread or sl.audio.segment.'
        )
        warnings.warn(message, ShardlineWarning, stacklevel=2)


def _medium(decoder: Choice) -> Any:
    """What decoders of the same kind of file have in common: their place in the package."""
    place = type(decoder).__module__.replace(".media.clips", ".video").split(".")[2:3]
    return place if place in (["image"], ["audio"], ["video"]) else object()


def _is_file(value: Any) -> bool:
    """Whether this is an image, a sound or a video as the Hub's Parquet files hold it."""
    return isinstance(value, Mapping) and "bytes" in value and value.keys() <= {"bytes", "path"}


def _encoded(name: str, value: Any, strict: bool) -> Any:
    """The bytes or the lazy file in a field for which a decoder was chosen, a list of such, or None to leave it.

    A decoder for an extension is not `strict`: it passes over a field that is decoded already.
    """
    if value is None or isinstance(value, (bytes, LazyFile)):
        return value
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (list, tuple)):
        files = [_encoded(name, each, strict) for each in value]
        return files if all((file is None) == (each is None) for file, each in zip(files, value)) or strict else None
    if not _is_file(value):
        if not strict:
            return None
        raise UsageError(
            f"decode has a decoder for {name!r}, but that field holds {type(value).__name__}, not bytes. If it is "
            "decoded already, leave it out or use map_dict. If it is a path, make an sl.LazyFile of it in a map first."
        )
    if value["bytes"] is None and value.get("path") is not None:
        raise DataError(
            f"its field {name!r} has no bytes, only the path {brief(value['path'])}. Read that file in a map first"
        )
    return _encoded(name, value["bytes"], strict)


def _loaded(name: str, files: Any, work: Work) -> Any:
    """What `_encoded` gave, with the bytes of each lazy file."""
    if isinstance(files, list):
        return [_loaded(name, each, work) for each in files]
    try:
        return read_whole(files, work.limits)
    except DataError as error:
        raise _explained(name, error) from error


def _decode_field(
    name: str, decoder: Decoder, samples: list[Any], blobs: list[Any], work: Work
) -> dict[int, Exception]:
    """Put the value of each blob that is not None in its sample. Return the errors, by the sample's number."""
    holders, seeds = samples, work.seeds
    if set(map(type, blobs)) != {bytes}:
        for sample, files, seed in zip(samples, blobs, seeds):
            if isinstance(files, list):
                sample[name] = _decode_list(name, decoder, files, seed, work)
        has = [number for number, blob in enumerate(blobs) if isinstance(blob, (bytes, LazyFile))]
        holders, blobs, seeds = [samples[n] for n in has], [blobs[n] for n in has], seeds[np.array(has, int)]
    decoded = _decode(name, decoder, blobs, seeds, work) if holders else []
    for sample, value in zip(holders, decoded):
        sample[name] = value
    if Failed not in set(map(type, decoded)):
        return {}
    return {n: _explained(name, each[name].error) for n, each in enumerate(samples) if type(each.get(name)) is Failed}


def _decode_with_fields(
    name: str, decoder: Decoder, samples: list[Any], blobs: list[Any], work: Work, failed: Container[int]
) -> dict[int, Exception]:
    """`_decode_field`, with the decoder that each sample's own fields make."""
    errors = dict[int, Exception]()
    for number, (sample, blob) in enumerate(zip(samples, blobs)):
        if blob is None or number in failed:
            continue
        try:
            own = decoder.given(sample)
        except DataError as error:
            errors[number] = _explained(name, error)
            continue
        if found := _decode_field(name, own, [sample], [blob], work.part(number, number + 1)):
            errors[number] = found[0]
    return errors


def _decode_list(name: str, decoder: Decoder, files: Any, seed: Any, work: Work) -> Any:
    """All the files of one sample get its seed."""
    if isinstance(files, list):
        return [_decode_list(name, decoder, each, seed, work) for each in files]
    (value,) = (
        [None] if files is None else _decode(name, decoder, [files], np.array([seed]), work._replace(buffers=None))
    )
    if type(value) is Failed:
        raise _explained(name, value.error)
    return value


def _decode(name: str, decoder: Decoder, blobs: list[Any], seeds: Any, work: Work) -> list[Any]:
    try:
        return decoder.decode_all(blobs, seeds, work.limits, work.room(name, len(blobs)))
    except Exception as error:
        if is_fatal(error):
            raise
        raise _explained(name, error) from error


def _explained(name: str, error: Exception) -> DataError:
    if is_storage_fault(error):
        return reworded(error, f"its field {name!r} cannot be read: {error}")
    kind = LimitError if isinstance(error, LimitError) else DataError
    explained = kind(f"its field {name!r} does not decode: {cause_of(error)}")
    explained.__cause__ = error
    return explained
