"""The page as headless Chromium lays it out."""

import json
import os
import re
import shutil
import subprocess
from html import escape, unescape

import pytest

from coopkit.report import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
NAMES = ['<script>document.title = "ran"</script>', '"><img src=x> & {{ 7 * 7 }}', "</style>猫 $x^2$", "long" * 29]

# The report allows no scripts, so a page around it does the looking.
INSPECT = """
onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const open = () => all(".panel").filter(panel => panel.offsetHeight).map(panel => panel.dataset.run);
    all("section").forEach(section => section.style.contentVisibility = "visible");
    const first = open();
    all("label")[1].click();
    return {
      tabs: [first, open()],
      scripts: all("script").length,
      outside: all("[src], [href]").map(e => e.getAttribute("src") ?? e.getAttribute("href"))
        .filter(address => !/^(data:image|#)/.test(address)),
      images: [...new Set(all("img").map(image => image.naturalWidth))],
      files: [...new Set(all(".gone small").map(name => name.textContent))],
      names: all(".classes")[0].innerText,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      cell: Math.min(...all(".matrix td").map(cell => cell.offsetWidth).filter(Boolean)),
      curve: all("polyline")[0].getBoundingClientRect().width,
    };
  });
  document.body.textContent = JSON.stringify(seen);
};
"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_in_a_wide_and_a_narrow_window(write_run, large_run, picture, tmp_path):
    rows = [(picture if n % 2 else '/gone/"><b>.jpg', n, (n + 1) % 4, 0.9) for n in range(4)]
    runs = [write_run(tmp_path / name, NAMES, rows, name, images="other") for name in ("<i>One", "Two")]
    page = write_report([*runs, large_run], tmp_path / "report.html").path.read_text("utf-8")
    frames = "".join(f'<iframe width="{width}" srcdoc="{escape(page)}"></iframe>' for width in (1280, 390))
    outer = tmp_path / "outer.html"
    outer.write_text(f'<meta charset="utf-8"><script>{INSPECT}</script><body>{frames}', "utf-8")

    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", outer.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=600).stdout
    wide, narrow = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    for seen in (wide, narrow):
        assert seen["tabs"] == [["<i>One", "GPE"], ["Two", "GPE"]]
        assert (seen["scripts"], seen["outside"], seen["images"]) == (0, [], [160])
        assert seen["files"] == ['gone/"><b>.jpg']
        assert all(name in seen["names"] for name in NAMES)
        assert seen["overflow"] == 0
        assert seen["cell"] >= 24 and seen["curve"] > 100
