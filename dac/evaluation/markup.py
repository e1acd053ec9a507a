"""Tables as HTML and CSV, in which users' text is never markup or a formula."""

import csv
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_html_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], notes: Iterable[str] = ()
) -> str:
    def format_row(tag: str, cells: Sequence[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    lines = [format_row("th", headings), *(format_row("td", row) for row in rows)]
    paragraphs = (f"<p><small>{html.escape(note)}</small></p>" for note in notes)
    # The classes keep a notebook's MathJax from reading text between dollar signs.
    opening = '<div class="tex2jax_ignore mathjax_ignore"><table>'
    return "\n".join([opening, *lines, "</table>", *paragraphs, "</div>"])


def encode_csv(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    def escape_formula(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
        return f"'{cell}" if is_formula else cell

    csv.writer(buffer := io.StringIO()).writerows(map(escape_formula, r) for r in (headings, *rows))
    text = buffer.getvalue()
    # Without a byte order mark, Excel reads UTF-8 in a legacy encoding.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "replace")
