"""How one field differs from one step to the next."""

import json
from typing import Any, Literal, NamedTuple


class SchemaChange(NamedTuple):
    """A change to one field of a feed's output, at any depth."""

    field_id: int
    """The id that the field keeps through every change."""
    change: Literal["added", "dropped", "renamed", "widened", "default_changed"]
    name: str
    """Its path, with dots. A list holds `element`, and a map `key` and `value`."""
    type: Any
    """As in Iceberg's schemas: a string such as "long", or a dict for a nested type."""
    old_name: str | None = None
    old_type: Any = None
    default: Any = None
    """Its value in older rows, as Iceberg writes it in JSON."""


def parse_schema_changes(text: str) -> list[SchemaChange]:
    return [SchemaChange._make(map(change.get, SchemaChange._fields)) for change in json.loads(text)]
