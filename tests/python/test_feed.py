"""`changes` and `events`, and reading their rows."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import duckdb
import iceberg_changes as ic
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from support import COPY_ON_WRITE, FIXTURES, SCHEMA, head, labels, order_rows, values

LAST_TWO_COMMITS = [("UPDATE_BEFORE", 2), ("UPDATE_AFTER", 2), ("DELETE", 3)]


def test_every_library_gets_the_rows_in_apply_order(orders: Table) -> None:
    feed = ic.changes(orders, "main~2", key="id")
    columns = ["_change_type", "id"]
    assert labels(feed) == LAST_TWO_COMMITS
    assert values(pa.Table.from_batches(feed.to_batches()), *columns) == LAST_TWO_COMMITS
    assert values(pa.table(feed), *columns) == LAST_TWO_COMMITS
    assert feed.to_polars().select(columns).rows() == LAST_TWO_COMMITS
    assert pl.DataFrame(feed).select(columns).rows() == LAST_TWO_COMMITS
    assert list(feed.to_pandas()[columns].itertuples(index=False, name=None)) == LAST_TWO_COMMITS
    assert duckdb.sql("SELECT _change_type, id FROM feed").fetchall() == LAST_TWO_COMMITS
    assert duckdb.sql("SELECT count(*) FROM feed a JOIN feed b USING (id)").fetchall() == [(5,)]
    assert feed.schema.equals(feed.to_arrow().schema, check_metadata=True)
    assert feed.column_names == feed.schema.names


@pytest.mark.parametrize("case", ["copy_on_write", "deletion_vectors", "equality_deletes", "duplicates", "random_v3"])
def test_a_replica_equals_what_spark_read_after_each_step(case: str) -> None:
    replica: Counter[str] = Counter()
    feed = ic.changes(FIXTURES / case / "table")
    rows = feed.to_arrow().to_pylist()
    assert [row["_change_ordinal"] for row in rows] == sorted(row["_change_ordinal"] for row in rows)
    for (snapshot_id,) in values(feed.plan(), "snapshot_id"):
        state = pq.read_table(FIXTURES / case / f"states/{snapshot_id}.parquet")
        for row in (row for row in rows if row["_commit_snapshot_id"] == snapshot_id):
            text = repr(tuple(row[name] for name in state.column_names))
            replica[text] += 1 if row["_change_type"] == "INSERT" else -1
            assert replica[text] >= 0
        assert +replica == Counter(map(repr, values(state)))


@pytest.mark.parametrize("read", [ic.changes, ic.events])
def test_every_type_crosses(read: Callable[..., ic.Feed]) -> None:
    feed = read(FIXTURES / "all_types/table", key="id")
    table = feed.to_arrow()
    table.validate(full=True)
    assert len(feed.to_polars()) == len(feed.to_pandas()) == table.num_rows > 0
    assert duckdb.sql("FROM feed").to_arrow_table().num_rows == table.num_rows
    assert "field_id" not in table.schema.to_string(show_field_metadata=True)


def test_pandas_keeps_large_integers_beside_a_null(catalog: Catalog) -> None:
    table = catalog.create_table("shop.large", SCHEMA)
    table.append(order_rows((1, "SE", 2**62 + 1), (2, "SE", None)))
    assert ic.changes(table).to_pandas()["amount"][0] == 2**62 + 1
    assert ic.changes(table).to_pandas(types_mapper=None)["id"].dtype == "int64"


def test_a_feed_is_pinned_and_its_end_starts_the_next(orders: Table, catalog: Catalog) -> None:
    feed = ic.changes(
        "shop.orders", "main~2", key="id", storage_options={"uri": catalog.properties["uri"]}, catalog="prod"
    )
    end = head(orders)
    orders.append(order_rows((4, "DK", 40)))
    assert feed.end_snapshot_id == end
    assert feed.start_snapshot_id == orders.snapshots()[0].snapshot_id
    assert labels(feed) == labels(feed) == LAST_TWO_COMMITS
    assert labels(ic.changes(orders, feed.end_snapshot_id)) == [("INSERT", 4)]


def test_an_open_end_has_the_current_schema_and_a_snapshot_its_own(orders: Table) -> None:
    with orders.update_schema() as update:
        update.rename_column("amount", "total")
    for end, name in [(None, "total"), ("main", "total"), (head(orders), "amount"), ("main~1", "amount")]:
        assert ic.changes(orders, end=end).to_arrow().column_names[2] == name


def test_nothing_but_the_metadata_file_is_read_before_the_rows(tmp_path: Path) -> None:
    table = shutil.copytree(COPY_ON_WRITE, tmp_path / "table")
    shutil.rmtree(table / "data")
    assert values(ic.changes(table, "main~1").plan(), "strategy") == [("compare",)]
    for manifest in table.glob("metadata/*.avro"):
        manifest.unlink()
    feed = ic.changes(table, "main~1", key="id", storage_options={"s3.secret-access-key": "hush"})
    assert feed.schema.names[:2] == ["id", "name"]
    assert "from snapshot 183571157072483152 to snapshot 2434271238667136665, key='id'" in repr(feed)
    assert "hush" not in repr(feed)


def test_a_table_without_snapshots_has_columns_and_no_rows(catalog: Catalog) -> None:
    feed = ic.changes(catalog.create_table("shop.empty", SCHEMA))
    assert feed.end_snapshot_id is None
    assert feed.to_arrow().shape == feed.to_polars().shape == feed.to_pandas().shape == (0, 7)
    assert list(feed.to_batches()) == []


def test_bounds_of_every_kind(orders: Table, monkeypatch: pytest.MonkeyPatch) -> None:
    first = orders.snapshots()[0]
    then = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=first.timestamp_ms)
    starts: list[Any] = [first.snapshot_id, str(first.snapshot_id), pd.Series([first.snapshot_id])[0], "seq:1"]
    starts += [then, then.isoformat(), then.astimezone(timezone(timedelta(hours=-7))), pd.Timestamp(then)]
    for start in starts:
        assert ic.changes(orders, start).start_snapshot_id == first.snapshot_id
    assert ic.changes(orders, "2 hours ago").start_snapshot_id is None
    assert ic.changes(orders, timedelta(0)).start_snapshot_id == head(orders)
    assert ic.changes(orders, timedelta(days=1)).start_snapshot_id is None
    assert labels(ic.changes(orders, end=date(2020, 1, 1))) == labels(ic.changes(orders, end="2020-01-01")) == []
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        time.tzset()
        local = then.astimezone().replace(tzinfo=None)
        found = [ic.changes(orders, start).start_snapshot_id for start in (local, pd.Timestamp(local))]
    time.tzset()
    assert found == [first.snapshot_id] * 2


def test_each_option_takes_effect(orders: Table) -> None:
    assert sorted(labels(ic.changes(orders, net=True))) == [("INSERT", 1), ("INSERT", 2)]
    assert labels(ic.changes(orders, "main~2", columns=["id", "country"])) == [("DELETE", 3)]
    assert labels(ic.changes(orders, "main~2", key="id, country")) == LAST_TWO_COMMITS
    assert labels(ic.changes(orders, "main~2", filter="amount = 21")) == [("INSERT", 2)]
    assert labels(ic.changes(orders, "main~1", dialect="spark")) == [("delete", 3)]
    assert ic.changes(orders).plan().to_arrow().num_rows == 3
    assert ic.changes(orders, steps="snapshots").plan().to_arrow().num_rows == 4
    assert "_delete_key" in ic.changes(FIXTURES / "equality_deletes/table", deletes="keys").column_names
    assert ("compaction",) in values(ic.changes(FIXTURES / "maintenance/table", compactions="trust").plan(), "strategy")
    assert "UPDATE_AFTER" in ic.changes(FIXTURES / "row_lineage/table", updates=True).to_polars()["_change_type"]
    assert labels(ic.changes(orders, "main~1", memory_limit="256M")) == [("DELETE", 3)]


def test_events(orders: Table) -> None:
    assert values(ic.events(orders, "main~2", key=("id",)), "op", "before", "after") == [
        ("update", {"id": 2, "country": "NO", "amount": 20}, {"id": 2, "country": "NO", "amount": 21}),
        ("delete", {"id": 3, "country": None, "amount": 30}, None),
    ]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"colums": "id"}, TypeError, "did you mean 'columns'"),
        ({"starting_version": 1}, TypeError, "did you mean 'start'"),
        ({"start": 1e18}, TypeError, "float cannot hold"),
        ({"start": True}, TypeError, "not bool"),
        ({"net": "false"}, TypeError, "net must be a bool"),
        ({"key": [1]}, TypeError, "key must be"),
        ({"start": -timedelta(days=1)}, ic.InvalidRequest, "drop the sign"),
        ({"start": timedelta.max}, ic.InvalidRequest, "out of range"),
        ({"start": datetime.min}, ic.InvalidRequest, "out of range"),
        ({"start": "mian"}, ic.InvalidRequest, "mian"),
        ({"start": "main", "end": "main~1"}, ic.InvalidRequest, "reversed"),
        ({"key": "idd"}, ic.InvalidRequest, "did you mean `id`"),
        ({"filter": "amount >"}, ic.InvalidRequest, "filter"),
        ({"dialect": "sparc"}, ic.InvalidRequest, "spark"),
        ({"memory_limit": "lots"}, ic.InvalidRequest, "512M"),
        ({"retries": -1}, ic.InvalidRequest, "negative"),
        ({"storage_options": {"s3.endpont": "x"}}, ic.InvalidRequest, "s3.endpoint"),
        ({"storage_options": {"azure_storage_account_key": "x"}}, ic.InvalidRequest, "adls.account-key"),
        ({"start": 12345}, ic.NeedsFullReload, "12345"),
    ],
)
def test_wrong_arguments_are_named_at_the_call(arguments: dict[str, Any], kind: type[Exception], message: str) -> None:
    with pytest.raises(kind, match=message):
        ic.changes(COPY_ON_WRITE, **arguments)


def test_a_damaged_file_fails_every_way_of_reading(tmp_path: Path) -> None:
    table = shutil.copytree(COPY_ON_WRITE, tmp_path / "table")
    for file in table.glob("data/*.parquet"):
        file.write_bytes(file.read_bytes()[:100])
    feed = ic.changes(table)
    batches = feed.to_batches()
    reads: list[Callable[[], object]] = [feed.to_arrow, feed.to_pandas, feed.to_polars, lambda: list(batches)]
    for read in reads:
        with pytest.raises(ic.Damaged, match=r"\.parquet"):
            read()
    with pytest.raises(ic.Error, match="has failed"):
        next(batches)
    with pytest.raises(pa.ArrowException, match=r"\.parquet"):
        pa.table(feed)
    with pytest.raises(duckdb.Error, match=r"\.parquet"):
        duckdb.sql("SELECT count(id) FROM feed").fetchall()


def test_a_fallback_is_a_warning_in_logging(caplog: pytest.LogCaptureFixture) -> None:
    rolled_back = 2660581681980037202
    ic.changes(FIXTURES / "rollback/table", rolled_back).to_arrow()
    [record] = caplog.records
    assert (record.name, record.levelno) == ("iceberg_changes", logging.WARNING)
    assert str(rolled_back) in record.getMessage()


def test_threads_read_one_feed_at_once(orders: Table) -> None:
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(labels, [ic.changes(orders, "main~2", key="id")] * 8)) == [LAST_TWO_COMMITS] * 8
