"""Pages as headless Chromium lays them out."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

from tests.support.requirements import skip_unless

OFFLINE = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
MEASURE_ALL = """
onload = () => {
  const figures = [...document.querySelectorAll("iframe")].map(measure);
  document.body.textContent = JSON.stringify(figures);
};
"""


def measure_pages(root, script, pages):
    """Return what the script's `measure(frame)` gives for each (path under root, width).

    Our pages allow no script, so another holds them in frames and measures them from outside.
    """
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    skip_unless(browser, "needs chromium on the PATH")
    frames = "".join(f'<iframe src="{page}" width="{width}"></iframe>' for page, width in pages)
    holder = root / "frames.html"
    holder.write_text(f"<meta charset=utf-8><script>{script}{MEASURE_ALL}</script>{frames}")

    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    options = [*OFFLINE, *as_root, f"--user-data-dir={root / 'profile'}"]
    command = [browser, *options, "--allow-file-access-from-files", "--dump-dom", holder.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
