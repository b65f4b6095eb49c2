"""A table's commits, one step at a time, with a cursor."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from . import _arguments, _native
from ._arguments import Bound, FeedOptions, Table
from ._changes import Changes
from ._errors import InvalidRequest
from ._schema_change import SchemaChange, parse_schema_changes

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_Cursor: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None


class _Position:
    """The last cursor that was committed, and its file if there is one. A follower's steps share it."""

    def __init__(self, given: _Cursor, open_file: Callable[[str], _native.CursorFile]) -> None:
        self._open_file = open_file
        self.cursor: str | None = None
        self.path: str | None = None
        self.file: _native.CursorFile | None = None
        # Steps that were handed out, and the number of the last that was committed.
        self.begun = self.committed = 0
        if isinstance(given, Mapping):
            self.cursor = json.dumps(dict(given))
        elif isinstance(given, str) and (not given.strip() or given.lstrip().startswith(("{", "[", '"'))):
            self.cursor = given
        elif isinstance(given, int) or (isinstance(given, str) and given.isdigit()):
            raise InvalidRequest("a snapshot id is no cursor; pass it as `start`, or pass what `step.cursor` gave")
        elif isinstance(given, str | os.PathLike):
            self.path = os.path.abspath(os.path.expanduser(given))
            self.file = open_file(self.path)
            self.cursor = self.file.cursor()
        elif given is not None:
            raise TypeError(f"cursor must be a path, what `step.cursor` gave, or None, not {type(given).__name__}")

    def start_at(self, cursor: str) -> None:
        """Pins a start that moves, such as "main". An unfinished step from the empty table still comes first."""
        if self.file is not None and self.file.has_unfinished_step() and json.loads(cursor)["snapshot_id"] is None:
            return
        self._store(cursor)

    def begin(self, cursor: str) -> int:
        if self.file is not None:
            self.file.begin(cursor)
        self.begun += 1
        return self.begun

    def commit(self, number: int, cursor: str) -> None:
        if number > self.committed:
            self._store(cursor)
            self.committed = number

    def _store(self, cursor: str) -> None:
        if self.file is not None:
            self.file.commit(cursor)
        elif self.path is not None:
            self._store_after_close(self.path, cursor)
        self.cursor = cursor

    def _store_after_close(self, path: str, cursor: str) -> None:
        file = self._open_file(path)
        try:
            if file.cursor() != self.cursor:
                raise InvalidRequest(f"another reader has moved the cursor {path} since this step was read")
            file.commit(cursor)
        finally:
            file.close()

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
            self.file = None


class Step(Changes):
    """The rows of one commit, removals first. They have been read whole, and can be read any number of times."""

    cursor: str
    """The position after this step, as JSON. Store it in the transaction of the rows, and pass it to `follow`."""
    base_snapshot_id: int | None
    """The snapshot before; `None` is the empty table."""
    snapshot_id: int | None
    """The snapshot after; `None` only in the reload of an empty table."""
    schema_id: int
    """The table's schema that the rows are in."""
    schema_changes: list[SchemaChange]
    """How the columns differ from those of the step before. Apply these before the rows."""
    num_rows: int
    """It may be 0, as for a compaction."""
    is_reload: bool
    """Whether its rows replace all that the replica holds. It is true only with `reload=True`."""
    steps_left: int
    """How many more steps are known to follow."""

    def __init__(self, step: _native.Step, position: _Position) -> None:
        super().__init__(step.rows)
        after = json.loads(step.cursor)
        self.cursor, self.snapshot_id, self.schema_id = step.cursor, after["snapshot_id"], after["schema_id"]
        self.base_snapshot_id, self.num_rows = step.base_snapshot_id, step.num_rows
        self.is_reload, self.steps_left = step.is_reload, step.steps_left
        self.schema_changes = parse_schema_changes(step.schema_changes)
        self._position, self._number = position, position.begin(step.cursor)

    def commit(self) -> None:
        """Moves the cursor past this step. Call it once the rows are safe in the replica."""
        self._position.commit(self._number, self.cursor)

    def __repr__(self) -> str:
        kind = "reload" if self.is_reload else f"from snapshot {self.base_snapshot_id}"
        changes = f", schema_changes={self.schema_changes}" if self.schema_changes else ""
        return f"<Step {kind} to snapshot {self.snapshot_id}, num_rows={self.num_rows}{changes}>"


