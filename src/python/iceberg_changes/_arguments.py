"""Arguments as people type them, in the one form that the native module takes."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsIndex, TypeAlias, TypedDict, Union

from . import _native, _pyiceberg, _storage_options
from ._errors import InvalidRequest
from ._view import View

if TYPE_CHECKING:
    import pyiceberg.table

Table: TypeAlias = Union[str, os.PathLike[str], "pyiceberg.table.Table", View]
"""A PyIceberg table, a view, `[CATALOG.]NAMESPACE.TABLE`, or the path or URL of a table's folder or metadata file."""

Bound: TypeAlias = int | str | datetime | date | timedelta | None
"""A snapshot id; a branch, tag, "seq:41" or time in a string, perhaps with "~2" after it; a time; or how long ago."""


class TableOptions(TypedDict, total=False):
    """Where tables are found, and what reading them may use."""

    catalog: str | None
    """The catalog for `NAMESPACE.TABLE`, from `.pyiceberg.yaml`."""
    storage_options: Mapping[str, object] | None
    """Store and catalog properties, by PyIceberg's names."""
    guess_version: bool
    """Read a catalog's table by its folder, at a version that may never have been committed."""
    memory_limit: int | str | None
    """Spill to disk beyond this, as in "512M". The default is half of the machine's memory."""


class FeedOptions(TableOptions, total=False):
    """What a feed watches, and how it comes out."""

    key: str | Sequence[str] | None
    """Pair a step's delete and insert with equal values in these columns into an update."""
    updates: bool | None
    """Pair by `key`, else the table's identifier fields, else v3 row ids."""
    net: bool
    """One step for the whole window."""
    columns: str | Sequence[str] | None
    """Watch and output only these columns."""
    filter: str | None
    """Watch only the rows where this SQL predicate is true."""
    deletes: Literal["rows", "keys"]
    """Equality deletes as whole rows, or as their keys alone."""
    dialect: Literal["iceberg", "spark"]
    """The names of the change columns and labels."""
    steps: Literal["commits", "snapshots"]
    """What makes one step."""
    compactions: Literal["read", "trust"]
    """Whether a commit that is labelled as a compaction is read."""
    retries: int
    """Retries in a row after a store or catalog failure."""


class Options(NamedTuple):
    events: bool
    key: str | list[str] | None
    updates: bool | None
    net: bool
    columns: str | list[str] | None
    filter: str | None
    deletes: str
    dialect: str
    steps: str
    compactions: str


class NativeView(NamedTuple):
    query: str
    tables: dict[str, NativeTable]


NativeTable: TypeAlias = str | _pyiceberg.ExternalTable | NativeView

_OTHER_NAMES = {
    "from_": "start",
    "to": "end",
    "starting_version": "start",
    "starting_timestamp": "start",
    "ending_version": "end",
    "ending_timestamp": "end",
    "where": "filter",
    "predicate": "filter",
    "row_filter": "filter",
    "selected_fields": "columns",
}


def check_keywords(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given).difference(known)):
        import difflib

        meant = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, list(known), n=1)
        advice = f"; did you mean {meant[0]!r}?" if meant else ""
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{advice}")


def checked(name: str, value: Any, kind: type, default: Any = None) -> Any:
    if value is None:
        return default
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def names(name: str, value: str | Iterable[str] | None) -> str | list[str] | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Iterable):
        listed = list(value)
        if all(isinstance(item, str) for item in listed):
            return listed
    raise TypeError(f"{name} must be a column's name or a list of names, not {value!r}")


def feed_options(given: FeedOptions, events: bool) -> Options:
    return Options(
        events=checked("events", events, bool, False),
        key=names("key", given.get("key")),
        updates=checked("updates", given.get("updates"), bool),
        net=checked("net", given.get("net"), bool, False),
        columns=names("columns", given.get("columns")),
        filter=checked("filter", given.get("filter"), str),
        deletes=checked("deletes", given.get("deletes"), str, "rows"),
        dialect=checked("dialect", given.get("dialect"), str, "iceberg"),
        steps=checked("steps", given.get("steps"), str, "commits"),
        compactions=checked("compactions", given.get("compactions"), str, "read"),
    )


def retries(given: int | None, follows: bool = False) -> int:
    if given is None:
        return _native.default_retries(follows)
    if operator.index(given) < 0:
        raise InvalidRequest("retries cannot be negative")
    return given


def seconds(name: str, value: float | timedelta) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {type(value).__name__}")
    if not value > 0:
        raise InvalidRequest(f"{name} must be more than 0 seconds")
    return value


def session(given: TableOptions, follows: bool = False) -> _native.Session:
    limit = given.get("memory_limit")
    return _native.Session(
        given.get("catalog"),
        _storage_options.properties(given.get("storage_options")),
        checked("guess_version", given.get("guess_version"), bool, False),
        None if limit is None else str(limit),
        follows,
    )


def table(value: Table, given: TableOptions, version: _pyiceberg.Version = "own") -> NativeTable:
    if isinstance(value, View):
        return NativeView(value.query, {name: table(each, given, version) for name, each in value.tables.items()})
    if isinstance(value, str):
        return os.path.expanduser(value)
    if isinstance(value, os.PathLike):
        # A path is never taken for a name in a catalog.
        return os.path.abspath(os.path.expanduser(value))
    if _pyiceberg.is_table(value):
        return _pyiceberg.ExternalTable(value, _storage_options.properties(given.get("storage_options")), version)
    raise TypeError(f"a table must be a PyIceberg Table, a name, a path or a URL, not {type(value).__name__}")


def bound(name: str, value: Bound) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        return str(operator.index(value))
    try:
        return _moment(name, value).astimezone(timezone.utc).isoformat()
    except InvalidRequest:
        raise
    except (OverflowError, ValueError):
        raise InvalidRequest(f"{name} is out of range; {name}=None leaves it open") from None


def _moment(name: str, value: object) -> datetime:
    """Without a zone it is local time, as `datetime.now()` is."""
    if isinstance(value, timedelta):
        if value < timedelta(0):
            raise InvalidRequest(f"{name} is a negative timedelta; it means how long ago, so drop the sign")
        value = datetime.now(timezone.utc) - value
    if isinstance(value, datetime):
        # A plain datetime, since pandas' Timestamp has other rules.
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, date):
        return datetime.combine(value, time())
    advice = "; a float cannot hold a snapshot id exactly" if isinstance(value, float) else ""
    raise TypeError(f"{name} must be an int, str, datetime, timedelta or None, not {type(value).__name__}{advice}")
