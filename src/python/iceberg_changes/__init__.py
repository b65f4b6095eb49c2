"""An exact change feed for Apache Iceberg tables, in pandas, Polars and DuckDB.

    import iceberg_changes as ic

    feed = ic.changes(catalog.load_table("shop.orders"), start="main~1", key="id")
    feed.to_polars()

A feed is exact, or it raises an `Error`. Warnings go to the logger `iceberg_changes`.
"""

import atexit

from . import _native
from ._arguments import Bound, FeedOptions, Table, TableOptions
from ._diff import Diff, DiffOptions, diff
from ._errors import (
    Damaged,
    DestinationError,
    EngineError,
    Error,
    InvalidRequest,
    NeedsFullReload,
    SchemaChanged,
    Unavailable,
    Unsupported,
)
from ._feed import Feed, changes, events
from ._follow import Follower, Step, follow
from ._query import snapshots, sql
from ._rows import Rows
from ._schema_change import SchemaChange
from ._sync import SyncReport, Verification, sync, verify
from ._view import View, view

__all__ = [
    "Bound",
    "Damaged",
    "DestinationError",
    "Diff",
    "DiffOptions",
    "EngineError",
    "Error",
    "Feed",
    "FeedOptions",
    "Follower",
    "InvalidRequest",
    "NeedsFullReload",
    "Rows",
    "SchemaChange",
    "SchemaChanged",
    "Step",
    "SyncReport",
    "Table",
    "TableOptions",
    "Unavailable",
    "Unsupported",
    "Verification",
    "View",
    "changes",
    "diff",
    "events",
    "follow",
    "snapshots",
    "sql",
    "sync",
    "verify",
    "view",
]

__version__: str = _native.VERSION

atexit.register(_native.at_exit)
