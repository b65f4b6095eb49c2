"""A replica in PostgreSQL or SQLite."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, NamedTuple

from . import _arguments, _native
from ._arguments import Bound, Table, TableOptions
from ._errors import InvalidRequest
from ._pyiceberg import ExternalTable

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SyncReport(NamedTuple):
    """What one call of `sync` did."""

    target: str
    """The replica's name."""
    snapshot_id: int | None
    """The snapshot that it now equals; `None` is the empty table."""
    transactions: int
    rows: int
    """How many rows were removed or added. An update counts as both."""


class Verification(NamedTuple):
    """How a replica compares with its table. It is true if they are equal."""

    target: str
    snapshot_id: int | None
    """The snapshot of the replica's position."""
    missing_rows: int
    """How many rows only the table has. A changed row is both missing and extra."""
    extra_rows: int
    examples: list[str]
    """Some of the rows that differ."""

    def __bool__(self) -> bool:
        return self.missing_rows == self.extra_rows == 0


class Replica(NamedTuple):
    table: str | ExternalTable
    destination: str
    into: str | None
    retries: int


class SyncOptions(NamedTuple):
    end: str | None
    key: str | list[str] | None
    no_key: bool
    columns: str | list[str] | None
    filter: str | None
    compactions: str
    poll_interval: float | None
    adopt: bool
    reload: bool


def sync(
    table: Table,
    destination: str,
    *,
    into: str | None = None,
    end: Bound = None,
    key: str | Sequence[str] | None = None,
    no_key: bool = False,
    columns: str | Sequence[str] | None = None,
    filter: str | None = None,
    compactions: Literal["read", "trust"] = "read",
    follow: bool = False,
    poll_interval: float | timedelta = 1.0,
    adopt: bool = False,
    reload: bool = False,
    retries: int | None = None,
    **options: Unpack[TableOptions],
) -> SyncReport:
    """Brings a database's table up to date, exactly once. Its readers always see some committed state of `table`.

    The first call creates the replica and loads the current rows. Its position is kept in the database.

    Args:
        table: As for `changes`. A PyIceberg table is asked of its catalog, for its latest commit.
        destination: "postgresql://user@host/database" or "sqlite:///file.db".
        into: The replica's `[SCHEMA.]NAME`; by default, the table's name.
        end: The bound to end at, or the branch to follow.
        key: The primary key; by default, the table's identifier fields.
        no_key: Give the replica no primary key, whatever the identifier fields.
        columns: Copy only these columns.
        filter: Copy only the rows where this SQL predicate is true.
        compactions: As for `changes`.
        follow: Never return, but wait for new commits. Ctrl-C rolls back what is not committed.
        poll_interval: How often to look for new commits, in seconds.
        adopt: Take over a replica whose table had another name or place.
        reload: Load every row again, which also allows another key, columns or filter.
        retries: Retries in a row after a store, catalog or database fails; 5 by default, or 20 with `follow`.
        **options: `catalog`, `storage_options`, `guess_version` and `memory_limit`, as for `changes`.
    """
    _arguments.check_keywords("sync", options, TableOptions.__annotations__)
    if no_key and key is not None:
        raise InvalidRequest("pass `key` or `no_key`, not both")
    source = _arguments.table(table, options, "followed" if follow else "latest")
    replica = _replica(source, destination, into, _arguments.retries(retries, follows=bool(follow)))
    asked = SyncOptions(
        end=_arguments.bound("end", end),
        key=_arguments.names("key", key),
        no_key=_arguments.checked("no_key", no_key, bool, False),
        columns=_arguments.names("columns", columns),
        filter=_arguments.checked("filter", filter, str),
        compactions=_arguments.checked("compactions", compactions, str, "read"),
        poll_interval=_arguments.seconds("poll_interval", poll_interval) if follow else None,
        adopt=_arguments.checked("adopt", adopt, bool, False),
        reload=_arguments.checked("reload", reload, bool, False),
    )
    return SyncReport(**_native.sync(_arguments.session(options), replica, asked))


def verify(
    table: Table,
    destination: str,
    *,
    into: str | None = None,
    retries: int | None = None,
    **options: Unpack[TableOptions],
) -> Verification:
    """Compares a replica with `table` at the replica's position, and changes nothing. The arguments are `sync`'s."""
    _arguments.check_keywords("verify", options, TableOptions.__annotations__)
    source = _arguments.table(table, options, "latest")
    replica = _replica(source, destination, into, _arguments.retries(retries))
    return Verification(**_native.verify(_arguments.session(options), replica))


def _replica(table: str | ExternalTable, destination: str, into: str | None, retries: int) -> Replica:
    url = _arguments.checked("destination", destination, str, "")
    return Replica(table, url, _arguments.checked("into", into, str), retries)
