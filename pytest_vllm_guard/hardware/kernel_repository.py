"""Remembers, for one run, what FlashInfer's repository of kernels gave and what it did not.

FlashInfer itself retries each file for about a minute, in every process that wants it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from pytest_vllm_guard.core.cache import cache_root, fingerprint

VARIABLE = "FLASHINFER_CUBINS_REPOSITORY"
RUN_VARIABLE = "GUARD_DOWNLOADS_RUN"
"""Processes with one value share what they learn. Without it, each process is a run."""

_PROBE_SECONDS = (5, 10)  # to connect, as vLLM gives its probe, and to answer, as FlashInfer gives
_SECONDS_BETWEEN_PROBES = 1
_REMEMBERED_SECONDS = 300
_KEPT_SECONDS = 7 * 24 * 3600
_LACKS_THE_FILE = "lacks a file"
_UNREACHABLE = "cannot be reached"
_OUR_FILE = re.compile(r"[0-9a-f]{16}(\.lock)?")
_THIS_PROCESS = os.urandom(8).hex()


class _Outcome(NamedTuple):
    problem: str | None
    time: float

    @property
    def is_recent(self) -> bool:
        return time.time() - self.time < _REMEMBERED_SECONDS


def fetch(source: str, destination: Path, download: Callable[..., object]) -> str | None:
    """Calls FlashInfer's `download` unless that is hopeless. Returns what went wrong, or None."""
    address = urlsplit(source).netloc
    server, file = fingerprint(address), fingerprint(source, destination)
    with _outcomes() as known:
        own, last = known.get(file), known.get(server)
        if own and (own.is_recent or own.problem in (None, _LACKS_THE_FILE)):
            problem = own.problem
        elif last and last.is_recent and (last.problem or "").startswith(_UNREACHABLE):
            problem = last.problem
        else:
            problem = _attempt(source, download, last)
            known[file] = _Outcome(problem, time.time())
            known[server] = _Outcome(None if problem == _LACKS_THE_FILE else problem, time.time())
    # The user's own address may hold a password.
    return problem and f"{VARIABLE if VARIABLE in os.environ else address} {problem}"


def _attempt(source: str, download: Callable[..., object], last: _Outcome | None) -> str | None:
    """A repository that is there gets FlashInfer's own patience, until it has used that up."""
    has_worked = last is not None and not last.problem
    if has_worked and download(retries=1):
        return None
    problem, is_there = _probe(source)
    if not (is_there or last):
        time.sleep(_SECONDS_BETWEEN_PROBES)
        problem, is_there = _probe(source)
    deserves_patience = has_worked or (is_there and not last)
    if problem == _LACKS_THE_FILE or (problem and not deserves_patience):
        return problem
    return None if download() else problem or "broke off a download"


def _probe(source: str) -> tuple[str | None, bool]:
    """Returns what is wrong, and whether a server took the connection."""
    import requests  # FlashInfer's client, so the same proxies and certificates apply
    from urllib3.exceptions import ProtocolError  # type: ignore[import-not-found]

    if not urlsplit(source).scheme:  # FlashInfer also copies from a folder
        return None if Path(source).is_file() else _LACKS_THE_FILE, True
    try:
        with requests.get(source, timeout=_PROBE_SECONDS, stream=True) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                return _LACKS_THE_FILE, True
            return None if response.ok else f"answers {response.status_code}", True
    except OSError as error:  # its text may hold a proxy's password
        was_dropped = any(isinstance(cause, ProtocolError) for cause in error.args)
        is_there = was_dropped or isinstance(error, requests.ReadTimeout)
        return f"{_UNREACHABLE} ({type(error).__name__})", is_there


@contextlib.contextmanager
def _outcomes() -> Iterator[dict[str, _Outcome]]:
    """Yields the last outcome of each server and file. One process has them at a time."""
    from filelock import FileLock

    folder = cache_root() / "modules" / "downloads"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / fingerprint(os.environ.get(RUN_VARIABLE, _THIS_PROCESS))
    with FileLock(path.with_suffix(".lock")):
        try:
            known = {key: _Outcome(*each) for key, each in json.loads(path.read_text()).items()}
        except (FileNotFoundError, ValueError):
            known = {}
            _forget_old_runs(folder)
        yield known
        path.write_text(json.dumps(known))


def _forget_old_runs(folder: Path) -> None:
    for path in (each for each in folder.iterdir() if _OUR_FILE.fullmatch(each.name)):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
