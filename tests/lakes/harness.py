"""Servers on loopback, a table that PyIceberg writes, and the command in a home of its own."""

import json
import os
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

TOOLS = Path(os.environ["LAKE_TOOLS"])
SCHEMA = pa.schema([("id", pa.int64()), ("country", pa.string())])
PATIENCE = 240


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def java(server: str, *arguments: object) -> list[object]:
    path = f"{TOOLS / server}:{TOOLS / server}/*"
    return ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-classpath", path, *arguments]


@contextmanager
def server(command: list[object], port: int, folder: Path) -> Iterator[None]:
    """Runs `command` in `folder`, from when `port` is open."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen([str(part) for part in command], cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


def write_orders(catalog: Catalog, countries: tuple[str, str] = ("SE", "a/b 50%")) -> Table:
    """Makes `shop.orders`, by two appends and a delete that rewrites a file."""
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", SCHEMA)
    with table.update_spec() as spec:
        spec.add_identity("country")
    for ids in (range(4), range(4, 6)):
        table.append(pa.Table.from_pylist([{"id": i, "country": countries[i % 2]} for i in ids], SCHEMA))
    table.delete("id = 1")
    return table


class Home:
    """The command sees only these files and variables."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.variables = {"HOME": str(folder), "PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def configure(self, properties: dict[str, str]) -> None:
        """Makes `properties` those of the catalog `lake`."""
        lines = [f"    {key}: {json.dumps(value)}\n" for key, value in properties.items()]
        self.write(".pyiceberg.yaml", "catalog:\n  lake:\n" + "".join(lines))

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [os.environ["ICEBERG_CHANGES"], *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True, timeout=PATIENCE, check=False
        )

    def rows(self, *arguments: str) -> list[dict[str, Any]]:
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def reads_orders(self, *arguments: str) -> None:
        changes = Counter((row["_change_type"], row["id"]) for row in self.rows("read", *arguments))
        assert changes == Counter([*(("INSERT", i) for i in range(6)), ("DELETE", 1)])

    def fails(self, words: str, *arguments: str) -> str:
        """Asserts an error that holds `words`, and that was not retried."""
        done = self.run(*arguments)
        assert done.returncode == 1 and words in done.stderr and "retrying" not in done.stderr, done.stderr
        return done.stderr
