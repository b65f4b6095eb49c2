"""The ways to name a table, `sql` and `snapshots`."""

from pathlib import Path

import duckdb
import iceberg_changes as ic
import pytest
from pyiceberg.catalog import Catalog
from pyiceberg.table import StaticTable, Table
from support import COPY_ON_WRITE, FIXTURES, head, labels, order_rows, s3_server, values

URL = "s3://corpus/copy_on_write/table"


def test_every_route_gives_the_same_rows(orders: Table, catalog: Catalog, tmp_path: Path) -> None:
    (tmp_path / ".pyiceberg.yaml").write_text(f"catalog:\n  prod:\n    uri: {catalog.properties['uri']}\n")
    feeds = [
        ic.changes(orders, "main~1"),
        ic.changes(StaticTable.from_metadata(orders.metadata_location), "main~1"),
        ic.changes("prod.shop.orders", "main~1"),
        ic.changes("shop.orders", "main~1", catalog="prod"),
        ic.changes(orders.metadata_location, "main~1"),
        ic.changes(Path("shop/orders"), "main~1", guess_version=True),
        ic.changes("~/shop/orders", "main~1", guess_version=True),
    ]
    assert [labels(feed) for feed in feeds] == [[("DELETE", 3)]] * len(feeds)
    with pytest.raises(ic.InvalidRequest, match="did you mean `orders`"):
        ic.changes("prod.shop.order")
    with pytest.raises(TypeError, match="PyIceberg Table"):
        ic.changes(catalog)  # type: ignore[arg-type]


def test_a_pyiceberg_table_is_read_at_its_own_version(orders: Table, catalog: Catalog) -> None:
    catalog.load_table("shop.orders").append(order_rows((4, "DK", 40)))
    assert labels(ic.changes(orders, "main~1")) == [("DELETE", 3)]
    assert labels(ic.changes(orders.refresh(), "main~1")) == [("INSERT", 4)]


def test_credentials_come_from_a_pyiceberg_table_or_storage_options() -> None:
    # The server is a thread of this process, so it answers only while a read has released the GIL.
    expected = sorted(labels(ic.changes(COPY_ON_WRITE)))
    file = f"{URL}/metadata/v{(COPY_ON_WRITE / 'metadata/version-hint.text').read_text().strip()}.metadata.json"
    with s3_server(FIXTURES) as properties:
        table = StaticTable.from_metadata(file, properties)
        as_deltalake = {
            "AWS_ENDPOINT_URL": properties["s3.endpoint"],
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_ALLOW_HTTP": "true",
        }
        assert sorted(labels(ic.changes(table))) == expected
        assert sorted(labels(ic.changes(URL, storage_options=properties))) == expected
        assert sorted(labels(ic.changes(URL, storage_options=as_deltalake))) == expected
        assert sorted(labels(ic.sql("SELECT * FROM changes('t', NULL)", {"t": table}))) == expected
        with pytest.raises(ic.InvalidRequest) as refused:
            ic.changes(table, storage_options={"s3.access-key-id": "wrong-key"})
        assert "test-secret" not in str(refused.value)


def test_a_failing_store_is_unavailable() -> None:
    with s3_server(FIXTURES, lambda path: 503 if path.endswith(".parquet") else 200) as properties:
        feed = ic.changes(URL, "main~1", storage_options=properties, retries=0)
        with pytest.raises(ic.Unavailable):
            feed.to_arrow()


def test_sql_joins_tables_and_can_be_read_again(orders: Table) -> None:
    result = ic.sql(
        "SELECT o._change_type, p.name FROM changes('shop.orders', 'main~1') o JOIN people p USING (id)",
        tables={"shop.orders": orders, "people": COPY_ON_WRITE},
    )
    orders.append(order_rows((4, "DK", 40)))
    assert values(result) == result.to_polars().rows() == duckdb.sql("FROM result").fetchall() == [("DELETE", "Cy")]


def test_sql_says_when_it_kept_a_delete_unjudged(orders: Table, caplog: pytest.LogCaptureFixture) -> None:
    assert labels(ic.sql("SELECT * FROM changes('t', 'main~1') WHERE country = 'SE'", {"t": orders})) == [("DELETE", 3)]
    assert "kept 1 delete for which the filter is unknown" in caplog.text


def test_a_live_query_yields_each_commit(orders: Table, catalog: Catalog) -> None:
    query = "SELECT id FROM changes('shop.orders', 'main~1', follow => true, poll_interval => '10 ms')"
    batches = ic.sql(query, catalog="prod", storage_options={"uri": catalog.properties["uri"]}).to_batches()
    assert next(batches).to_pylist() == [{"id": 3}]
    orders.append(order_rows((4, "DK", 40)))
    assert next(batches).to_pylist() == [{"id": 4}]


def test_sql_sorts_its_errors() -> None:
    for query in ["SELEC 1", "SELECT nothing", "SELECT * FROM missing"]:
        with pytest.raises(ic.InvalidRequest):
            ic.sql(query)
    with pytest.raises(ic.NeedsFullReload):
        ic.sql("SELECT * FROM changes('t', 12345)", {"t": COPY_ON_WRITE})
    with pytest.raises(ic.EngineError, match="zero"):
        ic.sql("SELECT id / (id - id) FROM t", {"t": COPY_ON_WRITE}).to_arrow()


def test_snapshots(orders: Table) -> None:
    listing = ic.snapshots(orders)
    expected = [(snapshot.snapshot_id, snapshot.parent_snapshot_id) for snapshot in orders.snapshots()]
    assert values(listing, "snapshot_id", "parent_id") == expected
    assert listing.to_pandas()["parent_id"].iloc[-1] == expected[-1][1]
    assert f" {head(orders)} " in repr(listing)
