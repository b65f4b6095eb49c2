"""Errors, sorted by what the caller must do about them."""

from collections.abc import Sequence

from ._schema_change import SchemaChange, parse_schema_changes


class Error(Exception):
    """The base of this package's errors. A feed is exact, or it raises one of these."""


class InvalidRequest(Error, ValueError):
    """The call is wrong: fix an argument, query, setting or permission."""


class NeedsFullReload(Error):
    """The table no longer holds the start of the window: empty the replica, and read with `net=True` and no start."""


class SchemaChanged(Error):
    """The next step has a rename or a new default: change the replica, and pass `accept_schema=error.schema_id`."""

    schema_id: int
    """The schema of the next step."""
    changes: Sequence[SchemaChange]
    """How it differs from that of the step before."""


class Unavailable(Error):
    """A store, catalog or destination failed in a way that may pass: retry."""


class Damaged(Error):
    """A file of the table is missing, cut short or corrupt: restore it."""


class Unsupported(Error):
    """The table uses something that this package cannot read."""


class DestinationError(Error):
    """The destination of `sync` failed, or refused the rows: repair it."""


class EngineError(Error):
    """DataFusion failed, for instance on its memory limit or in a filter's arithmetic."""


def schema_changed(message: str, schema_id: int, changes: str) -> SchemaChanged:
    error = SchemaChanged(f"{message}\nTo go on: pass accept_schema={schema_id}.")
    error.schema_id, error.changes = schema_id, parse_schema_changes(changes)
    return error
