"""The changes between two bounds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _arguments, _native
from ._arguments import Bound, FeedOptions, Table
from ._changes import Changes
from ._rows import Listing, Rows

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Feed(Changes):
    """The changes between two snapshots, in apply order: step by step, and within a step the removals first.

    Nothing is read until rows are asked for, and every read gives the same rows, whatever is committed meanwhile.
    """

    def __init__(self, window: _native.Window, options: FeedOptions) -> None:
        super().__init__(window.rows())
        self._window = window
        # The table's options stay out, since they hold credentials.
        self._shown = {name: value for name, value in options.items() if name in _arguments.Options._fields}

    @property
    def start_snapshot_id(self) -> int | None:
        """The snapshot that it starts after; `None` is the empty table."""
        return self._window.start_snapshot_id

    @property
    def end_snapshot_id(self) -> int | None:
        """The snapshot that it ends at, and so the next `start`; `None` is the empty table."""
        return self._window.end_snapshot_id

    @property
    def end(self) -> int | str | None:
        """The next `start`: `end_snapshot_id`, or for a view, which has no such id, a list of its tables' ids."""
        view_range = self._window.view_range
        return self.end_snapshot_id if view_range is None else view_range[1]

    def plan(self) -> Rows:
        """A row for each step: its snapshots, strategy, files, bytes and fallbacks. It opens no data file."""
        return Listing(self._window.plan())

    def _selected(self, columns: list[str], condition: str | None) -> _native.Rows:
        return self._window.selected([self.column_names.index(name) for name in columns], condition)

    def __repr__(self) -> str:
        start, end = (
            "the empty table" if snapshot_id is None else f"snapshot {snapshot_id}"
            for snapshot_id in (self.start_snapshot_id, self.end_snapshot_id)
        )
        if view_range := self._window.view_range:
            start, end = view_range[0] or "no rows", view_range[1]
        options = "".join(f", {name}={value!r}" for name, value in self._shown.items())
        return f"<Feed of {self._window.table!r} from {start} to {end}{options}, with the columns {self.column_names}>"


def changes(table: Table, start: Bound = None, end: Bound = None, **options: Unpack[FeedOptions]) -> Feed:
    """The rows that were inserted and deleted after `start`, up to and including `end`.

    The table's columns come first, then `_change_type`, `_change_ordinal`, `_commit_snapshot_id`
    and `_commit_timestamp`.

    Args:
        table: A PyIceberg table, as of its last refresh; `[CATALOG.]NAMESPACE.TABLE` from `.pyiceberg.yaml`;
            the path or URL of a table's folder or metadata file; or a `view`.
        start: A snapshot id; a branch, tag, "seq:41", "main~2" or "4120983~1"; a datetime, which is local time
            unless it has a zone; or a timedelta for that long ago. `None` is the empty table.
        end: The same. `None` is the current snapshot.
        key: Columns that pair a step's delete and insert into `UPDATE_BEFORE` and `UPDATE_AFTER`.
        updates: Pair by `key`, else the table's identifier fields, else v3 row ids.
        net: One step for the whole window.
        columns: Watch and output only these columns.
        filter: Watch only the rows where this SQL predicate is true. A row that leaves it is a delete.
        deletes: Equality deletes as whole "rows", or as their "keys" alone.
        dialect: "iceberg" or "spark": the names of the change columns and labels.
        steps: One step for each of the table's "commits", or for each of their "snapshots".
        compactions: "read" commits that are labelled as compactions, or "trust" the label.
        retries: Retries in a row after a store fails while rows are read; 5 by default.
        catalog: The catalog for `NAMESPACE.TABLE`.
        storage_options: Store and catalog properties, such as `{"s3.region": "eu-north-1"}`.
        guess_version: Read a catalog's table by its folder, at a version that may never have been committed.
        memory_limit: Spill to disk beyond this, as in "512M"; by default half of the machine's memory.

    Raises:
        NeedsFullReload: `start` has expired.
    """
    return _feed("changes", table, start, end, options)


def events(table: Table, start: Bound = None, end: Bound = None, **options: Unpack[FeedOptions]) -> Feed:
    """As `changes`, with one row for each event: `op`, `before`, `after`, `snapshot`, `ts` and `ordinal`.

    It pairs updates whenever there is a key, identifier fields or row ids, unless `updates=False`.
    """
    return _feed("events", table, start, end, options)


def _feed(function: str, table: Table, start: Bound, end: Bound, options: FeedOptions) -> Feed:
    _arguments.check_keywords(function, options, FeedOptions.__annotations__)
    window = _native.Window(
        _arguments.session(options),
        _arguments.table(table, options),
        _arguments.bound("start", start),
        _arguments.bound("end", end),
        _arguments.feed_options(options, events=function == "events"),
        _arguments.retries(options.get("retries")),
    )
    return Feed(window, options)
