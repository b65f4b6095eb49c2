"""A PyIceberg table, as its metadata file and the properties of its stores."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeGuard

from ._errors import InvalidRequest, Unavailable

if TYPE_CHECKING:
    from pyiceberg.table import Table

# The version that the object has, or the one that its catalog has at each load. Only "followed" needs a catalog.
Version: TypeAlias = Literal["own", "latest", "followed"]

_CREDENTIALS = ("s3.access-key-id", "client.access-key-id", "gcs.oauth2.token", "adls.sas-token", "adls.token")


def is_table(value: object) -> TypeGuard[Table]:
    # Whoever has a table has imported its module.
    module = sys.modules.get("pyiceberg.table")
    return module is not None and isinstance(value, module.Table)


def _flattened(properties: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    found = {}
    for key, value in properties.items():
        if isinstance(value, Mapping):
            found.update(_flattened(value, f"{prefix}{key}."))
        elif isinstance(value, str | int | float):
            found[prefix + key] = str(value)
    return found


def _vendor(table: Table, of_stores: Mapping[str, str]) -> dict[str, str] | None:
    """The properties of the table's REST catalog, if that vended credentials or signs requests."""
    rest = sys.modules.get("pyiceberg.catalog.rest")
    if rest is None or not isinstance(table.catalog, rest.RestCatalog):
        return None
    of_catalog = _flattened(table.catalog.properties)
    vended = (key for key, value in of_stores.items() if of_catalog.get(key) != value)
    is_signed = of_stores.keys() & {"s3.signer", "s3.remote-signing-enabled"}
    return of_catalog if is_signed or any(key.startswith(_CREDENTIALS) for key in vended) else None


class ExternalTable:
    """What the native module calls to load a PyIceberg table."""

    def __init__(self, table: Table, properties: Mapping[str, str], version: Version) -> None:
        from pyiceberg.table import StaticTable

        is_static = isinstance(table, StaticTable)
        # All static tables have one name, so their folders tell them apart.
        self.catalog: str = "static" if is_static else table.catalog.name
        self.parts: list[str] = table.location().rstrip("/").rsplit("/", 1) if is_static else list(table.name())
        self.name: str = table.location() if is_static else ".".join(self.parts)
        if version == "followed" and is_static:
            raise InvalidRequest(f"{self.name}: a StaticTable has no catalog to follow; name the table's folder")
        self._table, self._properties = table, properties
        self._latest = version != "own" and not is_static

    def locate(self) -> tuple[str, dict[str, str], dict[str, str] | None]:
        """The metadata file, the stores' properties, and those of a catalog that can renew them."""
        table = self._reload() if self._latest else self._table
        if not table.metadata_location:
            raise InvalidRequest(f"{self.name}: it has no metadata file yet; commit it first")
        own = _flattened(table.io.properties)
        if self._properties.keys() & {"s3.access-key-id", "client.access-key-id"}:
            # A session token belongs to its keys.
            own = {key: value for key, value in own.items() if ".session-token" not in key}
        return table.metadata_location, {**own, **self._properties}, None if self._properties else _vendor(table, own)

    def _reload(self) -> Table:
        """Leaves the caller's object as it is, which `refresh()` would not."""
        from pyiceberg import exceptions

        lasting = (
            exceptions.NoSuchTableError,
            exceptions.NoSuchNamespaceError,
            exceptions.UnauthorizedError,
            exceptions.ForbiddenError,
            exceptions.OAuthError,
        )
        try:
            return self._table.catalog.load_table(self._table.name())
        except Exception as error:
            kind = InvalidRequest if isinstance(error, lasting) else Unavailable
            # The cause's text may quote credentials, and this one reaches the log.
            raise kind(f"{self.name}: its catalog cannot load it ({type(error).__name__})") from error
