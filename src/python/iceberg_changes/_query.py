"""SQL, and a table's snapshots."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from . import _arguments, _native, _parameters
from ._arguments import Table, TableOptions
from ._rows import Listing, Rows

if TYPE_CHECKING:
    import polars
    from typing_extensions import Unpack


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


def sql(
    query: str,
    tables: Mapping[str, Table | _ArrowStream | polars.LazyFrame] | None = None,
    params: Sequence[object] | Mapping[str, object] | None = None,
    **options: Unpack[TableOptions],
) -> Rows:
    """Plans a query with `changes()`, `change_events()`, `diff()` and the other functions. Each read runs it.

        ic.sql("SELECT count(*) FROM changes('t', $1)", tables={"t": table}, params=["main~1"]).to_pandas()

    Args:
        query: One statement. It may name paths, and the tables of the catalogs in `.pyiceberg.yaml`.
        tables: Names for Iceberg tables, each as `changes` takes it; for feeds; and for pandas and Polars frames,
            Arrow tables and all else that gives an Arrow stream, which are read into memory at once.
        params: A list of the values of `$1`, `$2` and so on, or a dict of those of `$name`.
        **options: `catalog`, `storage_options`, `guess_version` and `memory_limit`, as for `changes`.
    """
    _arguments.check_keywords("sql", options, TableOptions.__annotations__)
    values = _parameters.parameters(params)
    named: dict[str, _arguments.NativeTable] = {}
    frames: dict[str, _native.Rows] = {}
    for name, table in (tables or {}).items():
        if (rows := _rows_of(table)) is None:
            named[name] = _arguments.table(cast(Table, table), options)
        else:
            frames[name] = rows
    return Rows(_native.sql(_arguments.session(options), query, named, frames, values))


def _rows_of(value: Any) -> _native.Rows | None:
    if isinstance(value, Rows):
        return value._rows
    if (module := sys.modules.get("polars")) and isinstance(value, module.LazyFrame | module.DataFrame):
        # Polars exports a column of the type Null with a buffer, which Arrow's Rust library refuses.
        as_text = {module.Null: module.String, module.List(module.Null): module.List(module.String)}
        value = value.lazy().cast(as_text).collect()
    return _native.Rows.of_stream(value) if hasattr(value, "__arrow_c_stream__") else None


def snapshots(table: Table, **options: Unpack[TableOptions]) -> Rows:
    """A row for each retained snapshot of `table`, oldest first, from its metadata alone.

    `table` and `options` are as for `changes`.
    """
    _arguments.check_keywords("snapshots", options, TableOptions.__annotations__)
    return Listing(_native.snapshots(_arguments.session(options), _arguments.table(table, options)))
