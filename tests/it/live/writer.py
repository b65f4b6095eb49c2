"""Writes a table with PyIceberg: `writer.py create|commit CATALOG.NAMESPACE.TABLE`.

Prints the table's location, current snapshot and rows as one line of JSON.
"""

import json
import sys

import pyarrow as pa
from pyiceberg.catalog import load_catalog

SCHEMA = pa.schema([("id", pa.int64()), ("country", pa.string()), ("amount", pa.int32())])
COUNTRIES = ["SE", "a/b 50%", None]


def rows(ids, amount):
    return pa.Table.from_pylist([{"id": i, "country": COUNTRIES[i % 3], "amount": amount} for i in ids], SCHEMA)


def create(catalog, name):
    catalog.create_namespace_if_not_exists(name.split(".")[0])
    if catalog.table_exists(name):
        catalog.drop_table(name)
    table = catalog.create_table(name, SCHEMA)
    with table.update_spec() as spec:
        spec.add_identity("country")
    table.append(rows(range(6), 0))
    return table


def commit(catalog, name):
    table = catalog.load_table(name)
    for turn in range(1, 4):
        table.append(rows(range(10 * turn, 10 * turn + 6), turn))
        kept = table.current_snapshot().snapshot_id
        table.delete(f"id = {turn} OR id = {10 * turn}")
        table.overwrite(rows([10 * turn + 1], 99), f"id = {10 * turn + 1}")
        if turn == 2:
            table.manage_snapshots().rollback_to_snapshot(kept).commit()
    return table


if __name__ == "__main__":
    catalog_name, table_name = sys.argv[2].split(".", 1)
    written = {"create": create, "commit": commit}[sys.argv[1]](load_catalog(catalog_name), table_name)
    report = {
        "location": written.location(),
        "snapshot_id": written.current_snapshot().snapshot_id,
        "rows": written.scan().to_arrow().to_pylist(),
    }
    print(json.dumps(report))
