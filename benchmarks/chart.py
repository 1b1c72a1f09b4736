"""Draws the README's chart from the figures that the benchmarks wrote: cpu.json, gpu.json and build.json.

What is drawn is kept in a JSON file beside the chart, so that a panel outlives a run that did not measure it.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "#1f6feb"
COLOURS = {"Pinion": OURS, "llama.cpp": "#6e7781"}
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
    """Each workload and width has its own scale, on which llama.cpp is 1. The whiskers span the runs."""
    rows = {
        f"{name.removeprefix('cpu-')}, {width} and {row['llama.cpp type']}": row
        for name, widths in report["workloads"].items()
        for width, row in widths.items()
    }
    for offset, (program, colour) in enumerate(COLOURS.items()):
        for place, row in enumerate(rows.values()):
            rates, unit = row["rates"][program], row["rates"]["llama.cpp"]["median"]
            low, median, high = (rates[key] / unit for key in ("lowest", "median", "highest"))
            y, label = place + 0.42 * (offset - 0.5), f"{rates['median']:,.0f}"
            if program == "Pinion":
                label += f"  ({row['ratios']['llama.cpp']['median']:.2f}x)"
            axes.barh(y, median, 0.4, color=colour, label=None if place else program)
            axes.plot([low, high], [y, y], color="black", linewidth=0.8)
            axes.annotate(label, (high, y), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.legend(loc="upper left", bbox_to_anchor=(0, 0), ncols=2, frameon=False, columnspacing=1, handlelength=1)
    model = report["model"].rpartition("/")[2]
    axes.set_title(f"CPU: tokens a second\n{model}, {report['threads']} threads\n{report['processor']}")


def draw_gpu(axes: Axes, rates: Any) -> None:
    _bars(axes, rates, lambda rate: f"{rate:,.0f}")
    axes.set_title("GPU: tokens a second\nlogarithmic scale")


def draw_build(axes: Axes, times: Any) -> None:
    _bars(axes, times, lambda seconds: f"{seconds:.{int(seconds < 10)}f} s")
    axes.set_title("Building the wheel\nlogarithmic scale")


def _bars(axes: Axes, values: Mapping[str, float], label: Callable[[float], str]) -> None:
    bars = axes.barh(list(values), list(values.values()), 0.6, color=OURS, log=True)
    axes.bar_label(bars, [label(value) for value in values.values()], padding=4)
    axes.set_xlim(min(values.values()) / 4, max(values.values()) * 8)


def cpu_figures(report: Any) -> Any:
    if report["format_version"] != 2:
        raise SystemExit("error: cpu.json is from before widths were compared. Run `nox -s bench -- cpu` again.")
    return {key: report[key] for key in ("model", "processor", "threads", "workloads", "quality")}


def gpu_figures(reports: Any) -> Any:
    return {
        f"{model} {name.removeprefix('gpu-')}": row["median"]
        for model, report in reports.items()
        for name, row in report["workloads"].items()
    }


class Panel(NamedTuple):
    figures: Callable[[Any], Any]
    draw: Callable[[Axes, Any], None]
    width: float


PANELS = {
    "cpu": Panel(cpu_figures, draw_cpu, 1.7),
    "gpu": Panel(gpu_figures, draw_gpu, 1.0),
    "build": Panel(itemgetter("seconds"), draw_build, 1.0),
}


def update(folder: Path, store: Path) -> dict[str, Any]:
    """The stored figures, with those that `folder` has in their place."""
    figures: dict[str, Any] = json.loads(store.read_text()) if store.is_file() else {}
    for name, panel in PANELS.items():
        if (report := folder / f"{name}.json").is_file():
            figures[name] = panel.figures(json.loads(report.read_text(), parse_float=lambda x: round(float(x), 3)))
    if not figures:
        raise SystemExit(f"error: {folder} holds no figures. Run `nox -s bench` first.")
    store.write_text(json.dumps(figures, indent=1) + "\n")
    return figures


def draw(figures: Mapping[str, Any], target: Path) -> None:
    present = {name: panel for name, panel in PANELS.items() if name in figures}
    widths = [panel.width for panel in present.values()]
    with rc_context(STYLE):
        figure = Figure((3 * sum(widths), 5.2), layout="constrained")
        (row,) = figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)
        for axes, (name, panel) in zip(row, present.items(), strict=True):
            panel.draw(axes, figures[name])
            axes.invert_yaxis()
            axes.margins(x=0.25)
            axes.xaxis.set_visible(False)
        figure.savefig(target, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the new figures are")
    parser.add_argument("target", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    draw(update(args.folder, args.target.with_suffix(".json")), args.target)


if __name__ == "__main__":
    main()
