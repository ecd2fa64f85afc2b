"""Reading the benchmark's JSON."""

import json
from pathlib import Path
from statistics import median
from typing import Any

FOLDER = Path(__file__).parents[1] / "results"
Row = dict[str, Any]

# The runs of `model`, by the name of each one's file.
QWEN, GLM, BAGEL = "Qwen-Image", "GLM-Image", "Bagel"
FAMILIES = {"qwen": QWEN, "glm": GLM, "bagel": BAGEL}
NAMES = FAMILIES | {
    "qwen-edit": "Qwen-Image-Edit-2511",
    "qwen-10": f"{QWEN} within 10 GiB",
    "glm-edit": f"{GLM}, editing",
    "bagel-512": BAGEL,
    "bagel-edit": f"{BAGEL}, editing",
}


def _tables(run: str) -> dict[str, list[Row]]:
    return json.loads((FOLDER / f"{run}.json").read_text())["tables"]


def runs(pattern: str) -> list[str]:
    return sorted(path.stem for path in FOLDER.glob(f"{pattern}.json"))


def title(run: str, start: str) -> str:
    (found,) = (name for name in _tables(run) if name.startswith(start))
    return found


def rows(run: str, start: str) -> list[Row]:
    """Of the table whose title starts so."""
    return _tables(run)[title(run, start)]


def requests(run: str) -> dict[str, Row]:
    """The median request at each size, with its number of steps."""
    timed, steps = rows(run, "Guided"), int(title(run, "Guided").partition(" steps")[0].split()[-1])
    return {
        size: {
            key: median(row[key] for row in timed if row["size"] == size)
            for key in timed[0].keys() - {"size"}
        }
        | {"steps": steps}
        for size in dict.fromkeys(row["size"] for row in timed)
    }


def mode(run: str, quantization: str) -> Row:
    """With no memory limit."""
    others = rows(run, "Other modes")
    return next(row for row in others if row["quantization"] == quantization and not row["memory_limit_gib"])


def size_label(size: str) -> str:
    width, height = size.split("x")
    return f"{width}²" if width == height else size
