"""`follow`, and its cursor."""

import json
import pickle
import threading
from pathlib import Path
from typing import Any

import duckdb
import iceberg_changes as ic
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.memory import InMemoryCatalog
from pyiceberg.table import StaticTable, Table
from support import SCHEMA, head, labels, order_rows, values


def drain(table: Table, **arguments: Any) -> list[list[tuple[Any, ...]]]:
    steps = []
    for step in ic.follow(table, wait=False, **arguments):
        steps.append(labels(step))
        step.commit()
    return steps


def test_a_cursor_file_moves_only_on_commit(orders: Table) -> None:
    for _ in range(2):
        for step in ic.follow(orders, cursor="orders.json"):
            assert (step.base_snapshot_id, step.num_rows, step.steps_left) == (None, 3, 2)
            break
        assert not Path("orders.json").exists()
    assert drain(orders, cursor="orders.json")[1:] == [[("DELETE", 2), ("INSERT", 2)], [("DELETE", 3)]]
    assert json.loads(Path("orders.json").read_text())["snapshot_id"] == head(orders)
    assert drain(orders, cursor=Path("orders.json")) == []


def test_a_step_must_be_committed_before_the_next(orders: Table) -> None:
    steps = ic.follow(orders, cursor="orders.json")
    first = next(steps)
    with pytest.raises(ic.InvalidRequest, match="not committed"):
        next(steps)
    first.commit()
    second = next(steps)
    second.commit()
    first.commit()
    assert steps.cursor == second.cursor


def test_a_step_that_was_begun_and_rolled_back_is_undone(orders: Table) -> None:
    drain(orders, cursor="orders.json")
    before = head(orders)
    orders.append(order_rows((4, "DK", 40)))
    assert labels(next(ic.follow(orders, cursor="orders.json"))) == [("INSERT", 4)]
    orders.manage_snapshots().rollback_to_snapshot(before).commit()
    assert drain(orders, cursor="orders.json") == [[("INSERT", 4)], [("DELETE", 4)]]


def test_one_reader_has_the_file_and_a_late_commit_cannot_move_it_back(orders: Table) -> None:
    with ic.follow(orders, cursor="orders.json") as steps:
        step = next(steps)
        with pytest.raises(ic.InvalidRequest, match="in use"):
            ic.follow(orders, cursor="orders.json")
    step.commit()
    late = next(ic.follow(orders, cursor="orders.json"))
    assert len(drain(orders, cursor="orders.json")) == 2
    with pytest.raises(ic.InvalidRequest, match="another reader"):
        late.commit()


def test_a_cursor_is_also_a_value(orders: Table) -> None:
    _, second, third = ic.follow(orders, wait=False)
    assert drain(orders, cursor=second.cursor) == drain(orders, cursor=json.loads(second.cursor)) == [[("DELETE", 3)]]
    assert drain(orders, cursor=third.cursor) == []
    for wrong, message in [(second.cursor[:-9], "not a cursor"), ("", "not a cursor"), (head(orders), "as `start`")]:
        with pytest.raises(ic.InvalidRequest, match=message):
            drain(orders, cursor=wrong)
    with pytest.raises(ic.InvalidRequest, match="other options"):
        drain(orders, cursor=second.cursor, key="id")


def test_starting_at_main_means_from_now_on(orders: Table) -> None:
    assert drain(orders, cursor="orders.json", start="main") == []
    orders.append(order_rows((4, "DK", 40)))
    assert drain(orders, cursor="orders.json", start="main") == [[("INSERT", 4)]]


def test_it_waits_for_a_commit(orders: Table, catalog: Catalog) -> None:
    before = head(orders)
    steps = ic.follow(orders, "main", poll_interval=0.01, events=True)
    writer = threading.Timer(0.2, lambda: catalog.load_table("shop.orders").append(order_rows((4, "DK", 40))))
    writer.start()
    assert values(next(steps), "op", "after") == [("insert", {"id": 4, "country": "DK", "amount": 40})]
    writer.join()
    assert head(orders) == before


def test_any_pyiceberg_catalog_can_be_followed(tmp_path: Path) -> None:
    catalog = InMemoryCatalog("memory", warehouse=tmp_path.as_uri())
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", SCHEMA)
    steps = ic.follow(table, poll_interval=0.01)
    catalog.load_table("shop.orders").append(order_rows((1, "SE", 10)))
    assert labels(next(steps)) == [("INSERT", 1)]
    catalog.drop_table("shop.orders")
    with pytest.raises(ic.InvalidRequest, match="NoSuchTableError"):
        next(steps)
    with pytest.raises(ic.InvalidRequest, match="has failed"):
        next(steps)
    with pytest.raises(ic.InvalidRequest, match="no catalog to follow"):
        ic.follow(StaticTable.from_metadata(table.metadata_location))


def test_a_failing_catalog_is_retried(
    orders: Table, catalog: Catalog, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    # Each load makes six tries before it fails.
    failures = [ConnectionError("token=hush")] * 12

    def load_table(_: object) -> Table:
        if failures:
            raise failures.pop()
        return orders

    monkeypatch.setattr(catalog, "load_table", load_table)
    with pytest.raises(ic.Unavailable) as failed:
        drain(orders, retries=0)
    assert isinstance(failed.value.__cause__, ConnectionError)
    assert len(drain(orders)) == 3
    assert "retrying" in caplog.text and "hush" not in caplog.text


def test_a_rename_stops_it_until_it_is_accepted(orders: Table) -> None:
    drain(orders, cursor="orders.json")
    with orders.update_schema() as update:
        update.rename_column("amount", "total")
    orders.delete("id = 1")
    with pytest.raises(ic.SchemaChanged, match="accept_schema=1") as stopped:
        drain(orders, cursor="orders.json")
    error = pickle.loads(pickle.dumps(stopped.value))
    [step] = ic.follow(
        orders, cursor=json.loads(Path("orders.json").read_text()), wait=False, accept_schema=error.schema_id
    )
    assert step.schema_changes == error.changes == [ic.SchemaChange(3, "renamed", "total", "long", old_name="amount")]
    assert values(step, "_change_type", "total") == [("DELETE", 10)]
    assert drain(orders, cursor="orders.json", accept_schema="any") == [[("DELETE", 1)]]


def test_an_expired_cursor_needs_a_reload_once_its_files_are_gone(orders: Table) -> None:
    first = next(ic.follow(orders))
    assert first.snapshot_id is not None
    orders.maintenance.expire_snapshots().by_id(first.snapshot_id).commit()
    assert drain(orders, cursor=first.cursor)
    Path(json.loads(first.cursor)["manifest_list"].removeprefix("file://")).unlink()
    with pytest.raises(ic.NeedsFullReload):
        drain(orders, cursor=first.cursor)
    [step] = ic.follow(orders, cursor=first.cursor, wait=False, reload=True)
    assert step.is_reload and sorted(labels(step)) == [("INSERT", 1), ("INSERT", 2)]


def test_a_step_larger_than_its_memory_can_be_read_again(catalog: Catalog) -> None:
    rows, text = 100_000, "x" * 1000
    table = catalog.create_table("shop.large", SCHEMA)
    table.append(pa.table([range(rows), pa.repeat(text, rows), pa.nulls(rows)], schema=SCHEMA))
    [step] = ic.follow(table, wait=False)
    read = step.to_arrow()
    assert read["id"].sort().to_pylist() == list(range(rows)) and pc.unique(read["country"]).to_pylist() == [text]
    assert duckdb.sql("SELECT count(*) FROM step a JOIN step b USING (id)").fetchall() == [(rows,)]
