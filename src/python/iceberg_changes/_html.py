"""The first rows as a table, for a notebook."""

import json
from html import escape

from . import _native

_MOST_CHARACTERS = 200


def table(rows: _native.Rows, caption: str | None, most_rows: int) -> str | None:
    """`None` for rows that must not be read unasked, such as a live query's."""
    lines = rows.preview(most_rows + 1)
    if lines is None:
        return None
    found, names = [json.loads(line) for line in lines.splitlines()], rows.column_names
    header = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(_cell(row.get(name)) for name in names)}</tr>" for row in found[:most_rows])
    count = f"The first {most_rows} rows" if len(found) > most_rows else f"{len(found)} row{'s' * (len(found) != 1)}"
    above = "" if caption is None else f"<p><code>{escape(caption)}</code></p>"
    # Without these classes, a notebook takes the text between two dollar signs for a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{above}<table class="dataframe">'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table><p><small>{count}</small></p></div>"
    )


def _cell(value: object) -> str:
    if value is None:
        return "<td><i>NULL</i></td>"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"<td>{escape(text[:_MOST_CHARACTERS])}{'…' * (len(text) > _MOST_CHARACTERS)}</td>"
