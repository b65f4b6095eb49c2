"""A view, wherever a table is taken."""

import sqlite3
from contextlib import closing

import iceberg_changes as ic
import pytest
from pyiceberg.table import Table
from support import head, order_rows

TOTALS = "SELECT country, sum(amount) AS total FROM orders GROUP BY 1"


def totals(rows: ic.Rows) -> list[tuple[str, str, int]]:
    return sorted((row["_change_type"], row["country"], row["total"]) for row in rows.to_arrow().to_pylist())


def test_a_feed_is_pinned_and_says_where_to_go_on(orders: Table) -> None:
    feed = ic.changes(ic.view(TOTALS, tables={"orders": orders}))
    assert feed.end == f"orders={head(orders)}"
    orders.append(order_rows((4, "SE", 5)))
    assert totals(feed) == [("INSERT", "NO", 21), ("INSERT", "SE", 10)]
    later = ic.changes(ic.view(TOTALS, tables={"orders": orders}), start=feed.end, updates=True)
    assert totals(later) == [("UPDATE_AFTER", "SE", 15), ("UPDATE_BEFORE", "SE", 10)]
    assert later.plan().to_arrow()["operation"].to_pylist() == ["scan orders", "aggregate"]


def test_follow_sync_and_sql_take_a_view(orders: Table) -> None:
    view = ic.view("SELECT * FROM totals WHERE total > 10", tables={"totals": ic.view(TOTALS, {"orders": orders})})
    for step in ic.follow(view, cursor="cursor.json", wait=False):
        assert totals(step) == [("INSERT", "NO", 21)]
        step.commit()
    assert list(ic.follow(view, cursor="cursor.json", wait=False)) == []

    assert ic.sync(view, "sqlite:///replica.db", into="large").rows == 1
    assert ic.verify(view, "sqlite:///replica.db", into="large")
    with closing(sqlite3.connect("replica.db")) as db:
        assert db.execute("SELECT country, total FROM large").fetchall() == [("NO", 21)]
    assert totals(ic.sql("SELECT * FROM changes('v', NULL)", tables={"v": view})) == [("INSERT", "NO", 21)]


def test_what_cannot_be_repeated_is_refused(orders: Table) -> None:
    with pytest.raises(ic.InvalidRequest, match="random"):
        ic.changes(ic.view("SELECT random() FROM orders", tables={"orders": orders}))
