"""Redraw the README's chart, and each table that follows a `<!-- table: NAME -->`, from docs/results."""

import re
from collections.abc import Iterable
from pathlib import Path

import chart
from tables import TABLES, Cells

DOCS = Path(__file__).parents[1]
PAGES = [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))]
MARKED_TABLE = re.compile(r"(?P<marker><!-- table: (?P<name>\w+) -->\n)(?:\|.*\n)*")


def _markdown_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def markdown_table(name: str) -> str:
    """The table as Markdown, without the columns that are empty in every row."""
    return format_table(list(TABLES[name]()))


def format_table(rows: list[Cells]) -> str:
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [_markdown_line(headings), "|---" * len(headings) + "|\n"]
    for row in rows:
        lines.append(_markdown_line(row[heading] for heading in headings))
    return "".join(lines)


def redrawn(text: str) -> str:
    """A page's text with each of its marked tables up to date."""
    return MARKED_TABLE.sub(lambda match: match["marker"] + markdown_table(match["name"]), text)


def main() -> None:
    for page in PAGES:
        page.write_text(redrawn(page.read_text(encoding="utf-8")), encoding="utf-8")
    chart.draw(DOCS / "results/speed.webp")


if __name__ == "__main__":
    main()
