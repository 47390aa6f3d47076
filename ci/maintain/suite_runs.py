"""Runs a shipped suite from the checkout, simulated, on one of ci/stack's stacks."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import uv

from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.report.record import RunRecord

CHECKOUT = Path(__file__).parents[2]


@functools.cache
def python_of(stack: str) -> str:
    return subprocess.check_output([CHECKOUT / "ci" / "stack", stack], text=True).strip()


def source_distribution_of(stack: str) -> Path:
    """Downloads that of a stack's vLLM. pip would build its metadata, which needs torch."""
    ask = "import importlib.metadata as m; print(m.version('vllm'))"
    version = subprocess.check_output([python_of(stack), "-c", ask], text=True).strip()
    path = cache_root() / "sources" / f"vllm-{version}.tar.gz"
    if not path.exists():
        find = [uv.find_uv_bin(), "tool", "run", "unearth", "--no-binary", f"vllm=={version}"]
        subprocess.run([*find, "--download", path.parent], check=True, stdout=subprocess.DEVNULL)
    return path


def is_installed(stack: str) -> bool:
    return (cache_root() / "stacks" / stack).exists()


@contextlib.contextmanager
def borrowed(stack: str) -> Iterator[None]:
    """A stack takes 10 GB, so one that was not here before is removed afterwards."""
    was_here = is_installed(stack)
    try:
        yield
    finally:
        if not was_here:
            shutil.rmtree(cache_root() / "stacks" / stack, ignore_errors=True)
            python_of.cache_clear()


def run_suite(
    stack: str, record: Path, *arguments: str, variables: Mapping[str, str] | None = None
) -> RunRecord:
    """Runs pytest, and keeps the results that `record` already has. The log goes beside it."""
    record.parent.mkdir(parents=True, exist_ok=True)
    command = [python_of(stack), "-m", "pytest", "-q", "-pno:cacheprovider", "--guard-gpu=sim"]
    command += [f"--guard-json={record.absolute()}", "--guard-resume", *arguments]
    # uv compiles no bytecode, and importing vLLM would take twice as long.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(variables or {})}
    with record.with_suffix(".log").open("a") as log:
        subprocess.run(command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, check=False)
    return RunRecord.read(record)


def suite_of(bug: KnownBug) -> str:
    (path,) = (
        each
        for each in CHECKOUT.glob("*_tests/test_known_bugs.py")
        if f"def test_{bug.id}" in each.read_text()
    )
    return str(path.relative_to(CHECKOUT))


@contextlib.contextmanager
def options_with_results(parser: argparse.ArgumentParser) -> Iterator[argparse.Namespace]:
    """Parses options, and adds `out`: a folder for results that is temporary unless named."""
    with tempfile.TemporaryDirectory() as scratch:
        purpose = "keep results here, and go on from them"
        parser.add_argument("--out", type=Path, default=Path(scratch), help=purpose)
        yield parser.parse_args()
