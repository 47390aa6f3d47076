"""Opens a page in headless Chromium, with the browser's background traffic turned off."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_QUIET = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
)


def open_page(page: Path, *options: str) -> str:
    """Returns Chromium's output. With `--dump-dom`, that is the page as Chromium built it."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or "chromium"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, *_QUIET, *as_root, f"--user-data-dir={profile}", *options]
        return subprocess.check_output(
            [*command, page.absolute().as_uri()], text=True, stderr=subprocess.DEVNULL, timeout=120
        )
