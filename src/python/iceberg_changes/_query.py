"""SQL, and a table's snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import _arguments, _native
from ._arguments import Table, TableOptions
from ._rows import Listing, Rows

if TYPE_CHECKING:
    from typing_extensions import Unpack


def sql(query: str, tables: Mapping[str, Table] | None = None, **options: Unpack[TableOptions]) -> Rows:
    """Plans a query with `changes()`, `change_events()`, `change_plan()` and `snapshots()`. Each read runs it.

        ic.sql("SELECT count(*) FROM changes('t', 'main~1')", tables={"t": table}).to_pandas()

    Args:
        query: One statement. It may name paths, and the tables of the catalogs in `.pyiceberg.yaml`.
        tables: Names for Iceberg tables, each as `changes` takes it.
        **options: `catalog`, `storage_options`, `guess_version` and `memory_limit`, as for `changes`.
    """
    _arguments.check_keywords("sql", options, TableOptions.__annotations__)
    named = {name: _arguments.table(table, options) for name, table in (tables or {}).items()}
    return Rows(_native.sql(_arguments.session(options), query, named))


def snapshots(table: Table, **options: Unpack[TableOptions]) -> Rows:
    """A row for each retained snapshot of `table`, oldest first, from its metadata alone.

    `table` and `options` are as for `changes`.
    """
    _arguments.check_keywords("snapshots", options, TableOptions.__annotations__)
    return Listing(_native.snapshots(_arguments.session(options), _arguments.table(table, options)))
