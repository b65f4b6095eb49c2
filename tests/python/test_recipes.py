"""Runs the code of docs/python.md."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table, Transaction
from pyiceberg.table.update.schema import UpdateSchema
from pyiceberg.types import LongType, StringType
from support import ROOT, SCHEMA, head, order_rows, values


def run_code_after(heading: str, **names: Any) -> dict[str, Any]:
    section = (ROOT / "docs/python.md").read_text().split(f"# {heading}\n")[1]
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0], names)  # noqa: S102
    return names


def commits(orders: Table) -> Iterator[None]:
    """Pauses before and after commits of each kind."""
    yield
    before = head(orders)
    orders.append(order_rows((4, None, 40), (5, "SE", None)))
    orders.overwrite(order_rows((1, "DK", 11)), overwrite_filter="id = 1")
    yield
    yield
    orders.delete("id = 2")
    yield
    orders.manage_snapshots().rollback_to_snapshot(before).commit()
    yield


def test_the_first_example(orders: Table, catalog: Catalog, capfd: pytest.CaptureFixture[str]) -> None:
    assert run_code_after("Python", catalog=catalog)["next_start"] == head(orders)
    assert "UPDATE_AFTER" in capfd.readouterr().out


def test_changes_since_yesterday(orders: Table) -> None:
    file = Path(orders.metadata_location.removeprefix("file://"))
    metadata = json.loads(file.read_text())
    for history in ("snapshots", "snapshot-log"):
        metadata[history][0]["timestamp-ms"] -= 2 * 86_400_000
    file.write_text(json.dumps(metadata))
    frame = run_code_after("Changes since yesterday, in a dataframe")["since_yesterday"](orders)
    assert sorted(zip(frame["id"], frame["_change_type"], frame["amount"], strict=True)) == [
        (2, "UPDATE_AFTER", 21),
        (2, "UPDATE_BEFORE", 20),
        (3, "DELETE", 30),
    ]


def test_an_incremental_aggregate(orders: Table) -> None:
    update_revenue = run_code_after("An incremental aggregate")["update_revenue"]
    for _ in commits(orders):
        with duckdb.connect("revenue.db") as db:
            update_revenue(orders, db)
            db.register("scanned", orders.scan().to_arrow())
            expected = db.sql("SELECT country, count(*), coalesce(sum(amount), 0) FROM scanned GROUP BY 1 ORDER BY 1")
            assert db.sql("FROM revenue ORDER BY 1").fetchall() == expected.fetchall()


@pytest.fixture
def copy(catalog: Catalog) -> Table:
    return catalog.create_table("shop.copy", SCHEMA, properties={"commit.retry.num-retries": "0"})


def rows_of(table: Table) -> list[tuple[Any, ...]]:
    return sorted(values(table.refresh().scan().to_arrow()))


def test_a_second_table(orders: Table, copy: Table) -> None:
    update_copy = run_code_after("A second Iceberg table, exactly once")["update_copy"]
    for _ in commits(orders):
        update_copy(orders, copy)
        assert rows_of(copy) == rows_of(orders)
        copy.append(order_rows())
        after_maintenance = head(copy)
        update_copy(orders, copy)
        assert head(copy) == after_maintenance

    expired = head(orders)
    orders.delete("id = 1")
    orders.maintenance.expire_snapshots().by_id(expired).commit()
    update_copy(orders, copy)
    assert rows_of(copy) == [(2, "NO", 21)]


def test_a_second_table_with_two_runs_at_once(
    orders: Table, copy: Table, catalog: Catalog, monkeypatch: pytest.MonkeyPatch
) -> None:
    update_copy = run_code_after("A second Iceberg table, exactly once")["update_copy"]

    def commit_after_a_rival(transaction: Transaction) -> Table:
        patch.undo()
        update_copy(orders, catalog.load_table("shop.copy"))
        return transaction.commit_transaction()

    for new_id in (4, 5):
        orders.append(order_rows((new_id, "DK", 40)))
        with monkeypatch.context() as patch, pytest.raises(CommitFailedException):
            patch.setattr(Transaction, "commit_transaction", commit_after_a_rival)
            update_copy(orders, copy)
        update_copy(orders, copy)
        assert rows_of(copy) == rows_of(orders)


def test_a_second_table_takes_each_schema_change(catalog: Catalog) -> None:
    update_copy = run_code_after("A second Iceberg table, exactly once")["update_copy"]
    place = pa.struct({"city": pa.string(), "zip": pa.int32()})
    schema = pa.schema({"id": pa.int32(), "note": pa.string(), "place": place})
    orders, copy = (catalog.create_table(f"shop.{name}", schema) for name in ("orders", "copy"))
    changes: list[tuple[Callable[[UpdateSchema], object], dict[str, object]]] = [
        (lambda update: None, {"note": "old", "place": {"city": "Lund", "zip": 1}}),
        (lambda update: update.add_column("extra", StringType()), {"extra": "new"}),
        (lambda update: update.update_column("id", LongType()), {"id": 1 << 40}),
        (lambda update: update.rename_column("note", "remark"), {"remark": "renamed"}),
        (lambda update: update.add_column(("place", "street"), StringType()), {"place": {"street": "Main"}}),
        (lambda update: update.delete_column("place.zip"), {"place": {"city": "Oslo"}}),
        (lambda update: update.delete_column("extra").add_column("extra", StringType()), {"extra": "again"}),
        (lambda update: update.delete_column("place"), {}),
    ]
    for number, (change, row) in enumerate(changes):
        with orders.update_schema() as update:
            change(update)
        orders.append(pa.Table.from_pylist([{"id": number} | row], orders.schema().as_arrow()))
        update_copy(orders, copy)
        ours, theirs = (table.refresh().scan().to_arrow().sort_by("id").to_pylist() for table in (copy, orders))
        assert ours == theirs