class Follower:
    """An iterator of steps. It locks the cursor's file until it ends, fails, is closed or is dropped."""

    def __init__(self, steps: _native.Steps, position: _Position) -> None:
        self._steps: _native.Steps | None = steps
        self._position = position
        self._has_failed = False

    @property
    def cursor(self) -> str | None:
        """The cursor of the last `commit()`, or else the one that it started at."""
        return self._position.cursor

    def __iter__(self) -> Follower:
        return self

    def __next__(self) -> Step:
        if self._has_failed:
            raise InvalidRequest("this follower has failed or was interrupted; call follow() again")
        if self._steps is None:
            raise StopIteration
        # The file records one step as begun. After a crash, a second could leave rows that nothing deletes.
        if self._position.path is not None and self._position.committed < self._position.begun:
            raise InvalidRequest("the last step was not committed; call step.commit() before asking for the next")
        try:
            step = self._steps.next_step()
            if step is not None:
                return Step(step, self._position)
        except BaseException:
            self._has_failed = True
            self.close()
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Stops reading, and unlocks the cursor's file. It commits nothing."""
        self._steps = None
        self._position.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Following(NamedTuple):
    start: str | None
    end: str | None
    cursor: str | None
    file: _native.CursorFile | None
    poll_interval: float | None
    disk_cache: str
    accept_schema: str | None
    reload: bool
    retries: int


def follow(
    table: Table,
    start: Bound = None,
    end: Bound = None,
    *,
    cursor: _Cursor = None,
    wait: bool = True,
    poll_interval: float | timedelta = 1.0,
    disk_cache: int | str = "2G",
    events: bool = False,
    accept_schema: int | Literal["any"] | None = None,
    reload: bool = False,
    **options: Unpack[FeedOptions],
) -> Follower:
    """Yields a step for each commit after the cursor, and then waits for more.

        for step in ic.follow("prod.shop.orders", cursor="orders.json"):
            apply(step.to_arrow())
            step.commit()

    Args:
        table: As for `changes`. A PyIceberg table is asked of its catalog at each poll.
        start: Where to start if there is no cursor yet. "main" means from now on.
        end: The branch to follow, by default "main". With `wait=False`, any bound.
        cursor: The path of a file, for at least once: commit each step before asking for the next.
            Or, for exactly once, the `step.cursor` that you stored in one transaction with its rows.
        wait: Whether to wait for new commits, or to end once it has caught up.
        poll_interval: How often to look for new commits, in seconds.
        disk_cache: Temporary disk space for the rows that upserts may replace, or 0 for none.
        events: Rows as `events` gives them, and not as `changes` does.
        accept_schema: Go on through the renames and new defaults that lead to the schema with this id, or "any".
        reload: Start with the table's current rows and not its history, and do so again in place of
            `NeedsFullReload`. Such a step has `is_reload`, and replaces all that the replica holds.
        **options: As for `changes`. `retries` is 20 by default, or 5 with `wait=False`.

    Raises:
        SchemaChanged: The next step has a rename or a new default that was not accepted.
        NeedsFullReload: The cursor's snapshot has expired.
    """
    _arguments.check_keywords("follow", options, FeedOptions.__annotations__)
    session = _arguments.session(options, follows=True)
    source = _arguments.table(table, options, "followed" if wait else "latest")
    branch = _arguments.bound("end", end)
    position = _Position(cursor, partial(_native.CursorFile, session, source, branch))
    try:
        following = Following(
            start=_arguments.bound("start", start),
            end=branch,
            cursor=position.cursor if position.file is None else None,
            file=position.file,
            poll_interval=_arguments.seconds("poll_interval", poll_interval) if wait else None,
            disk_cache=str(disk_cache),
            accept_schema=None if accept_schema is None else str(accept_schema),
            reload=_arguments.checked("reload", reload, bool, False),
            retries=_arguments.retries(options.get("retries"), follows=bool(wait)),
        )
        steps = _native.Steps(session, source, _arguments.feed_options(options, events), following)
        if position.cursor is None and start is not None:
            position.start_at(steps.start_cursor)
    except BaseException:
        position.close()
        raise
    return Follower(steps, position)
