"""Walks through the incident of docs/recipes.md, from `log` to the repair."""

import os
import pty
import re
import shlex
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyiceberg.catalog
import pytest
from pyiceberg.catalog import Catalog
from support import ROOT, head, values

SCHEMA = pa.schema({"id": pa.int64(), "country": pa.string(), "status": pa.string(), "amount": pa.int64()})
Row = tuple[int, str | None, str, int | None]


def table_of(*rows: Row) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def on_a_terminal(command: str) -> str:
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    line = [sys.executable, "-m", "iceberg_changes", *shlex.split(command)[1:]]
    with subprocess.Popen(line, stdout=terminal, stderr=subprocess.PIPE, env=os.environ | {"NO_COLOR": "1"}) as child:
        os.close(terminal)
        shown = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while text := reader.read(4096):
                shown += text
        assert (child.communicate()[1], child.returncode) == (b"", 0)
    return shown.decode().replace("\r\n", "\n")


def masked(text: str) -> list[list[str]]:
    """The words of its lines, without ids and times. The rows of a step come in any order."""
    return sorted(re.sub(r"\d{12,}|\d{4}-\S+Z", "…", line).split() for line in text.splitlines())


def test_an_incident(catalog: Catalog, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__URI", catalog.properties["uri"])
    monkeypatch.setenv("PYICEBERG_DEFAULT_CATALOG", "prod")
    monkeypatch.setattr(pyiceberg.catalog, "load_catalog", lambda: catalog)
    orders = catalog.create_table("shop.orders", SCHEMA, properties={"commit.retry.num-retries": "0"})
    good: list[Row] = [(id, "SE" if id % 2 else "NO", "open", 10 * id) for id in range(1, 1001)]
    good[-1] = (1000, None, "open", None)
    orders.append(table_of(*good), snapshot_properties={"job": "load"})
    bad: list[Row] = [(id, country, status, 0 if country == "SE" else amount) for id, country, status, amount in good]
    test_order: Row = (9999, "SE", "test", 0)
    orders.overwrite(table_of(*bad[:-1], test_order), snapshot_properties={"job": "reprice"})
    bad_id = head(orders)
    orders.overwrite(table_of((3, "SE", "shipped", 0)), "id = 3", snapshot_properties={"job": "ship"})
    orders.overwrite(table_of((5, "SE", "open", 55)), "id = 5", snapshot_properties={"job": "support"})

    page = (ROOT / "docs/recipes.md").read_text().split("## An incident\n")[1]
    [shown_id] = set(re.findall(r"(\d+)~1", page))
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.replace(shown_id, str(bad_id)), re.DOTALL)
    for language, block in blocks:
        if language == "sql":
            Path("undo.sql").write_text(block)
        elif language == "python":
            exec(block, {})  # noqa: S102
        else:
            command, _, shown = block.removeprefix("$ ").partition("\n")
            assert masked(on_a_terminal(command)) == masked(shown)

    good[2], good[4] = (3, "SE", "shipped", 30), (5, "SE", "open", 55)
    assert sorted(values(orders.refresh().scan().to_arrow())) == good
