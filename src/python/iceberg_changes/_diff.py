"""The changes that turn one table or view into another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from . import _arguments, _native
from ._arguments import Bound, FeedOptions, Table, TableOptions
from ._changes import Changes

if TYPE_CHECKING:
    from typing_extensions import Unpack


class DiffOptions(TableOptions, total=False):
    """What a diff compares, and how its rows pair."""

    key: str | Sequence[str] | None
    """Pair a delete and an insert with equal values in these columns into an update."""
    updates: bool | None
    """Pair by `key`, else by identifier fields or a view's own key."""
    columns: str | Sequence[str] | None
    """Compare and output only these columns."""
    filter: str | None
    """Compare only the rows where this SQL predicate is true."""


class Diff(Changes):
    """The changes that turn one table into another, removals first. Each read compares the same two versions."""

    def __init__(self, name: str, rows: _native.Rows) -> None:
        super().__init__(rows)
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name} with the columns {self.column_names}>"


def diff(
    a: Table, b: Table, start: Bound = None, end: Bound = None, *, events: bool = False, **options: Unpack[DiffOptions]
) -> Diff:
    """The changes that turn `a` into `b`: a row that only `a` has is a delete, and one that only `b` has an insert.

        ic.diff("prod.shop.orders", "staging.shop.orders", key="id").to_polars()

    Columns match by name, and equal rows count separately. The result has the columns of `changes`.

    Args:
        a: A table or view, as `changes` takes it.
        b: Another, or the same at another bound.
        start: The bound that `a` is read at. `None` is its current snapshot.
        end: The same for `b`.
        events: Rows as `events` gives them, and not as `changes` does.
        **options: `key`, `updates`, `columns` and `filter`, and the options that find a table, as for `changes`.
    """
    _arguments.check_keywords("diff", options, DiffOptions.__annotations__)
    name, rows = _native.diff(
        _arguments.session(options),
        (_arguments.table(a, options), _arguments.bound("start", start)),
        (_arguments.table(b, options), _arguments.bound("end", end)),
        _arguments.feed_options(cast(FeedOptions, options), events),
    )
    return Diff(name, rows)
