"""Reading the benchmark's JSON files. A run is named by its file in docs/results, without the suffix."""

import json
import re
from pathlib import Path
from statistics import median
from typing import Any

FOLDER = Path(__file__).parents[1] / "results"
Row = dict[str, Any]

QWEN = "Qwen-Image"
GLM = "GLM-Image"
BAGEL = "Bagel"
# These give the model's name in the docs for each run of the `model` command.
FAMILY_RUNS = {"qwen": QWEN, "glm": GLM, "bagel": BAGEL}
MODEL_NAMES = FAMILY_RUNS | {
    "qwen-edit": "Qwen-Image-Edit-2511",
    "qwen-10": f"{QWEN} within 10 GiB",
    "qwen21": f"{QWEN} 2.1",
    "glm-edit": f"{GLM}, editing",
    "bagel-512": BAGEL,
    "bagel-edit": f"{BAGEL}, editing",
}


def _read(run: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{run}.json").read_text())


def read_tables(run: str) -> dict[str, list[Row]]:
    return _read(run)["tables"]


def device_label(run: str) -> str:
    """Such as "H100". A CPU is described by its architecture and its threads."""
    device = _read(run)["device"]
    return "CPU" if device.endswith("threads") else re.sub(r"^NVIDIA | \d+GB.*|,.*", "", device)


def find_runs(pattern: str) -> list[str]:
    return sorted(path.stem for path in FOLDER.glob(f"{pattern}.json"))


def find_title(run: str, prefix: str | tuple[str, ...]) -> str:
    (title,) = [title for title in read_tables(run) if title.startswith(prefix)]
    return title


def read_rows(run: str, title_prefix: str) -> list[Row]:
    return read_tables(run)[find_title(run, title_prefix)]


def median_requests(run: str) -> dict[str, Row]:
    """For each size, the median of each column over its requests, and their number of steps."""
    title = find_title(run, ("Guided", "Unguided"))
    requests = read_rows(run, title)
    (num_steps,) = re.findall(r"(\d+) steps", title)
    columns = [column for column in requests[0] if column != "size"]
    medians = {}
    for size in dict.fromkeys(request["size"] for request in requests):
        at_size = [request for request in requests if request["size"] == size]
        medians[size] = {column: median(request[column] for request in at_size) for column in columns}
        medians[size]["steps"] = int(num_steps)
    return medians


def mode_row(run: str, quantization: str, memory_limit_gib: float | None = None) -> Row:
    for row in read_rows(run, "Other modes"):
        if row["quantization"] == quantization and row["memory_limit_gib"] == memory_limit_gib:
            return row
    raise LookupError(f"{run}.json has no row for {quantization} with the memory limit {memory_limit_gib}")


def percent_label(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def size_label(size: str) -> str:
    width, height = size.split("x")
    return f"{width}²" if width == height else size
