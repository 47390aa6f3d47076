"""Waits for the driver to take back the memory of processes that have ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

_SLACK_MIB = 64
_PATIENCE_SECONDS = 15.0


@contextlib.contextmanager
def giving_back(uuids: Sequence[str], say: Callable[[str], None]) -> Iterator[None]:
    """On exit, waits until these GPUs use no more memory than they did on entry."""
    before = used_mib(uuids)
    yield
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (excess := used_mib(uuids) - before) > _SLACK_MIB:
        if time.monotonic() > deadline:
            say(f"{excess} MiB more GPU memory is in use than before the test; going on")
            return
        time.sleep(0.05)


def used_mib(uuids: Sequence[str]) -> int:
    """Returns 0 if NVML cannot tell. We watch memory, as NVML's pids are wrong in containers."""
    import pynvml

    try:
        pynvml.nvmlInit()  # never shut down: each first start takes a large part of a second
        handles = map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
        return int(sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles) >> 20)
    except pynvml.NVMLError:
        return 0
