"""Give a column one Arrow type, where its files have given it several."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardline.sources.errors import DataError
from shardline.sources.extras import require


class MixedTypesError(DataError):
    """No type holds all the values of `column`."""

    column = ""


def plain_type(kind: Any) -> Any:
    """The type that gives the same Python values without dictionaries or views, and has room for any length."""
    pyarrow = require("pyarrow", "parquet")
    types = pyarrow.types
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pyarrow.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pyarrow.large_binary()
    if types.is_list(kind) or types.is_large_list(kind):
        return pyarrow.large_list(plain_type(kind.value_type))
    if types.is_fixed_size_list(kind):
        return pyarrow.list_(plain_type(kind.value_type), kind.list_size)
    if types.is_map(kind):
        return pyarrow.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if types.is_struct(kind):
        return pyarrow.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def common_type(column: str, types: Mapping[Any, str]) -> Any:
    """The type that holds the values of all `types`, each of which is given with a place where it was found."""
    pyarrow = require("pyarrow", "parquet")
    common, origin = pyarrow.null(), ""
    for kind, place in types.items():
        schemas = [pyarrow.schema([(column, each)]) for each in (common, plain_type(kind))]
        try:
            wider = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pyarrow.ArrowException:
            error = MixedTypesError(
                f"The column {column!r} is {common} in {origin}, but {plain_type(kind)} in {place}. "
                "Give it one type, or leave it out with columns=."
            )
            error.column = column
            raise error from None
        if wider != common:
            common, origin = wider, place
    return common


def converted(array: Any, kind: Any, column: str, place: str) -> Any:
    """`array` as `kind`, which `common_type` gave. It raises rather than change a value."""
    pyarrow = require("pyarrow", "parquet")
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pyarrow.nulls(len(array), kind)
    try:
        try:
            return array.cast(kind)
        except (pyarrow.ArrowTypeError, pyarrow.ArrowNotImplementedError):  # structs with other fields, in old pyarrow
            return pyarrow.array(array.to_pylist(), kind)
    except pyarrow.ArrowException as error:
        raise DataError(
            f"{place}: the column {column!r} is {kind} elsewhere, which cannot hold its values here ({error}). "
            "Give it one type, or leave it out with columns=."
        ) from None
