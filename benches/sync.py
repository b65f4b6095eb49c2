"""Times `sync` beside `psql` on one PostgreSQL: `sync.py BINARY URL [--rows N] [--updates N]`.

Under `.ci/with-postgres`, URL may be left out. It needs Linux, `psql` and PyIceberg, and drops the
schema `sync_benchmark`. The updates hit every fourth row of the table's last files, which PyIceberg rewrites.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table

FILES = 20
SMALL_COMMITS = 20
COLUMNS = ["customer", "status", "amount", "placed_at"]
MERGE = f"""MERGE INTO baseline t USING changed c ON t.id = c.id
    WHEN MATCHED THEN UPDATE SET {", ".join(f"{name} = c.{name}" for name in COLUMNS)}
    WHEN NOT MATCHED THEN INSERT VALUES (c.*)"""


def orders(start: int, end: int, updated: bool = False) -> pa.Table:
    ids = pa.arange(start, end)
    is_shipped = pc.and_(pc.equal(pc.bit_wise_and(ids, 3), 0), updated)
    names = pc.bit_wise_and(pc.multiply(ids, 7919), 0xFFFFF).cast(pa.string())
    return pa.table(
        {
            "id": ids,
            "customer": pc.binary_join_element_wise("customer", names, "-"),
            "status": pc.if_else(is_shipped, "shipped", "open"),
            "amount": pc.divide(ids.cast(pa.float64()), 8).cast(pa.decimal128(18, 3)),
            "placed_at": pc.add(pc.multiply(ids, 1_000_003), 1_700_000_000_000_000).cast(pa.timestamp("us", "UTC")),
        }
    )


class Bench:
    def __init__(self, binary: str, url: str, folder: Path) -> None:
        self.url, self.folder, self.peak_kib = url, folder, 0
        uri = f"sqlite:///{folder}/catalog.db"
        catalog = SqlCatalog("default", uri=uri, warehouse=folder.as_uri())
        catalog.create_namespace("shop")
        self.table: Table = catalog.create_table("shop.orders", orders(0, 1).schema)
        self.command = [binary, "sync", "shop.orders", url, "--into=sync_benchmark.replica", "--key=id"]
        self.command += [f"--property=uri={uri}", "--log-format=json"]

    def psql(self, *statements: str) -> float:
        """Runs them in one transaction, and returns the seconds."""
        script = ("SET search_path = sync_benchmark", "SET client_min_messages = warning", *statements)
        command = ["psql", "-Xq1", "--set=ON_ERROR_STOP=1", self.url, *(f"--command={line}" for line in script)]
        start = time.perf_counter()
        subprocess.run(command, check=True, cwd=self.folder)
        return time.perf_counter() - start

    def note_memory(self, pid: int) -> None:
        # The figure from `wait` would include this process's own, from before the `exec`.
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                self.peak_kib = max(self.peak_kib, int(line.split()[1]))

    def sync(self) -> float:
        self.psql("CHECKPOINT")
        start = time.perf_counter()
        with subprocess.Popen(self.command, stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                self.note_memory(process.pid)
                time.sleep(0.01)
            if process.returncode:
                raise SystemExit(process.communicate()[1].decode())
        return time.perf_counter() - start

    def load(self, rows: int) -> None:
        for file in range(FILES):
            self.table.append(orders(rows * file // FILES, rows * (file + 1) // FILES))
        # The first load also pays for the server's first WAL files, which later ones use again.
        self.sync()
        self.psql(r"\copy replica TO all.bin (FORMAT binary)", "CREATE TABLE baseline (LIKE replica)")
        self.psql("DROP TABLE replica")
        ours = self.sync()
        self.psql("CHECKPOINT")
        copy = self.psql(r"\copy baseline FROM all.bin (FORMAT binary)")
        key = self.psql("ALTER TABLE baseline ADD PRIMARY KEY (id)")
        print(f"load of {rows:,} rows: sync {ours:.2f} s, \\copy {copy:.2f} s and its key {key:.2f} s", end="")
        print(f": {ours / (copy + key):.2f} times")

    def update(self, rows: int, updates: int) -> None:
        first = max(0, rows - 4 * updates)
        self.table.overwrite(orders(first, rows, updated=True), f"id >= {first}")
        # Both tables get their statistics and hint bits.
        self.psql("ANALYZE replica, baseline", "DO $$BEGIN PERFORM count(*) FROM baseline; END$$")
        ours = self.sync()
        self.psql(r"\copy (SELECT * FROM replica WHERE status = 'shipped') TO some.bin (FORMAT binary)", "CHECKPOINT")
        staging = "CREATE TEMPORARY TABLE changed (LIKE baseline)"
        theirs = self.psql(staging, r"\copy changed FROM some.bin (FORMAT binary)", MERGE)
        print(f"{updates:,} updates: sync {ours:.2f} s, \\copy and MERGE {theirs:.2f} s: {ours / theirs:.2f} times")

    def follow(self, rows: int) -> None:
        """Each commit replaces eight rows. The time includes the wait for the next poll."""
        waits = []
        command = [*self.command, "--follow", "--poll-interval=5ms"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            for commit in range(SMALL_COMMITS):
                eight = orders(rows, rows + 8).set_column(2, "status", pa.array([f"step {commit}"] * 8))
                if commit:
                    self.table.overwrite(eight, f"id >= {rows}")
                else:
                    self.table.append(eight)
                start = time.perf_counter()
                step = json.loads(process.stderr.readline())
                waits.append(1000 * (time.perf_counter() - start))
                assert step["message"] == "delivered", step
            self.note_memory(process.pid)
            process.terminate()
        print(f"an eight-row commit: median {statistics.median(waits[1:]):.0f} ms, most {max(waits[1:]):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("url", nargs="?", default=os.environ.get("TEST_POSTGRES_URL"))
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--updates", type=int, default=200_000)
    args = parser.parse_args()
    if not args.url:
        parser.error("name a PostgreSQL")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.binary, args.url, Path(folder))
        bench.psql("DROP SCHEMA IF EXISTS sync_benchmark CASCADE")
        bench.load(args.rows)
        bench.update(args.rows, args.updates)
        bench.follow(args.rows)
        subprocess.run([*bench.command, "--verify"], check=True)
        print(f"peak memory: {bench.peak_kib / 1024:.0f} MiB")
        bench.psql("DROP SCHEMA sync_benchmark CASCADE")


if __name__ == "__main__":
    main()
