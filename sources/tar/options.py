"""What a user may choose about reading a tar, and the rule that turns names into keys and fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from shardline.sources.errors import UsageError
from shardline.sources.lazy_fields import LazyFields
from shardline.sources.limits import Limits
from shardline.sources.tar import _scan
from shardline.sources.tar.dots import DotWatch

KeyRule = Callable[[str], tuple[str, str] | None]


def split_name(name: str) -> tuple[str, str] | None:
    """Split a member's name into key and field, at the first dot of its base name, as WebDataset does.

    The field is lower-cased. None means that the member belongs to no sample: it has no extension,
    is metadata such as `__meta__/x.json`, or is one of macOS's `._*` and `.DS_Store` files.
    """
    return _scan.split_name(name)


@dataclass(frozen=True)
class TarOptions:
    """How to read a shard.

    Attributes:
        fields: The fields to load, as spelled or in lower case; None for all. A sample with none of them is
            still a sample.
        key: Replaces `split_name`. It is not asked about macOS's `._*` and `.DS_Store` files.
        end_marker: Whether a shard without tar's end marker counts as cut.
        limits: The sizes past which a member or a header is refused.
        dots: Is shared by all readings with these options, so that it warns once. None for no warning.
        lazy: The fields that a reading by index gives as references. A scan by itself does not.
    """

    fields: frozenset[str] | None = None
    key: KeyRule | None = None
    end_marker: bool = True
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    dots: DotWatch | None = field(default_factory=DotWatch, compare=False, repr=False)
    lazy: LazyFields = LazyFields()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if self.fields:
            object.__setattr__(self, "fields", self.fields | {name.lower() for name in self.fields})

    def warn_if_merged(self, shard: str, key: str, fields: Sequence[str], alone: bool = False) -> None:
        """Warn if dots seem to have merged files into this sample, unless the user chose the rule for keys."""
        if self.dots is not None and self.key is None:
            self.dots.check(shard, key, fields, alone)

    @property
    def rule(self) -> KeyRule | None:
        """The user's key rule with its results checked, or None for the default rule."""
        return None if self.key in (None, split_name) else partial(_apply, self.key)


def whole_name(name: str) -> tuple[str, str]:
    """The rule for reading members ungrouped."""
    return name, ""


def _apply(rule: KeyRule, name: str) -> tuple[str, str] | None:
    base = name.rpartition("/")[2]
    if base.startswith("._") or base == ".DS_Store":
        return None
    try:
        pair = rule(name)
    except Exception as error:  # a bug, which must not be skipped as damage
        raise UsageError(f"key= failed on the name {name!r}: {error!r}") from error
    match pair:
        case None | (None, None):  # the second is how WebDataset's rules say it
            return None
        case (str(key), str(field)):
            return key, field
    raise UsageError(f"key= must return (key, field) as two strings, or None. For {name!r} it gave {pair!r}.")
