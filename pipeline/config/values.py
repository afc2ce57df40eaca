"""Turn a config's plain values into the arguments that a function's signature asks for."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from shardline.config import signatures, transforms
from shardline.config.environment import Environment
from shardline.config.permissions import Permissions
from shardline.config.spelling import NUMBER, TRUTHS, Word, dtype, inside, nearest, number, unknown
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.sources.image.fusing.decoder import Transform
from shardline.sources.storage import redact

Kinds = dict[Any, tuple[Any, ...]]
"""The classes that an argument may have, each with its own arguments."""

_LISTS = (Sequence, Collection, Iterable, list, tuple)
_MAPPINGS = (Mapping, dict)
_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Callable: "a function's name",
    type(None): "null",
    **dict.fromkeys(_LISTS, "a list"),
    **dict.fromkeys(_MAPPINGS, "a mapping"),
}
_NO_FIT = object()


class Converter:
    """Converts and checks arguments. Relative paths start at `folder`, if there is one."""

    def __init__(self, permissions: Permissions, environment: Environment, folder: Path | None) -> None:
        self._permissions, self._environment, self._folder = permissions, environment, folder

    def keywords(self, function: Callable[..., Any], value: Any, where: str) -> dict[str, Any]:
        """What follows a function's name in a config, by parameter: nothing, one value, a list or a mapping."""
        parameters = signatures.parameters(function)
        if value is None:
            return {}
        if isinstance(value, dict) and not self._is_call(value, parameters):
            return dict(value)
        positional = [each for each in parameters.values() if each.kind < each.KEYWORD_ONLY]
        if not positional:
            raise UsageError(f"{where} takes its arguments by name: {', '.join(parameters) or 'it has none'}.")
        first = positional[0]
        if not isinstance(value, list) or first.kind == first.VAR_POSITIONAL or _takes(first.annotation, *_LISTS, Any):
            return {first.name: value}
        if len(value) > len(positional):
            raise UsageError(f"{where} has {len(value)} values, and takes {', '.join(p.name for p in positional)}.")
        return {parameter.name: item for parameter, item in zip(positional, value)}

    def _is_call(self, value: dict[str, Any], parameters: Mapping[str, inspect.Parameter]) -> bool:
        """Whether this is a function with its arguments, as in `map: {scale: {by: 2}}`."""
        open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        names = set(self._permissions.named)
        if any(_takes(each.annotation, Transform) for each in parameters.values()):
            names.update(transforms.LIBRARIES)
        return len(value) == 1 and not open_ended and value.keys() <= names - parameters.keys()

    def call(self, function: Callable[..., Any], given: Mapping[str, Any], where: str, /, **ready: Any) -> Any:
        """Call `function` with the converted values of `given`, and with `ready` as they are."""
        parameters = signatures.parameters(function)
        arguments = {name: self._argument(parameters, name, value, where) for name, value in given.items()} | ready
        if function is signatures.stages()["pack"] and isinstance(arguments.get("length"), int):
            arguments["size"] = arguments.pop("length")  # Unless it names a column, it is that under another name.
        positional = [arguments.pop("self")] if "self" in ready else []
        for name, each in parameters.items():
            if each.kind == each.VAR_POSITIONAL:
                positional += arguments.pop(name, [])
            elif each.kind != each.VAR_KEYWORD and name not in arguments and each.default is each.empty:
                raise UsageError(f"{where or 'The config'} needs a value for {name}.")
            elif each.kind < each.VAR_POSITIONAL:
                positional.append(arguments.pop(name, each.default))
        try:
            return function(*positional, **arguments)
        except (UsageError, TypeError, ValueError) as error:
            raise UsageError(f"{where}: {error}" if where else str(error)) from None

    def _argument(self, parameters: Mapping[str, inspect.Parameter], name: str, value: Any, where: str) -> Any:
        named = {key: each for key, each in parameters.items() if each.kind != each.VAR_KEYWORD}
        others = next((each for each in parameters.values() if each.kind == each.VAR_KEYWORD), None)
        parameter, here = named.get(name, others), inside(where, name)
        if parameter is None or not isinstance(name, str) or name == "self":
            raise unknown(where, "key", name, named)
        if parameter.kind == parameter.VAR_POSITIONAL:
            values = value if isinstance(value, list) else [value]
            return [self.convert(item, parameter.annotation, inside(here, n)) for n, item in enumerate(values)]
        try:
            converted = self.convert(value, parameter.annotation, here)
        except UsageError as error:
            raise UsageError(f"{error}{nearest(name, named) if parameter is others else ''}") from None
        self._permissions.check_argument(name, converted, here)
        return converted

    def convert(self, value: Any, hint: Any, where: str) -> Any:
        """`value` as one of the types in `hint`."""
        kinds: Kinds = {}
        for kind, arguments in signatures.alternatives(hint):
            kinds[kind] = kinds.get(kind, ()) + arguments if kind is Literal else kinds.get(kind) or arguments
        if isinstance(value, str):
            converted = self._text(self._environment.fill(value, where), kinds, where)
        elif isinstance(value, list):
            converted = self._list(value, kinds, where)
        elif isinstance(value, dict):
            converted = self._mapping(value, kinds, where)
        elif isinstance(value, (int, float, type(None))):
            converted = _fit(value, kinds)
            if converted is _NO_FIT and type(value) is int and str in kinds:
                converted = self._text(str(value), kinds, where)
        else:
            converted = value  # Only Python code can have put an object here.
        if converted is _NO_FIT:
            raise _misfit(value, kinds, where)
        return converted

    def _text(self, text: str, kinds: Kinds, where: str) -> Any:
        named = self._permissions.named
        if text in kinds.get(Literal, ()):
            return str(text)
        if bool in kinds and text.lower() in TRUTHS:
            return TRUTHS[text.lower()]
        if NUMBER.fullmatch(text.strip()) and {int, float} & kinds.keys():
            return _fit(number(text), kinds)
        if text in named and any(
            kind not in _WORDS or kind in (Callable, *_LISTS) for kind in kinds.keys() - {Literal}
        ):
            return named[text]
        if os.PathLike in kinds:
            return self._path(str(text), kinds, where)
        if Any in kinds and isinstance(text, Word):
            raise UsageError(f'{where} is {text}, which could be text or a truth. Write "{text}", or true or false.')
        if str in kinds or Any in kinds:
            return str(text)
        if _is_dtype(kinds):
            return dtype(text, where)
        if Literal in kinds:
            raise unknown(where, "choice", text, map(str, kinds[Literal]))
        if Callable in kinds or any(kind not in _WORDS and not dataclasses.is_dataclass(kind) for kind in kinds):
            return self._function(text, None, kinds, where)
        return self._list([text], kinds, where)

    def _path(self, text: str, kinds: Kinds, where: str) -> str:
        self._permissions.check_urls(text, where)
        if self._folder is None or text.startswith("pipe:") or text == "-":
            return text
        # Where an object may stand in for the path, as a tokenizer may, text can also be a name on a hub.
        if {Any, Callable} & kinds.keys() and not (self._folder / text).exists():
            return text
        folder = re.sub(r"[{}]", r"\\\g<0>", str(self._folder)) if Iterable in kinds else str(self._folder)
        parts = re.split(r"::(?![0-9A-Fa-f:.]*\])", text)
        return "::".join(
            part if "://" in part or part.startswith(("~", "pipe:")) else os.path.join(folder, part) for part in parts
        )

    def _list(self, values: list[Any], kinds: Kinds, where: str) -> Any:
        kind = next((kind for kind in (*_LISTS, Any) if kind in kinds), None)
        if kind is None:
            return _NO_FIT
        hints = [hint for hint in kinds[kind] if hint is not ...] or [Any]
        if Iterable in kinds and os.PathLike in kinds:
            hints = [str | os.PathLike[str] | Iterable[str]]
        items = [self.convert(item, hints[n % len(hints)], inside(where, n)) for n, item in enumerate(values)]
        return tuple(items) if kind is tuple else items

    def _mapping(self, values: dict[str, Any], kinds: Kinds, where: str) -> Any:
        for kind in kinds:
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                return self.call(kind, values, where)
        if (kind := next((kind for kind in (*_MAPPINGS, Any) if kind in kinds), None)) is not None:
            keys, hint = kinds[kind] or (Any, Any)
            return {
                self.convert(key, keys, where) if keys in (int, float) else key: self.convert(
                    item, hint, inside(where, key)
                )
                for key, item in values.items()
            }
        if {Callable, Transform} & kinds.keys() and len(values) == 1:
            return self._function(*next(iter(values.items())), kinds, where)
        return _NO_FIT

    def _function(self, name: str, arguments: Any, kinds: Kinds, where: str) -> Any:
        named, here = {"list": list, **self._permissions.named}, inside(where, name)
        decoders = signatures.decoders() if Decoder in kinds else {}
        if name in named:
            if arguments is not None and not isinstance(arguments, dict):
                raise UsageError(f"{here} takes its arguments by name.")
            return _bound(named[name], self.convert(arguments, Any, here), here) if arguments else named[name]
        if Transform in kinds and name in transforms.LIBRARIES:
            return transforms.build(name, self.convert(arguments, Any, here), self._permissions.named, here)
        if Transform in kinds:
            raise unknown(where, "transform", redact(str(name)), [*transforms.LIBRARIES, *self._permissions.named])
        if maker := decoders.get(str(name).removeprefix("sl.")):
            return self.call(maker, self.keywords(maker, arguments, here), here)
        raise UsageError(
            f"{where} names {redact(str(name))!r}, which was not allowed.{nearest(name, [*named, *decoders])} A config "
            "imports nothing: pass allow={'name': function}, or --allow name=module:function to a command."
        )


