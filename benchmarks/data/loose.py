"""A dataset's photos as loose files."""

from __future__ import annotations

from pathlib import Path

from benchmarks.data.dataset import Dataset

TREE, LISTING = "photos", "list.csv"


def convert(dataset: Dataset, folder: Path) -> None:
    """Write a tree and its listing. Each photo is a class of its own, so that its label shows that it came once."""
    rows = ["path,label"]
    for number, sample in enumerate(dataset.samples()):
        path = f"{TREE}/{number:08}/photo.jpg"
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_bytes(sample["jpg"])
        rows.append(f"{path},{number}")
    (folder / LISTING).write_text("\n".join(rows) + "\n")
