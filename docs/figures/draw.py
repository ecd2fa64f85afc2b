"""Redraw the README's chart, and each table that follows a `<!-- table: NAME -->`, from docs/results."""

import re
from pathlib import Path

import chart
from tables import TABLES

DOCS = Path(__file__).parents[1]
PAGES = [DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
MARKED_TABLE = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")


def markdown(name: str) -> str:
    """Columns with nothing in them are left out."""
    rows = list(TABLES[name]())
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    head, *body = (" | ".join(cells) for cells in [headings, *([row[h] for h in headings] for row in rows)])
    return f"| {head} |\n{'|---' * len(headings)}|\n" + "".join(f"| {line} |\n" for line in body)


def redrawn(page: str) -> str:
    return MARKED_TABLE.sub(lambda found: found[1] + markdown(found[2]), page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(redrawn(page.read_text(encoding="utf-8")), encoding="utf-8")
    chart.draw(DOCS / "results/speed.webp")
