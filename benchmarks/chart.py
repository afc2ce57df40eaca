"""Draw the headline bar chart: `python -m benchmarks.chart [RESULTS] [--out FILE] [--table NAME,..]`."""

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
    "albumentations": "Albumentations",
    "spdl": "SPDL",
    "litdata": "LitData",
    "mosaic": "MosaicML Streaming",
    "energon": "Megatron-Energon",
}
WIDTH, LEFT, LONGEST, TOP, ROW = 760, 190, 440, 56, 22
HEADLINE = "train,clip,deit,dino"


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(content)}</text>'


def _panel(table: dict[str, Any], top: int) -> tuple[list[str], int]:
    """One race's shapes, and where they end: the loaders that ran, fastest first, each with its median and range."""
    lines = [line for line in table["lines"] if line["values"] and CONTENDERS[line["name"]].role != "limit"]
    if not lines:
        raise ValueError(f"No loader has a figure in the table {table['name']!r}.")
    lines.sort(key=lambda line: -line["median"])
    scale = LONGEST / max(value for line in lines for value in line["values"])
    caption = "{}, median and range of {rounds}, on {cores} cores of {cpu}".format(table["unit"], **table["conditions"])
    parts = [
        _text(16, top + 26, table["title"], 'font-size="15" font-weight="bold"'),
        _text(16, top + 44, caption, 'font-size="12" fill="#59636e"'),
    ]
    for row, line in enumerate(lines):
        y, ours = top + TOP + row * ROW, CONTENDERS[line["name"]].role == "ours"
        low, high = (LEFT + edge(line["values"]) * scale for edge in (min, max))
        weight, colour = ('font-weight="bold"', "#0969da") if ours else ("", "#afb8c1")
        ratio = f" ({line['ratio']:.1f}×)" if line["ratio"] else ""
        parts += [
            _text(LEFT - 10, y + 13, LABELS.get(line["name"], line["name"]), f'text-anchor="end" {weight}'),
            f'<rect x="{LEFT}" y="{y}" width="{line["median"] * scale:.1f}" height="16" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#1f2328"/>',
            _text(high + 8, y + 13, figure(line["median"]) + ratio, weight),
        ]
    return parts, top + TOP + ROW * len(lines)


def draw(*tables: dict[str, Any]) -> str:
    """Races as SVG, one below the other, each at its own scale."""
    parts, height = [], 0
    for table in tables:
        panel, height = _panel(table, height)
        parts += panel
    height += 12
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{escape('; '.join(table['title'] for table in tables))}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description="Draw races as a bar chart.")
    parser.add_argument("results", nargs="?", type=Path, default=HOME / "results.json")
    parser.add_argument("--table", default=HEADLINE, help=f"the races to draw (default {HEADLINE})")
    parser.add_argument("--out", type=Path, default=HOME / "chart.svg")
    args = parser.parse_args()
    tables = load(args.results) if args.results.exists() else {}
    for name in (names := args.table.split(",")):
        if name not in tables:
            parser.error(f"{args.results} has no table {name!r}. Run python -m benchmarks first.")
        if tables[name]["conditions"]["quick"]:
            parser.error("Those figures come from --quick, so they mean nothing.")
    args.out.write_text(draw(*map(tables.get, names)), encoding="utf-8")
    print(args.out)


if __name__ == "__main__":
    main()
