"""Times the installed Python package beside the command, and beside two PyIceberg scans with EXCEPT ALL in DuckDB.

    pip install . --requirement tests/python/requirements.txt
    python benches/python.py target/release/iceberg-changes [--rows N | --tables FILE]

It writes its tables with PyIceberg, which rewrites files for every update and delete. To time another writer's, pass a
JSON file like {"copy_on_write": {"metadata": "PATH", "from": ID, "to": ID}}.

Each time is a median, after a first run that warms the page cache. The command is a whole process that writes Arrow to
/dev/null. Python is timed within this process, from the table's path to the last row, with new caches at each run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import duckdb
import iceberg_changes as ic
import pyarrow as pa
from pyiceberg.catalog.memory import InMemoryCatalog
from pyiceberg.table import StaticTable, Table

ROWS_IN_A_FILE = 500_000
# On the others, what users do today is not two scans.
COMPARED_WITH_SCANS = ("copy_on_write", "eight_events")


class Workload(NamedTuple):
    metadata: str
    start: int
    end: int


def rows(start: int, end: int, raised: str = "false") -> pa.Table:
    """The rows with these ids. Those where `raised` is true have another amount."""
    return (
        duckdb.connect()
        .sql(f"""
        SELECT id, (hash(id) % 100000)::BIGINT AS customer, ['SE', 'NO', 'DK', 'FI', 'IS', NULL][id % 6 + 1] AS country,
            (hash(id, 1) % 1000 + ({raised})::INT)::INT AS amount, (hash(id, 2) % 100000) / 100 AS price,
            'name-' || id AS name, md5(id::TEXT) AS payload, make_timestamp((1700000000 + id) * 1000000) AS ts
        FROM range({start}, {end}) AS ids(id)""")
        .to_arrow_table()
    )


def write_tables(folder: Path, size: int) -> dict[str, Workload]:
    def load(table: Table, first: int = 0, raised: str = "false") -> None:
        with table.transaction() as transaction:
            if raised != "false":
                transaction.delete("true")
            for start in range(first, first + size, ROWS_IN_A_FILE):
                transaction.append(rows(start, min(start + ROWS_IN_A_FILE, first + size), raised))

    def eight_events(table: Table) -> None:
        table.append(rows(size, size + 5))
        table.overwrite(rows(size // 3, size // 3 + 1, raised="true"), overwrite_filter=f"id = {size // 3}")
        table.delete(f"id IN (1, {size - 1})")

    changes: dict[str, Callable[[Table], None]] = {
        "append": lambda table: load(table, first=size),
        "copy_on_write": lambda table: load(table, raised="id % 1000 = 7"),
        "eight_events": eight_events,
    }
    catalog = InMemoryCatalog("bench", warehouse=folder.as_uri())
    catalog.create_namespace("bench")
    workloads = {}
    for name, change in changes.items():
        table = catalog.create_table(f"bench.{name}", rows(0, 0).schema)
        load(table)
        start = table.snapshots()[-1].snapshot_id
        change(table)
        workloads[name] = Workload(table.metadata_location, start, table.snapshots()[-1].snapshot_id)
    return workloads


def command(binary: str, workload: Workload) -> None:
    bounds = ["--from", str(workload.start), "--to", str(workload.end)]
    subprocess.run(
        [binary, "read", workload.metadata, *bounds, "--format", "arrow"], stdout=subprocess.DEVNULL, check=True
    )


def to_arrow(workload: Workload) -> int:
    return len(ic.changes(*workload).to_arrow())


def to_batches(workload: Workload) -> int:
    return sum(map(len, ic.changes(*workload).to_batches()))


def two_scans(workload: Workload) -> int:
    table = StaticTable.from_metadata(workload.metadata)
    with duckdb.connect() as db:
        db.register("old", table.scan(snapshot_id=workload.start).to_arrow())
        db.register("new", table.scan(snapshot_id=workload.end).to_arrow())
        return len(db.sql("(FROM old EXCEPT ALL FROM new) UNION ALL (FROM new EXCEPT ALL FROM old)").to_arrow_table())


def median_seconds(runs: int, job: Callable[[], object]) -> float:
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def import_seconds() -> float:
    script = "import time; t = time.perf_counter(); import iceberg_changes; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def report(name: str, workload: Workload, binary: str, runs: int) -> None:
    count = to_arrow(workload)
    of_command = median_seconds(runs, lambda: command(binary, workload))
    of_table = median_seconds(runs, lambda: to_arrow(workload))
    of_batches = median_seconds(runs, lambda: to_batches(workload))
    cells = [name, f"{count:,}", f"{of_command:.3f} s"]
    cells += [f"{seconds:.3f} s ({seconds / of_command:.2f}x)" for seconds in (of_table, of_batches)]
    if name in COMPARED_WITH_SCANS:
        if two_scans(workload) != count:
            sys.exit(f"{name}: the scans and the feed give different numbers of rows")
        of_scans = median_seconds(min(runs, 3), lambda: two_scans(workload))
        cells.append(f"{of_scans:.2f} s ({of_scans / of_table:.1f}x to_arrow)")
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="the iceberg-changes command")
    parser.add_argument("--rows", type=int, default=4_000_000, help="the size of the tables that it writes")
    parser.add_argument("--tables", type=Path, help="a JSON file that lists other tables")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()

    print(f"import: {statistics.median(import_seconds() for _ in range(args.runs)) * 1000:.0f} ms\n")
    print("| Workload | Rows | Command | `to_arrow()` | `to_batches()` | Two scans |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if args.tables:
            listed = json.loads(args.tables.read_text()).items()
            workloads = {name: Workload(entry["metadata"], entry["from"], entry["to"]) for name, entry in listed}
        else:
            workloads = write_tables(Path(folder), args.rows)
        for name, workload in workloads.items():
            report(name, workload, args.binary, args.runs)


if __name__ == "__main__":
    main()
