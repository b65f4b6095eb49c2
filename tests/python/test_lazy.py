"""`lazy()` gives what Polars does on all rows, and reads less."""

from collections.abc import Callable
from datetime import date, datetime, timezone
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import iceberg_changes as ic
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from support import SCHEMA, order_rows

NAME = 'it\'s "a" name'
NOON = datetime(2025, 6, 1, 12, tzinfo=timezone.utc)
COLUMNS = {
    "id": pa.array([1, 2, 3], pa.int32()),
    NAME: pa.array(["a'; --", "b%\\", None]),
    "price": pa.array([Decimal("1.50"), Decimal("-2.00"), None], pa.decimal128(9, 2)),
    "score": pa.array([-0.0, float("nan"), None]),
    "flag": pa.array([True, False, None]),
    "day": pa.array([NOON.date(), date(1, 1, 1), None]),
    "at": pa.array([NOON, NOON.replace(year=9999), None], pa.timestamp("us", "UTC")),
    "local": pa.array([NOON.replace(tzinfo=None), datetime.min, None]),
    "place": pa.array([{"zip": 1}, {"zip": None}, None]),
}
c = pl.col
PUSHED = [
    c("id") == 1,
    pl.lit(2) > c("id"),
    c("id").is_in([1, 7]),
    c("id").is_between(0, 2, closed="none"),
    ~(c("id") >= 2) | (c("id") < -5),
    c(NAME) == "a'; --",
    c(NAME).str.starts_with("a'"),
    c("price") > 1,
    c("price") == Decimal("1.5"),
    c("flag"),
    c("day") >= NOON.date(),
    c("at") == NOON,
    c("local") >= NOON.replace(tzinfo=None),
    c("place").struct.field("zip") == 1,
    (c("id") == 1) & (c("score").abs() < 1),
]
OTHERS = [
    c("score") == 0.0,
    c("score") > 1.0,
    c("id") > 1.5,
    c("id") > 1 << 70,
    c("id") % 2 == 1,
    ~c("id").is_in([1, None]),
    ~c("id").is_in([]),
    c(NAME).is_null() | c(NAME).str.starts_with("b%\\"),
    c(NAME).ne_missing("b"),
    ~c("flag"),
    c("price") > Decimal("1.499"),
    c("at") < NOON.replace(year=9000),
    c("at").dt.convert_time_zone("Europe/Oslo") == NOON.astimezone(ZoneInfo("Europe/Oslo")),
    c("day") < datetime(2025, 6, 1, 1),
    c("place").is_null() | c("place").struct.field("zip").is_null(),
    (c("_change_type") == "DELETE") & (c("_commit_timestamp") > NOON),
]


@pytest.fixture
def typed(catalog: Catalog) -> Table:
    rows = pa.table(COLUMNS)
    table = catalog.create_table("shop.typed", rows.schema)
    table.append(rows.slice(0, 1))
    table.append(rows.slice(1))
    return table


def test_each_filter_gives_what_polars_does(typed: Table) -> None:
    typed.delete("id = 3")
    feed = ic.changes(typed)
    for predicate in PUSHED + OTHERS:
        assert_frame_equal(feed.lazy().filter(predicate).collect(), feed.to_polars().filter(predicate))


def test_a_filter_is_handed_to_the_feed(typed: Table, monkeypatch: pytest.MonkeyPatch) -> None:
    feed, selected, read = ic.changes(typed), ic.Feed._selected, []

    def noted(feed: ic.Feed, columns: list[str], condition: str | None) -> object:
        rows = selected(feed, columns, condition)
        read.append(pl.DataFrame(rows).shape)
        return rows

    monkeypatch.setattr(ic.Feed, "_selected", noted)
    for predicate in PUSHED:
        assert feed.lazy().filter(predicate).select("id").collect()["id"].to_list() == [1]
        assert read.pop() == (1, len({"id", *predicate.meta.root_names()})), predicate


def test_a_file_that_is_not_needed_is_not_opened(catalog: Catalog) -> None:
    table = catalog.create_table("shop.orders", SCHEMA)
    table.append(order_rows((1, "SE", 10)))
    [task] = table.scan().plan_files()
    table.append(order_rows((2, "NO", 20)))
    Path(task.file.file_path.removeprefix("file://")).unlink()
    frame = ic.changes(table).lazy()
    assert frame.filter(c("id") > 1).select("_change_ordinal", "amount").collect().rows() == [(1, 20)]
    with pytest.raises((ic.Damaged, pl.exceptions.ComputeError), match="missing"):
        frame.collect()


def test_a_frame_is_collected_again_joined_and_cut(orders: Table) -> None:
    view = ic.view("SELECT * FROM orders WHERE id = 2", {"orders": orders})
    step = next(ic.follow(orders, wait=False))
    feeds = [ic.changes(orders, key="id"), ic.changes(view), ic.diff(orders, orders, "main~2"), step]
    for rows in [*feeds, ic.changes(orders, "main"), ic.sql("SELECT * FROM t ORDER BY id", {"t": orders})]:
        lazy, eager = rows.lazy(), rows.to_polars().lazy()
        queries: list[Callable[[pl.LazyFrame], pl.LazyFrame]] = [
            lambda frame: frame,
            lambda frame: frame.select("amount", "id"),
            lambda frame: frame.select(pl.len()),
            lambda frame: frame.head(0),
            lambda frame: frame.head(2).filter(c("id") > 1),
            lambda frame: frame.filter(c("id") > 1).head(1),
            lambda frame: frame.filter(c("country") == "SE").select(pl.len()),
            lambda frame: frame.join(frame.filter(c("id") == 2), on="id").select(pl.len()),
        ]
        for query in queries:
            assert_frame_equal(query(lazy).collect(), query(eager).collect())
        assert_frame_equal(lazy.collect(engine="streaming"), eager.collect())
    updates = ic.events(orders, key="id").lazy().filter(c("before").struct.field("amount") == 20)
    assert updates.select("op", "ordinal").collect().rows() == [("update", 1)]