def _bound(function: Callable[..., Any], keywords: dict[str, Any], where: str) -> Callable[..., Any]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # A built-in function need not have a signature.
        return partial(function, **keywords)
    if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        for name in keywords.keys() - parameters.keys():
            raise unknown(where, "key", name, parameters)
    return partial(function, **keywords)


def _takes(hint: Any, *wanted: Any) -> bool:
    return any(kind in wanted for kind, _ in signatures.alternatives(hint))


def _is_dtype(kinds: Kinds) -> bool:
    return any(getattr(kind, "__name__", "") == "dtype" for kind in kinds)


def _fit(value: int | float | None, kinds: Kinds) -> Any:
    if type(value) in kinds or Any in kinds or any(repr(value) == repr(each) for each in kinds.get(Literal, ())):
        return value
    if type(value) is int and float in kinds:
        return value
    if isinstance(value, float) and int in kinds and value.is_integer():
        return int(value)
    return _NO_FIT


def _misfit(value: Any, kinds: Kinds, where: str) -> UsageError:
    """Text is never shown: it may be a credential."""
    wanted = [_WORDS.get(kind, "a mapping" if dataclasses.is_dataclass(kind) else "") for kind in kinds]
    wanted += map(repr, kinds.get(Literal, ()))
    hint = ""
    if isinstance(value, dict) and not any(value.values()):
        hint = " In YAML, a value that starts with a brace needs quotes."
    elif isinstance(value, str) and re.fullmatch(r"[\d.]+(?:[, ']\d+)+|[\d.]+ ?[A-Za-z%]+", value):
        hint = " Write a number without a unit or separators, with a point for decimals: 10000, 1e4, 0.5"
    elif isinstance(value, (bool, float)) and str in kinds:
        hint = " If it is meant as text, quote it."
    found = {bool: str(value).lower(), int: str(value), float: str(value), Word: str(value)}.get(type(value))
    takes = " or ".join(dict.fromkeys(filter(None, wanted))) or "the name of an object in allow="
    return UsageError(f"{where} takes {takes}, not {found or _WORDS.get(type(value), 'that')}.{hint}")
