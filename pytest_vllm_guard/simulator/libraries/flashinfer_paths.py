"""Chooses where FlashInfer finds its modules and its downloads on a simulated GPU."""

from __future__ import annotations

import sys
from types import ModuleType

from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.hardware.variables import real_workspace
from pytest_vllm_guard.simulator.environment import variables_outside
from pytest_vllm_guard.simulator.policy import policy

_WORKSPACE = "FLASHINFER_WORKSPACE_BASE"


def install(paths: ModuleType) -> None:
    _hide_prebuilt_modules(paths)
    _share_downloads(paths)


def _hide_prebuilt_modules(paths: ModuleType) -> None:
    """Those of flashinfer-jit-cache, or of a FlashInfer built ahead of time, have no PTX.

    FlashInfer has looked at them by now, so it still refuses those of another release.
    """
    # FlashInfer's own tests link modules into that folder, which our suites must never load.
    name = "unused-links" if policy().foreign else "no-prebuilt-modules"
    nowhere = paths.FLASHINFER_CACHE_DIR / name
    vars(paths).update(
        FLASHINFER_AOT_DIR=nowhere, FLASHINFER_AOT_DIRS=(nowhere,), FLASHINFER_AOT_PROVIDERS=()
    )
    sys.modules["flashinfer_jit_cache"] = None  # type: ignore[assignment]  # Python's "absent"


def _share_downloads(paths: ModuleType) -> None:
    """They are the same files as a server's, so they stay out of our own workspace."""
    if paths.FLASHINFER_CUBIN_DIR == paths.FLASHINFER_CACHE_DIR / "cubins":
        with changed_variables({_WORKSPACE: variables_outside().get(_WORKSPACE)}):
            vars(paths)["FLASHINFER_CUBIN_DIR"] = real_workspace() / "cubins"
