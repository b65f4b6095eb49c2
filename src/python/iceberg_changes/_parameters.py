"""The values of a query's parameters, as the native module takes them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple, TypeGuard
from uuid import UUID

from ._errors import InvalidRequest


class Parameter(NamedTuple):
    kind: str
    """An Arrow type."""
    values: list[str | bytes | None]
    is_list: bool


def parameters(given: Sequence[object] | Mapping[str, object] | None) -> dict[str, Parameter]:
    """By their names in the query, without the `$`."""
    if isinstance(given, Mapping):
        named = {str(name).removeprefix("$"): value for name, value in given.items()}
    elif given is None or (isinstance(given, Sequence) and not isinstance(given, str | bytes)):
        named = {str(number): value for number, value in enumerate(given or (), 1)}
    else:
        raise TypeError(f"params must be a list for $1, $2 and so on, or a dict for $name, not {type(given).__name__}")
    return {name: _parameter(name, value) for name, value in named.items()}


def _parameter(name: str, value: object) -> Parameter:
    # A series, or a scalar or array of NumPy.
    if hasattr(value, "to_list"):
        value = value.to_list()
    # NumPy would give a time in nanoseconds as a number.
    elif hasattr(value, "tolist") and getattr(getattr(value, "dtype", None), "kind", None) not in ("M", "m"):
        value = value.tolist()
    items = list(value) if isinstance(value, list | tuple | set | frozenset | range) else None
    given = [value] if items is None else items
    # Decimals of one list share a type.
    scale = max((-int(item.as_tuple().exponent) for item in given if _is_decimal(item)), default=0)
    typed = [_typed(name, item, max(scale, 0)) for item in given]
    kinds = {kind for kind, _ in typed} - {"Null"}
    if kinds == {"Int64", "Float64"}:
        kinds = {"Float64"}
    if len(kinds) > 1:
        raise TypeError(f"the items of the parameter ${name} must be of one type")
    return Parameter(kinds.pop() if kinds else "Null", [text for _, text in typed], items is not None)


def _is_decimal(value: object) -> TypeGuard[Decimal]:
    return isinstance(value, Decimal) and value.is_finite()


def _typed(name: str, value: object, scale: int) -> tuple[str, str | bytes | None]:
    match value:
        case None:
            return "Null", None
        case bool():
            return "Boolean", str(value)
        case numbers.Integral():
            if not -(1 << 63) <= int(value) < 1 << 63:
                raise InvalidRequest(f"the parameter ${name} does not fit in 64 bits; pass it as a Decimal")
            return "Int64", str(int(value))
        case float():
            return "Float64", repr(float(value))
        case Decimal():
            if not value.is_finite() or max(value.adjusted() + 1, 0) + scale > 38:
                raise InvalidRequest(f"the parameter ${name} must be a finite decimal of up to 38 digits")
            return f"Decimal128(38, {scale})", f"{value:f}"
        case str():
            return "Utf8", value
        case UUID():
            return "Utf8", str(value)
        case bytes() | bytearray() | memoryview():
            return "LargeBinary", bytes(value)
        case datetime() if value.utcoffset() is None:
            return "Timestamp(Microsecond, None)", value.isoformat()
        case datetime():
            return 'Timestamp(Microsecond, Some("+00:00"))', value.astimezone(timezone.utc).isoformat()
        case date():
            return "Date32", value.isoformat()
        case time() if value.tzinfo is None:
            return "Time64(Microsecond)", value.isoformat()
        case timedelta():
            return (
                "Interval(MonthDayNano)",
                f"{value.days} days {value.seconds} seconds {value.microseconds} microseconds",
            )
    raise TypeError(f"the parameter ${name} cannot be a {type(value).__name__}")
