"""What a feed, a step and a diff share."""

from __future__ import annotations

from collections.abc import Iterator

from ._errors import InvalidRequest
from ._rows import Rows


class Changes(Rows):
    """Rows that are changes, in apply order."""

    def to_debezium(self) -> Iterator[bytes]:
        """Each event as Debezium's JSON envelope, in bounded memory. A reload starts with a truncate event."""
        return self._debezium_lines(keyed=False)

    def to_debezium_keyed(self) -> Iterator[tuple[bytes | None, bytes | None]]:
        """The same as pairs of a key and a value, with a tombstone after each delete.

        A tombstone has no value, and a truncate event no key. The key is `key`, or else the identifier fields, and
        must be unique in the table.
        """
        return map(_key_and_value, self._debezium_lines(keyed=True))

    def _debezium_lines(self, keyed: bool) -> Iterator[bytes]:
        if self.column_names[:3] != ["op", "before", "after"]:
            raise InvalidRequest("Debezium's messages are events; call events(), or pass events=True")
        return _Lines(self._rows.debezium(keyed))


class _Lines:
    """The lines of some texts. A generator or a chain would seem to have ended, if asked again after an error."""

    def __init__(self, texts: Iterator[bytes]) -> None:
        self._texts = texts
        self._lines: Iterator[bytes] = iter(())

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> bytes:
        while (line := next(self._lines, None)) is None:
            self._lines = iter(next(self._texts).splitlines())
        return line


def _key_and_value(line: bytes) -> tuple[bytes | None, bytes | None]:
    key, _, value = line.partition(b"\t")
    return key or None, value or None
