"""Lets vLLM's spinning loops sleep. A server has a core for each rank, and this machine has not."""

from __future__ import annotations

import threading
import time
from types import ModuleType

from pytest_vllm_guard import seams

_SHORTEST, _LONGEST = 0.0003, 0.02
_CPU_SECONDS_OF_A_TURN = 0.0005


class _Spin(threading.local):
    began = used = 0.0


_spin = _Spin()


def install(_utils: ModuleType) -> None:
    seams.replace("ranks.spinning", _sleep)


def _sleep() -> None:
    """A wait grows by at most an eighth."""
    now = time.monotonic()
    if time.thread_time() - _spin.used > _CPU_SECONDS_OF_A_TURN:  # it has worked since the last
        _spin.began = now
    time.sleep(min(max((now - _spin.began) / 8, _SHORTEST), _LONGEST))
    _spin.used = time.thread_time()
