"""Hive's own metastore."""

from collections.abc import Iterator

import pytest
from harness import Home, free_port, java, server, write_orders
from pyiceberg.catalog.hive import HiveCatalog

ORDERS = "lake.shop.orders"


@pytest.fixture(scope="module")
def uri(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    port, folder = free_port(), tmp_path_factory.mktemp("hive")
    with server(java("hive", "LoopbackMetastore", port, f"file://{folder}/warehouse"), port, folder):
        uri = f"thrift://127.0.0.1:{port}"
        catalog = HiveCatalog("lake", uri=uri)
        write_orders(catalog)
        with catalog._client as client:
            other = client.get_table("shop", "orders")
            other.tableName, other.parameters = "csv", {"EXTERNAL": "TRUE"}
            client.create_table(other)
            other.tableName, other.tableType = "clicks", "MANAGED_TABLE"
            other.parameters = {"transactional": "true", "transactional_properties": "insert_only"}
            other.sd.location += "-clicks"
            client.create_table(other)
        yield uri


def test_the_type_is_inferred_from_the_uri(home: Home, uri: str) -> None:
    home.configure({"uri": uri})
    home.reads_orders(ORDERS)
    assert home.rows("sql", f"SELECT count(*) AS n FROM {ORDERS}") == [{"n": 5}]


def test_a_dead_server_is_skipped_and_a_user_is_named(home: Home, uri: str) -> None:
    home.configure({"type": "hive", "uri": f"thrift://127.0.0.1:{free_port()},{uri}", "ugi": "reader:readers"})
    home.reads_orders(ORDERS)


def test_a_wrong_name_gets_the_iceberg_tables_or_the_namespaces(home: Home, uri: str) -> None:
    home.configure({"uri": uri})
    assert "csv" not in home.fails("valid: orders", "log", "lake.shop.nothing")
    home.fails("did you mean `shop`", "log", "lake.shops.orders")
    home.fails("is not an Iceberg table", "log", "lake.shop.csv")
    home.fails("is not an Iceberg table", "log", "lake.shop.clicks")
    home.fails("Kerberos is not supported", "log", ORDERS, "--property=hive.kerberos-authentication=true")
