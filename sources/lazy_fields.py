"""Which fields `lazy=` names."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shardline.sources.errors import ShardlineWarning, UsageError


@dataclass(frozen=True)
class LazyFields:
    """Holds each field whose name or last extension is among `names`, which are in lower case."""

    names: frozenset[str] = frozenset()

    @staticmethod
    def of(given: Collection[str] | None) -> LazyFields:
        """Those that a user has named."""
        names = [given] if isinstance(given, str) else [] if given is None else given
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise UsageError(f'lazy takes the names of fields, as in lazy=["mp4"], not {given!r}.')
        return LazyFields(frozenset(name.lstrip(".") for name in " ".join(names).replace(";", " ").lower().split()))

    def __bool__(self) -> bool:
        return bool(self.names)

    def __contains__(self, field: str) -> bool:
        return not self.names.isdisjoint(_spellings(field))

    def unmatched(self, fields: Iterable[str]) -> list[str]:
        """The names that none of these fields goes by."""
        return sorted(self.names.difference(*map(_spellings, set(fields))))

    def warn_if_unmatched(self, fields: Collection[str], where: str) -> None:
        """Warn of a name that is probably mistyped. `fields` are those of some samples of `where`."""
        if fields and (missing := self.unmatched(fields)):
            message = (
                f"lazy= names {missing}, but the samples of {where} that were looked at have no such file, only "
                f"{sorted(fields)[:20]}. Correct the name, or the field is read whole."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=2)


def _spellings(field: str) -> tuple[str, str]:
    return field.lower(), field.lower().rpartition(".")[2]
