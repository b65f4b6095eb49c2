"""`sync` and `verify`, on SQLite."""

import logging
import signal
import sqlite3
import subprocess
from contextlib import closing
from typing import Any

import iceberg_changes as ic
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.table import StaticTable, Table
from support import COPY_ON_WRITE, head, order_rows, python

REPLICA = "sqlite:///replica.db"


def query(statement: str) -> list[Any]:
    with closing(sqlite3.connect("replica.db")) as db, db:
        return db.execute(statement).fetchall()


def test_a_replica_follows_the_table_by_either_name(orders: Table, catalog: Catalog) -> None:
    assert ic.sync(orders, REPLICA, key="id") == ic.SyncReport("orders", head(orders), transactions=1, rows=2)
    catalog.load_table("shop.orders").overwrite(order_rows((2, "NO", 22), (4, None, 40)), overwrite_filter="id = 2")
    ic.sync(orders, REPLICA, key="id")
    assert query("SELECT id, country, amount FROM orders ORDER BY id") == [(1, "SE", 10), (2, "NO", 22), (4, None, 40)]
    by_name = ic.sync(
        "shop.orders", REPLICA, key="id", catalog="prod", storage_options={"uri": catalog.properties["uri"]}
    )
    assert by_name.rows == 0


def test_each_option_takes_effect(orders: Table, catalog: Catalog) -> None:
    ic.sync(orders, REPLICA, into="some", columns=["id"], filter="amount > 10", end="main~1", no_key=True)
    assert query("SELECT id FROM some ORDER BY id") == [(2,), (3,)]
    with pytest.raises(ic.Error, match="reload"):
        ic.sync(orders, REPLICA, into="some")
    ic.sync(orders, REPLICA, into="some", reload=True)
    assert query("SELECT id, amount FROM some ORDER BY id") == [(1, 10), (2, 21)]
    moved = catalog.rename_table("shop.orders", "shop.moved")
    with pytest.raises(ic.Error, match="adopt"):
        ic.sync(moved, REPLICA, into="some")
    assert ic.sync(moved, REPLICA, into="some", adopt=True).snapshot_id == head(moved)


def test_a_list_or_a_pattern_gives_a_report_for_each_table(orders: Table, catalog: Catalog) -> None:
    returns = catalog.create_table("shop.returns", order_rows().schema)
    returns.append(order_rows((7, "SE", 70)))
    reports = ic.sync([orders, returns], REPLICA, key="id", atomic=True, connections=2, schema="main")
    assert [(report.target, report.rows) for report in reports] == [("orders", 2), ("returns", 1)]
    returns.append(order_rows((8, "SE", 80)))
    where: dict[str, Any] = {"catalog": "prod", "storage_options": {"uri": catalog.properties["uri"]}}
    assert [report.rows for report in ic.sync(["shop.*"], REPLICA, key="id", **where)] == [0, 1]
    with pytest.raises(ic.InvalidRequest, match="one replica"):
        ic.sync("shop.*", REPLICA, into="all", **where)

    orders.append(order_rows((1, "SE", 10)))
    returns.append(order_rows((9, "SE", 90)))
    with pytest.raises(ic.DestinationError, match="duplicate"):
        ic.sync([orders, returns], REPLICA, key="id")
    assert query("SELECT count(*) FROM returns") == [(3,)]


def test_a_static_table_is_named_after_its_folder(orders: Table) -> None:
    assert ic.sync(StaticTable.from_metadata(orders.metadata_location), REPLICA).target == "orders"
    orders.delete("id = 1")
    assert ic.sync(StaticTable.from_metadata(orders.metadata_location), REPLICA).rows == 1


def test_verify_finds_a_changed_row(orders: Table) -> None:
    ic.sync(orders, REPLICA, key="id")
    assert ic.verify(orders, REPLICA)
    query("UPDATE orders SET amount = 0 WHERE id = 1")
    found = ic.verify(orders, REPLICA)
    assert not found and (found.missing_rows, found.extra_rows) == (1, 1)


def test_a_refusing_destination_and_the_log(orders: Table, caplog: pytest.LogCaptureFixture) -> None:
    with caplog.at_level(logging.INFO, "iceberg_changes"):
        ic.sync(orders, REPLICA, key="id")
    assert f"committed snapshot_id={head(orders)} steps=1 rows=2" in caplog.text
    query("CREATE UNIQUE INDEX one_in_each_country ON orders (country)")
    orders.append(order_rows((4, "SE", 40)))
    with pytest.raises(ic.DestinationError, match="UNIQUE"):
        ic.sync(orders, REPLICA, key="id")


def test_ctrl_c_stops_a_sync_that_follows() -> None:
    script = """
        import logging, sys
        import iceberg_changes as ic
        logging.basicConfig(stream=sys.stdout, level="INFO")
        try:
            ic.sync(sys.argv[1], sys.argv[2], into="people", follow=True)
        except KeyboardInterrupt:
            print("interrupted", ic.sync(sys.argv[1], sys.argv[2], into="people").rows)
    """
    with subprocess.Popen(python(script, COPY_ON_WRITE, REPLICA), stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout and "committed" in child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "interrupted 0\n"
        finally:
            child.kill()
