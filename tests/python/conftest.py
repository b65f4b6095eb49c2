import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table
from support import SCHEMA, order_rows


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    for name in list(os.environ):
        if name.startswith(("PYICEBERG_", "AWS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def catalog(tmp_path: Path) -> Iterator[SqlCatalog]:
    catalog = SqlCatalog("prod", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("shop")
    yield catalog
    catalog.close()


@pytest.fixture
def orders(catalog: SqlCatalog) -> Table:
    """Three commits: orders 1 to 3 are added, 2 is updated, and 3 is deleted."""
    table = catalog.create_table("shop.orders", SCHEMA)
    table.append(order_rows((1, "SE", 10), (2, "NO", 20), (3, None, 30)))
    table.overwrite(order_rows((2, "NO", 21)), overwrite_filter="id = 2")
    table.delete("id = 3")
    return table
