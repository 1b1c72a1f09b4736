"""Draws the README's chart from the figures that the benchmarks wrote: cpu.json, gpu.json and build.json."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "#1f6feb"
COLOURS = {"Pinion": OURS, "llama.cpp": "#6e7781", "transformers": "#c4cbd3"}
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom")},
    "ytick.left": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pinion",  # The same figures give the same file.
}


def draw_cpu(axes: Axes, report: Any) -> None:
    """Each workload has its own scale, on which llama.cpp is 1. The whiskers span the runs."""
    rows = report["workloads"]
    for offset, (program, colour) in enumerate(COLOURS.items(), -1):
        for place, row in enumerate(rows.values()):
            rates, unit = row["rates"][program], row["rates"]["llama.cpp"]["median"]
            low, median, high = (rates[key] / unit for key in ("lowest", "median", "highest"))
            y, label = place + 0.27 * offset, f"{rates['median']:,.0f}"
            if program == "Pinion":
                label += f"  ({row['ratios']['llama.cpp']['median']:.2f}x)"
            axes.barh(y, median, 0.25, color=colour, label=None if place else program)
            axes.plot([low, high], [y, y], color="black", linewidth=0.8)
            axes.annotate(label, (high, y), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [name.removeprefix("cpu-") for name in rows])
    axes.legend(loc="upper left", bbox_to_anchor=(0, 0), ncols=3, frameon=False, columnspacing=1, handlelength=1)
    model = report["model"].rpartition("/")[2]
    axes.set_title(f"CPU: tokens a second\n{model}, {report['processor']}, {report['threads']} threads")


def draw_gpu(axes: Axes, reports: Any) -> None:
    rates = {
        f"{model} {name.removeprefix('gpu-')}": row["median"]
        for model, report in reports.items()
        for name, row in report["workloads"].items()
    }
    _bars(axes, rates, lambda rate: f"{rate:,.0f}")
    axes.set_title("GPU: tokens a second\nlogarithmic scale")


def draw_build(axes: Axes, report: Any) -> None:
    _bars(axes, report["seconds"], lambda seconds: f"{seconds:.{int(seconds < 10)}f} s")
    axes.set_title("Building the wheel\nlogarithmic scale")


def _bars(axes: Axes, values: Mapping[str, float], label: Callable[[float], str]) -> None:
    bars = axes.barh(list(values), list(values.values()), 0.6, color=OURS, log=True)
    axes.bar_label(bars, [label(value) for value in values.values()], padding=4)
    axes.set_xlim(min(values.values()) / 4, max(values.values()) * 8)


PANELS = {"cpu.json": (draw_cpu, 1.7), "gpu.json": (draw_gpu, 1.0), "build.json": (draw_build, 1.0)}


def draw(folder: Path, target: Path) -> None:
    present = {name: panel for name, panel in PANELS.items() if (folder / name).is_file()}
    if not present:
        raise SystemExit(f"error: {folder} holds none of {', '.join(PANELS)}. Run `nox -s bench` first.")
    widths = [width for _, width in present.values()]
    with rc_context(STYLE):
        figure = Figure((3 * sum(widths), 3.3), layout="constrained")
        (row,) = figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)
        for axes, (name, (draw_panel, _)) in zip(row, present.items(), strict=True):
            draw_panel(axes, json.loads((folder / name).read_text()))
            axes.invert_yaxis()
            axes.margins(x=0.25)
            axes.xaxis.set_visible(False)
        figure.savefig(target, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the figures are; a missing file leaves its panel out")
    parser.add_argument("target", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    draw(args.folder, args.target)


if __name__ == "__main__":
    main()
