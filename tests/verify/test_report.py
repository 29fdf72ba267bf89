"""The page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from codemods.verify import page
from codemods.verify.result import Excerpt, Result
from tests.verify.projects import edited, single

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)></pre>$style"

# The report forbids scripts, so a page beside it frames it and does the measuring.
VIEWER = """
<iframe src="report.html" width="1100" height="800"></iframe><iframe src="report.html" width="380"></iframe>
<pre id="facts"></pre>
<script>
onload = () => {
  const [wide, narrow] = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
  const all = selector => [...wide.querySelectorAll(selector)];
  document.getElementById("facts").textContent = JSON.stringify({
    heading: wide.querySelector("h1").innerText,
    colour: getComputedStyle(wide.querySelector("h1")).color,
    lines: all("polyline").map(line => [line.parentNode.classList[0], line.points.length, line.getBBox().width > 200]),
    failing: all("td.bad").map(cell => cell.parentNode.firstChild.innerText),
    rows: all("tbody th").map(cell => cell.innerText),
    added: all(".diff .added").map(line => line.innerText),
    foreign: all("img, script, link, iframe").length + wide.defaultView.performance.getEntriesByType("resource").length,
    overflow: [wide, narrow].map(frame => frame.documentElement.scrollWidth - frame.documentElement.clientWidth),
  });
};
</script>
"""


def in_browser(folder, report):
    (folder / "report.html").write_text(report, encoding="utf-8")
    (folder / "viewer.html").write_text(VIEWER)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "allow-file-access-from-files", "dump-dom"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={folder / 'profile'}"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), (folder / "viewer.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout
    return json.loads(html.unescape(re.search(r'<pre id="facts">(.*?)</pre>', dom)[1]))


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_shows_the_curves_the_errors_and_the_diff(prove, tmp_path):
    old, new = single()
    named = f"model.register_parameter({MARKUP!r}, nn.Parameter(torch.ones(1)))\noptimizer = "
    old["train.py"] = edited(old["train.py"], "optimizer = ", named)
    wrong = f"    model[0].bias.grad *= 1 + (step == 2)  # {MARKUP}"
    new["train.py"] = edited(old["train.py"], "    optimizer.step()", f"{wrong}\n    optimizer.step()")
    facts = in_browser(tmp_path, page.render(prove(old, new, command=["train.py", MARKUP])))
    assert facts["heading"] == "Different"
    assert facts["colour"] == "rgb(198, 42, 47)"
    assert facts["lines"] == [[name, 3, True] for name in ["original", "rewrite", "loss", "gradients", "weights"]]
    assert facts["failing"] == ["0.bias", "0.bias"]
    assert facts["rows"] == ["0.bias", MARKUP, "0.weight", "1.1.weight", "1.1.bias"]
    assert f"+{wrong}" in facts["added"]
    assert (facts["foreign"], facts["overflow"]) == (0, [0, 0])


def test_a_failed_run_has_a_page_too():
    report = page.render(Result("train.py", "its rewrite", [], excerpts=[Excerpt("Rank 1", [MARKUP])]))
    assert "<h1>Could not tell</h1>" in report
    assert html.escape(MARKUP) in report and MARKUP not in report
