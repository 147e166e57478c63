"""Tables as plain text, for a terminal."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text

from probe_monitor.files.terminal import printable


def text_table(rows: Sequence[Iterable[str]], justify: JustifyMethod = "left", width: int = 1000) -> str:
    """Indented columns. Cells are never read as markup, and those after a row's first wrap to fit `width`."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    columns = [Column(justify=justify, overflow="fold") for _ in cells[0][1:]]
    table = Table(Column(no_wrap=True), *columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in cells:
        table.add_row(*row)
    output = io.StringIO()
    console = Console(file=output, width=width, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
