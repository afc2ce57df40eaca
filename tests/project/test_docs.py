"""Every Python block of the manual, and every example in a docstring, runs."""

import doctest
import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from shardsets import jpeg

import shardline as sl

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = {"pipeline": "shardline", "stages": "shardline.stages", "sources": "shardline.sources"}
MODULES = sorted(
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__")
    for folder, package in PACKAGES.items()
    for path in (ROOT / folder).rglob("*.py")
    if ">>> " in path.read_text()
)

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def blocks(page):
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(1)) + match[1]
        for match in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with sl.ShardWriter(f"{folder}/train-%04d.tar", max_count=64) as writer:
        for n in range(256):
            fields = {"jpg": jpeg(n), "cls": n % 10, "txt": f"a picture of {n % 10}", "json": json.dumps({"id": n})}
            writer.write({"__key__": f"{n:06d}", **fields})
    return folder


@pytest.fixture(autouse=True)
def in_a_folder_with_data(data, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "data")
    monkeypatch.chdir(tmp_path)


def with_its_needs(page):
    needs_more = re.search("^import (timm|open_clip)", "".join(blocks(page)), re.MULTILINE)
    return pytest.param(page, id=page.name, marks=[pytest.mark.trainers] if needs_more else [])


# These two start from photos, and test_first_steps.py runs them.
FROM_PHOTOS = {"README.md", "tutorial.md"}


@pytest.mark.parametrize("page", [with_its_needs(p) for p in PAGES if blocks(p) and p.name not in FROM_PHOTOS])
def test_the_code_on_a_page_runs(page):
    if "install()" in "".join(blocks(page)):  # It changes what `import webdataset` means, for good.
        subprocess.run([sys.executable, "-c", "\n".join(blocks(page))], check=True)
        return
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    for value in names.values():
        if isinstance(value, sl.Pipeline):
            value.close()


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_in_docstrings_run(module):
    result = doctest.testmod(importlib.import_module(module), extraglobs={"sl": sl}, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_reference_matches_the_docstrings():
    spec = importlib.util.spec_from_file_location("make_reference", ROOT / "docs/make_reference.py")
    maker = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(maker)
    assert maker.render() == (ROOT / "docs/reference.md").read_text(), "Run: make reference"
