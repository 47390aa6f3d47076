"""Fetches the source distribution of the installed vLLM, from the index that uv would use."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from pytest_vllm_guard.core.cache import build_once
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.simulator.sources.csrc_folder import find_csrc, unpack

_MOST_BYTES = 512 << 20
_PATIENCE_SECONDS = 60


def fetch_csrc() -> Path:
    """Returns the `csrc/` of the installed release. Under UV_OFFLINE it must be in our cache."""
    release = versions()["vllm"].partition("+")[0]

    def download(folder: Path) -> None:
        if os.environ.get("UV_OFFLINE", "").lower() not in ("", "0", "false", "no", "off"):
            raise SetupError("UV_OFFLINE turns downloads off")
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "vllm.tar.gz")
            archive.write_bytes(_verified(*_look_up(release, Path(scratch))))
            unpack(archive, folder)

    try:
        csrc = find_csrc(build_once(f"sources/vllm-{release}", download))
    except SetupError as error:
        reason = hide_in_text(str(error))
        raise SetupError(f"the source of vLLM {release} could not be had ({reason})") from None
    assert csrc
    return csrc


def _look_up(release: str, scratch: Path) -> tuple[str, str]:
    """Returns the archive's address, and the SHA-256 that the index gives for it."""
    from uv import find_uv_bin

    lock = scratch / "pylock.toml"
    command = [find_uv_bin(), "pip", "compile", "-q", "-", "--no-deps"]
    command += ["--python", sys.executable, "--output-file", str(lock)]
    done = subprocess.run(
        command,
        input=f"vllm=={release}",
        cwd=scratch,  # a project's own sources are not meant for this
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SetupError(f"uv says: {' '.join(done.stderr.split())[-300:]}")
    source = read_toml(lock)["packages"][0].get("sdist", {})
    if not (source.get("url") and source.get("hashes", {}).get("sha256")):
        raise SetupError("the package index lists no source distribution with a checksum")
    return source["url"], source["hashes"]["sha256"]


def _verified(address: str, checksum: str) -> bytes:
    try:
        with urlopen(address, timeout=_PATIENCE_SECONDS) as reply:
            content: bytes = reply.read(_MOST_BYTES)
    except (OSError, HTTPException) as error:
        raise SetupError(f"its download failed: {error}") from None
    if hashlib.sha256(content).hexdigest() != checksum:
        raise SetupError("its download does not have the checksum that the index gives")
    return content
