"""Results, on standard output."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

JSON_SCHEMA = 1
_PIPED_WIDTH = 1000


def print_json(fields: Mapping[str, object]) -> None:
    """Versions, paths and the like come out as text."""
    print(json.dumps({"schema": JSON_SCHEMA, **fields}, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text. They fold on a narrow terminal, and are never cut."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    Console(width=width, markup=False, highlight=False, emoji=False).print(table)
