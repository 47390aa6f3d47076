"""Keeps what was imported before the tests out of their garbage collections.

vLLM's conftest thaws and collects the whole heap after each test, which takes a second or more.
"""

from __future__ import annotations

from collections.abc import Callable

from pytest_vllm_guard import seams


def keep() -> None:
    kept = seams.replace("simulator.thaw", lambda: None)

    def freeze_for_a_test(freeze: Callable[[], None]) -> None:
        kept.close()
        freeze()

    seams.around("simulator.freeze", freeze_for_a_test)
