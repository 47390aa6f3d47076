"""Compares our race detector, and our check of unwritten memory, with compute-sanitizer.

A failure is a disagreement to explain: racecheck watches only shared memory, and we pass a race
that changes no result.
"""

from __future__ import annotations

import re
import subprocess
import sys

import numpy as np
import pytest

from ci.maintain.executor_on_card import card
from pytest_vllm_guard.simulator.cuda.chance import NAN_WORD
from tests.support import executor_driver
from tests.support.executor_driver import compiled, launch

PTX = compiled("race_kernels.cu", "90a", "-lineinfo")
KERNELS = [each for each in re.findall(r"\.entry (\w+)", PTX) if each != "order_of_starts"]
_IN_FOUR_WARPS = ("product_not_awaited", "check_then_store", "volatile_under_a_lock")


def run(kernel: str, sound: int, is_written: int = 1) -> str:
    numbers = (
        np.arange(1, 129, dtype=np.uint32) if is_written else np.full(128, NAN_WORD, np.uint32)
    )
    return launch(
        *(PTX, kernel, numbers, np.zeros(192, np.int32), sound),
        block=(128 if kernel in _IN_FOUR_WARPS else 64, 1, 1),
        grid=(2 if kernel == "neighbour_not_awaited" else 1, 1, 1),
        watched=1,
    )


def sanitizer_objects(tool: str, *arguments: object) -> bool:
    command = ["compute-sanitizer", f"--tool={tool}", sys.executable, "-m", __name__]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    print(done.stdout, done.stderr)
    summary = re.search(r"SUMMARY: (\d+) (hazard|error)", done.stdout)
    assert summary
    assert int(summary[1]) or not done.returncode
    return int(summary[1]) > 0


@pytest.mark.parametrize("sound", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_racecheck(kernel: str, sound: int) -> None:
    print(ours := run(kernel, sound))
    assert ours.startswith("race") == sanitizer_objects("racecheck", kernel, sound)


@pytest.mark.parametrize(("staged", "is_written"), [(64, 1), (64, 0), (60, 1)])
def test_initcheck(staged: int, is_written: int) -> None:
    print(ours := run("maximum", staged, is_written))
    theirs = sanitizer_objects("initcheck", "maximum", staged, is_written)
    assert ours.startswith("unwritten global") == theirs == (not is_written)


if __name__ == "__main__":
    executor_driver.execute = card.execute
    run(sys.argv[1], *map(int, sys.argv[2:]))
