"""Keeps what was imported before the tests out of their garbage collections.

vLLM's conftest thaws and collects the whole heap after each test, which takes a second or more.
"""

from __future__ import annotations

import gc

_freeze, _unfreeze = gc.freeze, gc.unfreeze


def keep() -> None:
    gc.freeze, gc.unfreeze = _freeze_for_a_test, lambda: None


def _freeze_for_a_test() -> None:
    """What a test freezes must thaw when it says so."""
    gc.unfreeze = _unfreeze
    _freeze()
