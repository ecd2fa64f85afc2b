"""The README's chart: our time beside the peers' and the floor."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from results import BAGEL, GLM, QWEN, mode, rows, size_label

OURS, IN_FP8 = "omni_rt", "omni_rt, fp8-all (lossy)"
COLOURS = {OURS: "#1f5fbf", IN_FP8: "#8db4ea"}
PEER_COLOUR = "#b4b4b4"


class Panel(NamedTuple):
    title: str
    floor: float
    bars: dict[str, float]  # in ms, like the floor


def panels() -> Iterator[Panel]:
    peers = {
        "diffusers": "eager_ms",
        "diffusers, compiled": "compiled_ms",
        "compiled and repaired": "repaired_ms",
    }
    for run, name, size in (
        ("qwen", QWEN, "1024x1024"),
        ("qwen", QWEN, "512x512"),
        ("glm", GLM, "1024x1024"),
    ):
        (row,) = (row for row in rows(run, "A guided step") if row["size"] == size)
        bars = {label: row[key] for label, key in peers.items() if key in row} | {OURS: row["ours_ms"]}
        if (fp8 := mode(run, "fp8-all"))["size"] == size:
            bars[IN_FP8] = fp8["step_ms"]
        yield Panel(f"{name}: a guided step at {size_label(size)}", row["floor_ms"], bars)
    (row,) = rows("glm", "A token")
    bars = {
        "transformers": row["transformers_ms"],
        OURS: row["ours_ms"],
        IN_FP8: mode("glm", "fp8-all")["token_ms"],
    }
    yield Panel(f"{GLM}: a token of the prior", row["floor_ms"], bars)
    (row,) = rows("bagel", "Pictures against")
    passes = row["denoise_s"] / row["ours_ms_a_pass"]  # in thousands
    bars = {"plain torch": row["plain_ms_a_pass"], OURS: row["ours_ms_a_pass"]}
    bars[IN_FP8] = mode("bagel", "fp8-all")["denoise_s"] / passes
    yield Panel(
        f"{BAGEL}: a branch of a step at {size_label(row['size'])}", row["denoise_floor_s"] / passes, bars
    )
    (row,) = rows("bagel", "A token")
    yield Panel(
        f"{BAGEL}: a token of text", row["floor_ms"], {"plain torch": row["plain_ms"], OURS: row["ours_ms"]}
    )


def draw(picture: Path) -> None:
    drawn = list(panels())
    heights = [max(len(panel.bars) for panel in pair) for pair in zip(drawn[::2], drawn[1::2], strict=True)]
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.suptitle(
        "Milliseconds on one H100; shorter is better. Dashed: the floor in bfloat16.\n", fontsize=11
    )
    grid = figure.subplots(len(heights), 2, height_ratios=heights, gridspec_kw={"hspace": 0.12})
    for index, (axes, (title, floor, bars)) in enumerate(zip(grid.flat, drawn, strict=True)):
        colours = [COLOURS.get(label, PEER_COLOUR) for label in bars]
        axes.barh(list(bars), list(bars.values()), color=colours)
        for place, time in enumerate(bars.values()):
            label = f"  {time:.{int(time < 10)}f}"
            axes.text(max(time, floor), place, label, va="center", fontsize=9)
        axes.vlines(floor, -0.5, len(bars) - 0.5, color="black", linestyle="--", linewidth=1)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.12 * max(bars.values())), ylim=(heights[index // 2] - 0.5, -0.5), xticks=[])
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.savefig(picture, dpi=130, pil_kwargs={"lossless": True})
