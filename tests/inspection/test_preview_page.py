import base64
import io
import json
import os
import re
import shutil
import subprocess
import wave
from html import unescape
from html.parser import HTMLParser

import numpy as np
import pytest
from faulty_http import serve
from PIL import Image

import shardline as sl
from shardline.cli import main

MARKUP = '</p><script>document.title="ran"</script><img src=x onerror="document.title=1">'
COLOURS = [(200, 30, 90), (10, 220, 40), (60, 70, 250)]
TAGS = {"html", "head", "meta", "title", "style", "body", "h1", "h2", "details", "summary", "pre", "main", "article"}
TAGS |= {"small", "dl", "dt", "dd", "p", "img", "audio"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown")
    tone = np.sin(np.arange(4000, dtype=np.float32) / 5)[None] / 2
    with sl.ShardWriter(str(folder / "s-%d.tar")) as writer:
        for n, colour in enumerate(COLOURS):
            sample = {"__key__": f"<b>{n}", "png": np.full((20, 30, 3), colour, np.uint8), "wav": (tone, 8000)}
            sample |= {"txt": f"caption {n} 猫 \x1b[2J\u202e{MARKUP}", "json": {"a": MARKUP}, "cls": n}
            writer.write(sample | {"svg": f"<svg>{MARKUP}</svg>".encode(), "html": MARKUP.encode(), "jpg": b"cut"})
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.media = set(), "", {"img": [], "audio": []}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag in self.media:
            self.media[tag].append(io.BytesIO(base64.b64decode(dict(attributes)["src"].partition("base64,")[2])))

    def handle_data(self, data):
        self.text += data

    def colours(self):
        return np.array([Image.open(file).getpixel((2, 2)) for file in self.media["img"]])


def test_samples_are_shown_and_data_stays_text(folder, tmp_path, capsys):
    out = tmp_path / "page.html"
    assert main(["preview", str(folder), "-o", str(out)]) == 0
    assert "Wrote 3 samples" in capsys.readouterr().out
    page = Page(out)
    assert page.tags <= TAGS
    assert (page.colours() == COLOURS).all()
    assert [wave.Wave_read(file).getnframes() for file in page.media["audio"]] == [4000] * 3
    assert f"caption 2 猫 \\x1b[2J\\u202e{MARKUP}" in page.text
    assert "<b>1" in page.text and f"<svg>{MARKUP}" in page.text and "not a readable image" in page.text
    assert main(["preview", str(folder), "-o", str(out), "-n", "1"]) == 2
    assert main(["preview", str(folder), "-o", str(out), "-n", "1", "--overwrite"]) == 0
    assert len(Page(out).media["img"]) == 1


@pytest.mark.parametrize("shape", [[], [{"to_tuple": ["png", "wav", "cls"]}]])
def test_a_config_s_normalised_batches_are_taken_apart(folder, tmp_path, shape):
    finish = {"to_device": "cuda", "normalize": "imagenet", "dtype": "bfloat16"}
    stages = [{"decode": {"png": {"image.center_crop": 8}}}, *shape, {"batched": 2}, {"parallel": 2}, finish]
    config = {"shards": "s-0.tar", "fields": ["png", "wav", "cls"], "stages": stages}
    (path := folder / "config.json").write_text(json.dumps(config))
    assert sl.tools.preview(path, tmp_path / "page.html").samples == 3
    page = Page(tmp_path / "page.html")
    assert np.abs(page.colours() - COLOURS).max() <= 1
    assert "bfloat16 3 × 8 × 8, normalisation undone" in page.text
    assert len(page.media["audio"]) == 3


def test_a_map_s_own_normalisation_is_stretched(folder, tmp_path):
    pipeline = sl.shards(folder, fields=["png"]).decode().map_dict(png=lambda image: image / 50 - 2)
    sl.tools.preview(pipeline, out := tmp_path / "page.html", count=1)
    assert Page(out).colours().tolist() == [[255, 0, 90]]
    assert "stretched from -1.4 to 2" in Page(out).text


PROBE = """<iframe src="page.html" width="1000"></iframe><pre></pre><script>
onload = async () => {
  const page = frames[0].document, all = name => [...page.querySelectorAll(name)];
  page.body.append(Object.assign(page.createElement("script"), {text: "document.title = 'ran'"}));
  for (let n = 0; n < 500 && all("audio").some(sound => !sound.readyState); n++) await fetch("probe.html");
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title, widths: all("img").map(image => image.naturalWidth),
    seconds: all("audio").map(sound => sound.duration), layout: frames[0].getComputedStyle(all("main")[0]).display,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth, text: page.body.innerText});
};</script>"""


@pytest.mark.slow
def test_the_page_in_a_real_browser(folder, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    sl.tools.preview(folder, tmp_path / "page.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=20000 --dump-dom"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    asked = set()
    with serve(tmp_path, intercept=lambda handler: asked.add(handler.path)) as server:
        dom = subprocess.run([*command, f"{server.url}/probe.html"], capture_output=True, text=True, check=True).stdout
    seen = json.loads(unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert MARKUP in seen.pop("text")
    expected = {"widths": [30] * 3, "seconds": [0.5] * 3, "layout": "grid", "overflows": False}
    assert seen == {"title": "shardline: 3 samples", **expected}
    assert asked <= {"/probe.html", "/page.html", "/favicon.ico"}
