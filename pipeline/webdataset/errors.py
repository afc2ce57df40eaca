"""Make one error catchable both as shardline's and as the one that WebDataset raises in its place."""

from __future__ import annotations

import copyreg
import tarfile
from functools import cache
from typing import Any, TypeVar, cast

from shardline.sources.errors import DataError

E = TypeVar("E", bound=Exception)


class _Joined(type):
    """The type of the classes that `_joined` makes. A DataLoader's worker pickles the class of its error."""


@cache
def _joined(ours: Any, theirs: type[Exception]) -> Any:
    """A subclass of both, which is built from a message, shown and pickled as `ours` is."""
    kept = {name: getattr(ours, name) for name in ("__module__", "__init__", "__str__", "__reduce__")}
    return _Joined(ours.__name__, (ours, theirs), kept)


def _recipe(kind: Any) -> Any:
    return _joined, kind.__bases__


copyreg.pickle(_Joined, _recipe)


def also(error: E, kind: type[Exception]) -> E:
    """`error` with its message, attributes and traceback, as an instance of `kind` too."""
    if isinstance(error, kind):
        return error
    bases: Any = (type(error), kind)
    joined = _joined(*bases)(*error.args)
    vars(joined).update(vars(error))
    joined.__cause__ = error.__cause__
    return cast(E, joined.with_traceback(error.__traceback__))


def like_original(error: E, *kinds: type[Exception]) -> E:
    """`also` of the library's error that shardline reworded, if that is one of `kinds`, and else of the first."""
    original: BaseException | None = error
    while original is not None and type(original).__module__.startswith("shardline."):
        original = original.__cause__ or original.__context__
    if not isinstance(original, kinds):
        return also(error, kinds[0])
    joined = also(error, type(original))
    vars(joined).update(vars(original))  # such as the position in a JSONDecodeError
    return joined


def shard_error(error: Exception, local: bool) -> Exception:
    """What reading a shard raised, in WebDataset's terms. `local` is true of a file on this machine."""
    if not isinstance(error, DataError):
        return error
    if "pass end_marker=False" in str(error):  # an argument that WebDataset's interface does not have
        error.args = (str(error).replace("pass end_marker=False", "set WDS_END_MARKER=0"),)
    if isinstance(error, OSError) and local:
        return like_original(error, OSError)
    if " has the field " in str(error):  # twice in one sample
        return also(error, ValueError)
    # That includes a failed download or command. WebDataset raises an OSError if it sees the exit status in
    # time, and otherwise a tarfile.ReadError.
    return also(error, tarfile.ReadError)
