"""Aligned tables for a terminal."""


def format_table(rows: list[list[str]], text_column_count: int = 1) -> str:
    """Left-align the first `text_column_count` columns and right-align the others. Control characters are escaped."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < text_column_count else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats, strict=True)).rstrip() for row in rows)
