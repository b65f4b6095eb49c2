"""A Polars predicate as a SQL condition, as far as both judge every row alike.

It only saves reading. What has no translation is left out, so the condition is true wherever the predicate is.
Floats have none, since Polars and DataFusion order NaN and -0.0 differently.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Context, Decimal
from typing import Any

import polars as pl

_COMPARISONS = {"Eq": "=", "NotEq": "<>", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_CONNECTIVES = {"And": "AND", "LogicalAnd": "AND", "Or": "OR", "LogicalOr": "OR"}
_BETWEEN = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}
# Well within the limits of a query's text.
_MOST_CHARACTERS = 1 << 19
_MOST_LEVELS = 30


class _Untranslatable(Exception):
    pass


def condition_of(predicate: pl.Expr, schema: Mapping[str, pl.DataType]) -> str | None:
    try:
        conjuncts = list(_conjuncts(json.loads(predicate.meta.serialize(format="json"))))
    except (pl.exceptions.PolarsError, RecursionError):
        return None
    translator, parts, room = _Translator(schema), [], _MOST_CHARACTERS
    for conjunct in conjuncts[:100]:
        try:
            part = translator.condition(conjunct, _MOST_LEVELS)
        except _Untranslatable:
            continue
        if len(part) <= room:
            parts.append(part)
            room -= len(part)
    return " AND ".join(parts) or None


def _conjuncts(node: Any) -> Iterator[Any]:
    match node:
        case {"BinaryExpr": {"left": left, "op": "And" | "LogicalAnd", "right": right}}:
            yield from _conjuncts(left)
            yield from _conjuncts(right)
        case _:
            yield node


class _Translator:
    """Takes the nodes of an expression in Polars' JSON."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self._schema = schema

    def condition(self, node: Any, levels: int) -> str:
        match node:
            case _ if levels == 0:
                raise _Untranslatable
            case {"BinaryExpr": {"left": left, "op": str(op), "right": right}} if op in _CONNECTIVES:
                return f"({self.condition(left, levels - 1)} {_CONNECTIVES[op]} {self.condition(right, levels - 1)})"
            case {"BinaryExpr": {"left": {"Literal": _} as left, "op": str(op), "right": right}} if op in _COMPARISONS:
                column, kind = self._column(right)
                return f"({_literal(_value(left), kind)} {_COMPARISONS[op]} {column})"
            case {"BinaryExpr": {"left": left, "op": str(op), "right": right}} if op in _COMPARISONS:
                return self._comparison(left, _COMPARISONS[op], right)
            case {"Function": {"input": [operand], "function": {"Boolean": "Not"}}}:
                return f"(NOT {self.condition(operand, levels - 1)})"
            case {"Function": {"input": [operand], "function": {"Boolean": "IsNull"}}}:
                return f"({self._column(operand)[0]} IS NULL)"
            case {"Function": {"input": [operand], "function": {"Boolean": "IsNotNull"}}}:
                return f"({self._column(operand)[0]} IS NOT NULL)"
            case {
                "Function": {"input": [operand, low, high], "function": {"Boolean": {"IsBetween": {"closed": ends}}}}
            } if ends in _BETWEEN:
                above, below = _BETWEEN[ends]
                return f"({self._comparison(operand, above, low)} AND {self._comparison(operand, below, high)})"
            case {"Function": {"input": [operand, items], "function": {"Boolean": {"IsIn": {"nulls_equal": False}}}}}:
                (column, kind), values = self._column(operand), _value(items)
                if not isinstance(values, list) or not values:
                    raise _Untranslatable
                return f"({column} IN ({', '.join(_literal(value, kind) for value in values)}))"
            case {"Function": {"input": [operand, start], "function": {"StringExpr": "StartsWith"}}}:
                column, kind = self._column(operand)
                return f"starts_with({column}, {_literal(_value(start), kind)})"
        column, kind = self._column(node)
        if kind != pl.Boolean:
            raise _Untranslatable
        return column

    def _comparison(self, operand: Any, operator: str, constant: Any) -> str:
        column, kind = self._column(operand)
        return f"({column} {operator} {_literal(_value(constant), kind)})"

    def _column(self, node: Any) -> tuple[str, object]:
        """A column or a struct's field in SQL, and its type."""
        match node:
            case {"Column": str(name)} if name in self._schema:
                return _quoted(name, '"'), self._schema[name]
            case {"Function": {"input": [parent], "function": {"StructExpr": {"FieldByName": str(name)}}}}:
                struct, kind = self._column(parent)
                if isinstance(kind, pl.Struct) and name in kind.to_schema():
                    key = _quoted(name, "'")
                    return f"{struct}[{key}]", kind.to_schema()[name]
        raise _Untranslatable


def _value(node: Any) -> object:
    """The Python value of a constant."""
    match node:
        case {"Literal": {"Scalar": _}}:
            constant = pl.select(pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")).to_series()
        case _:
            raise _Untranslatable
    kind = constant.dtype.inner if isinstance(constant.dtype, pl.List) else constant.dtype
    # Python's times have no nanoseconds, and no years before 1 or after 9999.
    if isinstance(kind, pl.Datetime) and kind.time_unit == "ns":
        raise _Untranslatable
    try:
        return constant.to_list()[0]
    except (ValueError, OverflowError, pl.exceptions.PanicException):
        raise _Untranslatable from None


def _literal(value: object, kind: object) -> str:
    """`value` in SQL, for a comparison with a column of the type `kind`."""
    match value, kind:
        case bool(), pl.Boolean():
            return str(value)
        case bool(), _:
            raise _Untranslatable
        case int(number), pl.Int32() | pl.Int64() if abs(number) < 1 << 63:
            return str(number)
        case str(text), pl.String():
            return _quoted(text, "'")
        case datetime() as time, pl.Datetime(time_unit="us", time_zone=zone) if (zone is None) == (not time.tzinfo):
            unit = "None" if zone is None else 'Some("+00:00")'
            return f"arrow_cast('{time.isoformat()}', 'Timestamp(Microsecond, {unit})')"
        case date() as day, pl.Date() if not isinstance(day, datetime):
            return f"DATE '{day.isoformat()}'"
        case (int() | Decimal()) as number, pl.Decimal(precision=int(precision), scale=int(scale)):
            units = Decimal(number).scaleb(scale, Context(prec=100))
            if units == units.to_integral_value() and abs(int(units)) < 10**precision:
                return f"CAST('{Decimal(number):f}' AS DECIMAL({precision}, {scale}))"
    raise _Untranslatable


def _quoted(text: str, quote: str) -> str:
    return quote + text.replace(quote, quote * 2) + quote
