"""What the tests share."""

import subprocess
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import iceberg_changes as ic
import pyarrow as pa
from pyiceberg.table import Table

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures/tables"
COPY_ON_WRITE = FIXTURES / "copy_on_write/table"
SCHEMA = pa.schema({"id": pa.int64(), "country": pa.string(), "amount": pa.int64()})


def order_rows(*rows: tuple[int, str | None, int | None]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def values(rows: ic.Rows | pa.Table, *columns: str) -> list[tuple[Any, ...]]:
    table = rows.to_arrow() if isinstance(rows, ic.Rows) else rows
    return [tuple(row.values()) for row in table.select(list(columns) or table.column_names).to_pylist()]


def labels(rows: ic.Rows) -> list[tuple[Any, ...]]:
    return values(rows, "_change_type", "id")


def head(table: Table) -> int:
    assert table.metadata.current_snapshot_id is not None
    return table.metadata.current_snapshot_id


def python(script: str, *arguments: object) -> list[str]:
    """The command that runs `script` in a process of its own."""
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


class QuietHandler(BaseHTTPRequestHandler):
    def handle(self) -> None:
        # A reader that was interrupted has gone.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *_: Any) -> None:
        pass


@contextmanager
def serving(handler: type[QuietHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def s3_server(folder: Path, status_for: Callable[[str], int] = lambda _: 200) -> Iterator[dict[str, str]]:
    """Serves `folder` as a bucket, to the key that it yields among its properties. `status_for` injects faults."""

    class Handler(QuietHandler):
        def do_GET(self) -> None:
            file = folder / unquote(self.path).split("/", 2)[2]
            status = status_for(self.path) if "Credential=test-key/" in self.headers.get("Authorization", "") else 403
            if status == 200 and not file.is_file():
                status = 404
            if status != 200:
                return self.send_error(status)
            body, wanted = file.read_bytes(), self.headers.get("Range")
            self.send_response(206 if wanted else 200)
            if wanted:
                first, last = wanted.removeprefix("bytes=").split("-")
                start = int(first) if first else max(0, len(body) - int(last))
                end = min(int(last) + 1, len(body)) if first and last else len(body)
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(body)}")
                body = body[start:end]
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", "Mon, 02 Jun 2025 12:00:00 GMT")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with serving(Handler) as url:
        yield {
            "s3.endpoint": url,
            "s3.region": "us-east-1",
            "s3.access-key-id": "test-key",
            "s3.secret-access-key": "test-secret",
        }
