"""A query, wherever a table is taken."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._arguments import Table


@dataclass(frozen=True)
class View:
    """A query whose result `changes`, `events`, `follow` and `sync` take in place of a table."""

    query: str
    tables: Mapping[str, Table] = field(repr=False)


def view(query: str, tables: Mapping[str, Table] | None = None) -> View:
    """The result of `query`, as a table with changes. Nothing is read or checked until it is used.

        revenue = ic.view("SELECT country, sum(amount) AS total FROM orders GROUP BY 1", tables={"orders": table})
        ic.changes(revenue, start="yesterday").to_polars()

    Args:
        query: One `SELECT`. It may name the tables of the catalogs in `.pyiceberg.yaml`.
        tables: Names for Iceberg tables or other views, each as `changes` takes it.
    """
    if not isinstance(query, str):
        raise TypeError(f"query must be a str, not {type(query).__name__}")
    return View(query, dict(tables or {}))
