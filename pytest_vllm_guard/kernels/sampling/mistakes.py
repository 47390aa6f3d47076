"""Says which mistake would give a wrong output, which tells one bug from another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.sampling.filter_calls import Masking
from pytest_vllm_guard.simulator.triton import launches


def in_output(call: Any, _output: Any) -> Iterator[tuple[str, str]]:
    if type(call) is Masking and call.gpu.simulated:
        with contextlib.suppress(CheckFailed, NotChecked):
            with call.gpu.emulating(), launches.interpreting():
                again = call.run()
            call.compare(again)
            yield "race", "it is right when a block's warps keep in step"
