"""Lays rows out in columns for a terminal."""

from collections.abc import Container, Sequence


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], figures: Container[str]) -> str:
    """The columns named in `figures` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(
        f"{{:{'>' if heading in figures else '<'}{width}}}"
        for heading, width in zip(headings, widths, strict=True)
    )
    return "\n".join(line.format(*row).rstrip() for row in cells)


def printable(text: str) -> str:
    """Names come from workers and files, and must not be able to steer the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]
