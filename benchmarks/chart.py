"""Draw the headline bar chart: `python -m benchmarks.chart [RESULTS] [--out FILE] [--table NAME]`."""

from __future__ import annotations

import argparse
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.harness.environments import HOME
from benchmarks.harness.results import figure, load

LABELS = {
    "shardline-indexed": "shardline, indexed",
    "webdataset": "WebDataset, Pillow",
    "webdataset-torchvision": "WebDataset, torchvision",
    "dali": "NVIDIA DALI, CPU",
    "spdl": "SPDL",
    "litdata": "LitData",
    "mosaic": "MosaicML Streaming",
    "energon": "Megatron-Energon",
}
WIDTH, LEFT, LONGEST, TOP, ROW = 760, 190, 440, 68, 30


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(content)}</text>'


def draw(table: dict[str, Any]) -> str:
    """One race as SVG: the loaders that ran, fastest first, each with its median and its range."""
    lines = [line for line in table["lines"] if line["values"] and CONTENDERS[line["name"]].role != "limit"]
    if not lines:
        raise ValueError(f"No loader has a figure in the table {table['name']!r}.")
    lines.sort(key=lambda line: -line["median"])
    scale = LONGEST / max(value for line in lines for value in line["values"])
    conditions, height = table["conditions"], TOP + ROW * len(lines) + 14
    caption = "{}, median and range of {rounds}, on {cores} cores of {cpu}".format(table["unit"], **conditions)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="#1f2328">',
        f"<title>{escape(table['title'])}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        _text(16, 28, table["title"], 'font-size="16" font-weight="bold"'),
        _text(16, 48, caption, 'font-size="12" fill="#59636e"'),
    ]
    for row, line in enumerate(lines):
        y, ours = TOP + row * ROW, CONTENDERS[line["name"]].role == "ours"
        low, high = (LEFT + edge(line["values"]) * scale for edge in (min, max))
        weight, colour = ('font-weight="bold"', "#0969da") if ours else ("", "#afb8c1")
        ratio = f" ({line['ratio']:.1f}×)" if line["ratio"] else ""
        parts += [
            _text(LEFT - 10, y + 16, LABELS.get(line["name"], line["name"]), f'text-anchor="end" {weight}'),
            f'<rect x="{LEFT}" y="{y}" width="{line["median"] * scale:.1f}" height="22" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y + 11}H{high:.1f}" stroke="#1f2328"/>',
            _text(high + 8, y + 16, figure(line["median"]) + ratio, weight),
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description="Draw a race as a bar chart.")
    parser.add_argument("results", nargs="?", type=Path, default=HOME / "results.json")
    parser.add_argument("--table", default="train", help="the race to draw (default train)")
    parser.add_argument("--out", type=Path, default=HOME / "chart.svg")
    args = parser.parse_args()
    tables = load(args.results) if args.results.exists() else {}
    if args.table not in tables:
        parser.error(f"{args.results} has no table {args.table!r}. Run python -m benchmarks first.")
    if tables[args.table]["conditions"]["quick"]:
        parser.error("Those figures come from --quick, so they mean nothing.")
    args.out.write_text(draw(tables[args.table]), encoding="utf-8")
    print(args.out)


if __name__ == "__main__":
    main()
