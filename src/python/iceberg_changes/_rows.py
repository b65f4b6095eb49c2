"""Rows, and their ways into other libraries."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _html, _lazy, _native

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow


def _require(module: str, call: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"{call} needs {module}: pip install {module}", name=module) from None


class Rows:
    """Rows that can be read any number of times.

    DuckDB, and any other library that takes an Arrow stream, reads this object as it is.
    A read releases the GIL, and stops on Ctrl-C.
    """

    def __init__(self, rows: _native.Rows) -> None:
        self._rows = rows

    @property
    def schema(self) -> pyarrow.Schema:
        """The columns and their types. It reads no rows."""
        return _require("pyarrow", "schema").schema(self._rows)

    @property
    def column_names(self) -> list[str]:
        """The columns' names. It reads no rows, and needs no other library."""
        return self._rows.column_names

    def to_arrow(self) -> pyarrow.Table:
        """Reads all rows into a pyarrow table."""
        reader = _require("pyarrow", "to_arrow()").RecordBatchReader
        return reader.from_stream(self._rows.collect()).read_all()

    def to_batches(self) -> Iterator[pyarrow.RecordBatch]:
        """Reads a pyarrow batch at a time, in bounded memory. Dropping the iterator stops the read."""
        reader = _require("pyarrow", "to_batches()").RecordBatchReader

        def only_batch(rows: _native.Rows) -> pyarrow.RecordBatch:
            return reader.from_stream(rows).read_next_batch()

        # A generator would seem to have ended, if it were asked again after an error.
        return map(only_batch, self._rows.batches())

    def to_pandas(self, **options: Any) -> pandas.DataFrame:
        """Reads all rows into a pandas frame. `options` are those of `pyarrow.Table.to_pandas`.

        The columns have Arrow's types, since NumPy's would round the integers of a column with a NULL.
        `types_mapper=None` gives NumPy's.
        """
        options.setdefault("types_mapper", _require("pandas", "to_pandas()").ArrowDtype)
        _require("pyarrow", "to_pandas()")
        return self.to_arrow().to_pandas(**options)

    def to_polars(self) -> polars.DataFrame:
        """Reads all rows into a Polars frame. It needs no pyarrow."""
        frame: type[polars.DataFrame] = _require("polars", "to_polars()").DataFrame
        return frame(self._rows.collect())

    def lazy(self) -> polars.LazyFrame:
        """A Polars frame that reads when it is collected, and can be collected again. It needs no pyarrow.

        A table's feed reads only the columns and rows that the query needs. A filter is Polars' own, and so drops
        a delete that has a NULL in its column.
        """
        _require("polars", "lazy()")
        return _lazy.scan(self._rows, self._selected)

    def _selected(self, columns: list[str], condition: str | None) -> _native.Rows:
        """At least `columns`, of at least the rows for which the SQL `condition` is true."""
        return self._rows

    def __arrow_c_schema__(self) -> object:
        """Arrow's PyCapsule protocol."""
        return self._rows.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Arrow's PyCapsule protocol. Each call starts a read of its own."""
        return self._rows.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return f"<Rows with the columns {self.column_names}>"

    def _repr_html_(self) -> str | None:
        """A notebook shows the first rows."""
        return _html.table(self._rows, caption=repr(self), most_rows=10)


class Listing(Rows):
    """Rows from metadata, which are in memory and so can be shown."""

    def __repr__(self) -> str:
        return self._rows.draw()

    def _repr_html_(self) -> str | None:
        return _html.table(self._rows, caption=None, most_rows=100)
