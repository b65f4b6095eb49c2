"""Imports, signals, forks and the command, each in a process of its own."""

import json
import signal
import subprocess
import sys
import threading
from importlib.metadata import requires, version
from pathlib import Path

import iceberg_changes as ic
import pytest
from support import COPY_ON_WRITE, FIXTURES, output_of, python, s3_server

COMMAND = str(Path(sys.executable).with_name("iceberg-changes"))


def test_no_other_package_is_needed_until_a_call_needs_it() -> None:
    script = """
        import sys
        import iceberg_changes as ic
        assert not {"pyarrow", "pandas", "polars", "pyiceberg", "typing_extensions"} & set(sys.modules)
        sys.modules.update(pyarrow=None, pandas=None, pyiceberg=None)
        feed = ic.changes(sys.argv[1], "main~1")
        repr(feed), repr(feed.plan())
        import duckdb
        print(len(feed.to_polars()), *duckdb.sql("SELECT count(*) FROM feed").fetchall()[0])
        try:
            feed.to_arrow()
        except ImportError as error:
            print(error)
    """
    assert output_of(python(script, COPY_ON_WRITE)) == "4 4\nto_arrow() needs pyarrow: pip install pyarrow\n"
    assert all("extra ==" in requirement for requirement in requires("iceberg-changes") or [])


def test_the_package_is_typed_and_documented() -> None:
    assert Path(ic.__file__).with_name("py.typed").exists()
    public = [getattr(ic, name) for name in ic.__all__ if name not in ("Bound", "Table")]
    assert [member for member in public if not member.__doc__] == []


@pytest.mark.parametrize(
    "read",
    [
        "feed.to_arrow()",
        "list(feed.to_batches())",
        "polars.DataFrame(feed)",
        "pyarrow.table(feed)",
        "collect(feed.lazy())",
        "list(ic.follow(url, **options))",
    ],
)
def test_ctrl_c_stops_a_read_that_waits_for_its_store(read: str) -> None:
    script = f"""
        import json, sys, time
        import iceberg_changes as ic, polars, pyarrow
        url, options = "s3://corpus/copy_on_write/table", dict(storage_options=json.loads(sys.argv[1]))
        feed = ic.changes(url, **options)
        def collect(frame):
            # Polars' own engine raises twice for one signal.
            try:
                frame.collect()
            finally:
                time.sleep(0)
        try:
            {read}
        except KeyboardInterrupt:
            print("interrupted", len(ic.changes(sys.argv[2], "main~1").to_polars()))
    """
    is_reading, is_over = threading.Event(), threading.Event()

    def stall(path: str) -> int:
        if path.endswith(".parquet"):
            is_reading.set()
            is_over.wait()
        return 200

    with s3_server(FIXTURES, stall) as properties:
        child = subprocess.Popen(
            python(script, json.dumps(properties), COPY_ON_WRITE), stdout=subprocess.PIPE, text=True
        )
        try:
            assert is_reading.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "interrupted 4\n"
        finally:
            child.kill()
            is_over.set()


def test_a_forked_child_works_or_says_why_not() -> None:
    script = """
        import os, sys
        import iceberg_changes as ic

        def in_child(work):
            if os.fork() == 0:
                try:
                    print(work())
                except ic.InvalidRequest as error:
                    print("refused" if "spawn" in str(error) else error)
                sys.exit()
            assert os.wait()[1] == 0

        def count():
            return next(ic.follow(sys.argv[1], "main~1")).num_rows

        in_child(count)
        feed, steps = ic.changes(sys.argv[1]), ic.follow(sys.argv[1])
        for work in [count, feed.__arrow_c_stream__, lambda: next(steps)]:
            in_child(work)
        print(count(), next(steps).num_rows)
    """
    assert output_of(python(script, COPY_ON_WRITE)).splitlines() == ["4", "refused", "refused", "refused", "4 6"]


def test_only_its_opener_unlocks_a_cursor_file(tmp_path: Path) -> None:
    script = """
        import os, sys
        import iceberg_changes as ic

        def is_locked():
            try:
                ic.follow(sys.argv[1], cursor=sys.argv[2]).close()
            except ic.InvalidRequest as error:
                return "in use" in str(error)
            return False

        steps = ic.follow(sys.argv[1], cursor=sys.argv[2])
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(is_locked(), flush=True)
        reading, writing = os.pipe()
        if os.fork() == 0:
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)
        steps.close()
        print(is_locked())
    """
    assert output_of(python(script, COPY_ON_WRITE, tmp_path / "cursor.json")).split() == ["True", "False"]


def test_the_interpreter_exits_while_a_thread_follows() -> None:
    script = """
        import sys, threading, time
        import iceberg_changes as ic
        steps = ic.follow(sys.argv[1], "main", poll_interval=0.001)
        threading.Thread(target=list, args=[steps], daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert output_of(python(script, COPY_ON_WRITE)) == "done\n"


def test_the_command_is_installed() -> None:
    rows = output_of([COMMAND, "read", str(COPY_ON_WRITE), "--from", "main~1"]).splitlines()
    assert [json.loads(row)["_change_type"] for row in rows] == ["DELETE", "DELETE", "INSERT", "INSERT"]
    assert subprocess.call([COMMAND, "read", COPY_ON_WRITE, "--from", "12345"]) == 3
    assert output_of([sys.executable, "-m", "iceberg_changes", "--version"]) == f"iceberg-changes {ic.__version__}\n"
    assert version("iceberg-changes") == ic.__version__


def test_the_command_stops_on_ctrl_c_and_shares_its_cursor_file() -> None:
    command = [COMMAND, "read", str(COPY_ON_WRITE), "--from", "main~1", "--follow", "--cursor", "orders.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout and child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert "Traceback" not in child.communicate(timeout=60)[1] and child.returncode == 0
        finally:
            child.kill()
    assert list(ic.follow(COPY_ON_WRITE, cursor="orders.json", wait=False)) == []


def test_the_command_gives_the_status_of_a_cursor_that_python_wrote() -> None:
    next(ic.follow(COPY_ON_WRITE, "main~3", cursor="orders.json", disk_cache=0)).commit()
    assert json.loads(output_of([COMMAND, "status", "--cursor", "orders.json"]))["commits_behind"] == 2
