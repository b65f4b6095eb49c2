"""Rows as a source of Polars' lazy engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import polars


def scan(rows: _native.Rows, selected: Callable[[list[str], str | None], _native.Rows]) -> polars.LazyFrame:
    """`selected(columns, condition)` gives at least those columns and rows of `rows`."""
    import polars
    from polars.io.plugins import register_io_source

    from ._polars_filter import condition_of

    no_rows = polars.DataFrame(rows.empty())

    def read(
        columns: list[str] | None, predicate: polars.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[polars.DataFrame]:
        wanted = no_rows.columns if columns is None else columns
        filtered = [] if predicate is None else predicate.meta.root_names()
        # The limit counts rows before the predicate.
        condition = None if predicate is None or limit is not None else condition_of(predicate, no_rows.schema)
        needed = [name for name in no_rows.columns if name in wanted or name in filtered] or no_rows.columns[-1:]
        yield no_rows.select(wanted)
        for batch in selected(needed, condition).batches_with_pauses():
            frame = polars.DataFrame(batch)
            if limit is not None:
                frame = frame.head(limit)
                limit -= frame.height
            # Polars does not apply the predicate again, and the condition may say less than it.
            yield (frame if predicate is None else frame.filter(predicate))[:, wanted]
            if limit == 0:
                break

    return register_io_source(read, schema=no_rows.schema)
