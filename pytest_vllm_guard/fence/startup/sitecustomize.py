"""Runs as each Python behind a fence starts. One that lacks this package has no gates."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
if "GUARD_FENCE" in os.environ and importlib.util.find_spec("pytest_vllm_guard"):
    from pytest_vllm_guard.fence.inside import install

    install()

if _hidden := importlib.machinery.PathFinder.find_spec(__name__):
    assert _hidden.loader
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
