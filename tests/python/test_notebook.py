"""Diffs, frames and parameters in SQL, tables in HTML, and Debezium's messages."""

import json
import re
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import duckdb
import iceberg_changes as ic
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from support import COPY_ON_WRITE, SCHEMA, head, labels, order_rows, values


def test_a_diff_is_pinned_and_in_apply_order(orders: Table, catalog: Catalog) -> None:
    staging = catalog.create_table("shop.staging", SCHEMA)
    staging.append(order_rows((4, "DK", 40), (2, "NO", 22)))
    diff = ic.diff(orders, staging, key="id")
    staging.delete("id = 4")
    for _ in range(2):
        assert labels(diff) == [("DELETE", 1), ("UPDATE_BEFORE", 2), ("INSERT", 4), ("UPDATE_AFTER", 2)]
    assert labels(ic.diff(orders, orders, end=f"{head(orders)}~1")) == [("INSERT", 3)]
    view = ic.view("SELECT id FROM t WHERE id > 1", {"t": orders})
    assert values(ic.diff(view, orders, columns=["id"], events=True), "op", "after") == [("insert", {"id": 1})]
    with pytest.raises(ic.InvalidRequest, match="only shop.orders has `country`, `amount`"):
        ic.diff(view, orders)
    with pytest.raises(ic.InvalidRequest, match=r"`from` \('audit'\)"):
        ic.diff(orders, staging, "audit")


def test_sql_joins_frames_of_each_library(orders: Table) -> None:
    data = {"id": [2, 3], "Why": ["typo", "fraud"]}
    arrow = pa.table(data)
    frames = [arrow, arrow.to_reader(), pd.DataFrame(data), pl.DataFrame(data), pl.LazyFrame(data)]
    for frame in [*frames, duckdb.from_arrow(arrow), ic.sql("FROM a", {"a": arrow})]:
        query = 'SELECT "Why" FROM changes(t, $1) JOIN suspects USING (id)'
        rows = ic.sql(query, {"t": orders, "suspects": frame}, ["main~1"])
        assert values(rows) == values(rows) == [("fraud",)]


def test_sql_takes_a_polars_column_without_values() -> None:
    frame = pl.DataFrame({"id": [1], "note": [None], "tags": [[]]})
    assert values(ic.sql("FROM frame", {"frame": frame})) == [(1, None, [])]


def test_a_feed_stays_one_in_sql(orders: Table) -> None:
    for feed in (ic.changes(orders, "main~1"), ic.diff(orders, orders, "main~1")):
        assert labels(ic.sql("SELECT * FROM feed WHERE country = 'SE'", {"feed": feed})) == [("DELETE", 3)]


def test_parameters_stay_values(orders: Table) -> None:
    moment = datetime(9999, 12, 31, 23, 59, 59, 999999, timezone.utc)
    given = [None, True, -(1 << 63), 0.1, float("inf"), Decimal("-1.50"), "'; --$2", b"\0\xff", date(1, 1, 1)]
    for value in [*given, moment, moment.replace(tzinfo=None), time(1, 2, 3, 4), ["a", None]]:
        assert values(ic.sql("SELECT $1", params=[value])) == [(value,)]
    assert values(ic.sql("SELECT $day + $ago", params={"day": moment, "ago": timedelta(hours=-1)})) == [
        (moment.replace(hour=22),)
    ]
    query = "SELECT * FROM changes(t, $since, $until) WHERE id = ANY($ids)"
    for ids in ([3, 7], pd.Series([3, 7]), pl.Series([3, 7]), pa.array([3, 7])):
        params = {"since": "main~2", "until": head(orders), "ids": ids}
        assert labels(ic.sql(query, {"t": orders}, params)) == [("DELETE", 3)]
    with pytest.raises(ic.InvalidRequest, match=r"\$2 has no value"):
        ic.sql("SELECT $1, $2", params=[1])
    with pytest.raises(ic.InvalidRequest, match=r"\$2, which the query lacks"):
        ic.sql("SELECT $1", params=[1, 2])
    with pytest.raises(ic.InvalidRequest, match=r"as \$1 or \$name"):
        ic.sql("SELECT ?", params=[1])
    with pytest.raises(TypeError, match="must be a list"):
        ic.sql("SELECT $1", params="main")


def cells(rows: ic.Rows) -> list[list[str]]:
    return [re.findall("<t[hd]>(.*?)</t[hd]>", row) for row in re.findall("<tr>.*?</tr>", rows._repr_html_() or "")]


def test_a_notebook_shows_tables(orders: Table) -> None:
    orders.append(order_rows(*((id, "<b>", None) for id in range(10, 30))))
    feed = ic.changes(orders, "main~1")
    for rows in (feed, next(ic.follow(orders, "main~1", wait=False)), ic.diff(orders, orders, "main~1")):
        header, first, *others = cells(rows)
        assert (header, len(others)) == (feed.column_names, 9)
        assert first[:6] == ["10", "&lt;b&gt;", "<i>NULL</i>", "INSERT", "0", str(head(orders))]
    assert [row[4] for row in cells(feed.plan())] == ["strategy", "stream"]
    assert cells(ic.changes(orders, "main")) == [feed.column_names]


def test_a_notebook_runs_no_query_that_writes_or_never_ends() -> None:
    assert cells(ic.sql("SELECT 1 AS n")) == [["n"], ["1"]]
    assert cells(ic.sql("FROM changes(t, 'main', follow => true)", {"t": COPY_ON_WRITE})) == []
    assert cells(ic.sql("COPY (SELECT 1) TO 'out.csv'")) == []
    assert not Path("out.csv").exists()


def test_debezium_messages(orders: Table) -> None:
    events = ic.events(orders, key="id")
    assert [json.loads(message)["op"] for message in events.to_debezium()] == ["r", "r", "r", "u", "d"]

    def keyed(changes: ic.Feed | ic.Step | ic.Diff) -> list[tuple[bytes | None, object]]:
        return [(key, value and json.loads(value)["op"]) for key, value in changes.to_debezium_keyed()]

    assert keyed(events)[-2:] == [(b'{"id":3}', "d"), (b'{"id":3}', None)]
    assert keyed(ic.diff(orders, orders, end="main~1", key="id", events=True)) == [(b'{"id":3}', "c")]
    reload = next(ic.follow(orders, events=True, key="id", filter="id = 1", reload=True, wait=False))
    assert keyed(reload) == [(None, "t"), (b'{"id":1}', "r")]
    with pytest.raises(ic.InvalidRequest, match="events=True"):
        ic.changes(orders).to_debezium()
