"""Constants and plain functions that the tests share. The fixtures are in tests/conftest.py."""

import json
import os
import time
from dataclasses import dataclass

import psutil
import pytest

from ci.maintain.suite_runs import CHECKOUT

MODELS = CHECKOUT / "tests/support/models"
OLD, MIDDLE, FLASHINFER_ALONE = "vllm-0.10.2", "vllm-0.17.1", "flashinfer-0.6.4"
NEWEST = os.environ.get("NEWEST_STACK", "vllm")
OTHER_PLUGINS = ("anyio", "asyncio", "hypothesispytest", "pytest_cov", "rerunfailures")
MODES = pytest.mark.parametrize("mode", ["--guard-mode=fresh", "--guard-mode=reuse"])


@dataclass
class Run:
    status: int
    output: str
    record: dict | None

    @property
    def results(self):
        """By the test's name and parameters."""
        return {result["id"].rpartition("::")[2]: result for result in self.record["results"]}

    def detail(self, name):
        return self.results[name]["detail"]

    @property
    def outcomes(self):
        return {name: result["outcome"] for name, result in self.results.items()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def model_like(write, name, **changes):
    config = json.loads((MODELS / name / "config.json").read_text()) | changes
    return write(json.dumps(config), "model/config.json").parent
