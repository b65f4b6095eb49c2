"""A replica in PostgreSQL or SQLite."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, NamedTuple, cast, overload

from . import _arguments, _native
from ._arguments import Bound, Table, TableOptions
from ._errors import InvalidRequest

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


class Destination(NamedTuple):
    url: str
    into: str | None
    schema: str | None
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
    atomic: bool
    connections: int | None


class SyncKeywords(TableOptions, total=False):
    into: str | None
    schema: str | None
    end: Bound
    key: str | Sequence[str] | None
    no_key: bool
    columns: str | Sequence[str] | None
    filter: str | None
    compactions: Literal["read", "trust"]
    follow: bool
    poll_interval: float | timedelta
    atomic: bool
    connections: int | None
    adopt: bool
    reload: bool
    retries: int | None


@overload
def sync(table: Table, destination: str, **options: Unpack[SyncKeywords]) -> SyncReport: ...  # type: ignore[overload-overlap]
@overload
def sync(table: Sequence[Table], destination: str, **options: Unpack[SyncKeywords]) -> list[SyncReport]: ...
def sync(
    table: Table | Sequence[Table],
    destination: str,
    *,
    into: str | None = None,
    schema: str | None = None,
    end: Bound = None,
    key: str | Sequence[str] | None = None,
    no_key: bool = False,
    columns: str | Sequence[str] | None = None,
    filter: str | None = None,
    compactions: Literal["read", "trust"] = "read",
    follow: bool = False,
    poll_interval: float | timedelta = 1.0,
    atomic: bool = False,
    connections: int | None = None,
    adopt: bool = False,
    reload: bool = False,
    retries: int | None = None,
    **options: Unpack[TableOptions],
) -> SyncReport | list[SyncReport]:
    """Brings a database's table up to date, exactly once. Its readers always see some committed state of `table`.

    The first call creates the replica and loads the current rows. Its position is kept in the database.
    For a list or a pattern it returns a list. A table that fails does not stop the others, and is raised after them.

    Args:
        table: As for `changes`. A PyIceberg table is asked of its catalog, for its latest commit.
            It may be a pattern, as in "prod.shop.*", or a list of tables and patterns.
        destination: "postgresql://user@host/database" or "sqlite:///file.db".
        into: The replica's `[SCHEMA.]NAME`; by default, the table's name.
        schema: The schema of the replicas, in PostgreSQL.
        end: The bound to end at, or the branch to follow.
        key: The primary key; by default, the table's identifier fields.
        no_key: Give the replica no primary key, whatever the identifier fields.
        columns: Copy only these columns.
        filter: Copy only the rows where this SQL predicate is true.
        compactions: As for `changes`.
        follow: Never return, but wait for new commits. Ctrl-C rolls back what is not committed.
        poll_interval: How often to look for new commits, in seconds.
        atomic: Write all the replicas in one transaction, as those that foreign keys tie always are.
        connections: How many connections the tables share; 8 by default.
        adopt: Take over a replica whose table had another name or place.
        reload: Load every row again, which also allows another key, columns or filter.
        retries: Retries in a row after a store, catalog or database fails; 5 by default, or 20 with `follow`.
        **options: `catalog`, `storage_options`, `guess_version` and `memory_limit`, as for `changes`.
    """
    _arguments.check_keywords("sync", options, TableOptions.__annotations__)
    if no_key and key is not None:
        raise InvalidRequest("pass `key` or `no_key`, not both")
    if _arguments.checked("connections", connections, int, 1) < 1:
        raise InvalidRequest("connections must be at least 1")
    is_list = isinstance(table, (list, tuple))
    tables = cast("Sequence[Table]", table if is_list else [table])
    sources = [_arguments.table(each, options, "followed" if follow else "latest") for each in tables]
    where = _destination(destination, into, schema, _arguments.retries(retries, follows=bool(follow)))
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
        atomic=_arguments.checked("atomic", atomic, bool, False),
        connections=connections,
    )
    has_pattern, found = _native.sync(_arguments.session(options, follows=True), sources, where, asked)
    reports = [SyncReport(**report) for report in found]
    return reports if is_list or has_pattern else reports[0]


def verify(
    table: Table,
    destination: str,
    *,
    into: str | None = None,
    schema: str | None = None,
    retries: int | None = None,
    **options: Unpack[TableOptions],
) -> Verification:
    """Compares a replica with `table` at the replica's position, and changes nothing. The arguments are `sync`'s."""
    _arguments.check_keywords("verify", options, TableOptions.__annotations__)
    source = _arguments.table(table, options, "latest")
    where = _destination(destination, into, schema, _arguments.retries(retries))
    return Verification(**_native.verify(_arguments.session(options), source, where))


def _destination(url: str, into: str | None, schema: str | None, retries: int) -> Destination:
    return Destination(
        url=_arguments.checked("destination", url, str, ""),
        into=_arguments.checked("into", into, str),
        schema=_arguments.checked("schema", schema, str),
        retries=retries,
    )
