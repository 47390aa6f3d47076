"""Chooses where FlashInfer finds its modules and its downloads on a simulated GPU."""

from __future__ import annotations

import sys
from types import ModuleType

from pytest_vllm_guard import seams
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
    seams.replace("simulator.prebuilt_folder", nowhere)
    seams.replace("simulator.prebuilt_providers", (nowhere,), name="FLASHINFER_AOT_DIRS")
    seams.replace("simulator.prebuilt_providers", (), name="FLASHINFER_AOT_PROVIDERS")
    (package,) = seams.table()["simulator.prebuilt_package"].places
    sys.modules[package] = None  # type: ignore[assignment]  # Python's "absent"


def _share_downloads(paths: ModuleType) -> None:
    """They are the same files as a server's, so they stay out of our own workspace."""
    if paths.FLASHINFER_CUBIN_DIR == paths.FLASHINFER_CACHE_DIR / "cubins":
        with changed_variables({_WORKSPACE: variables_outside().get(_WORKSPACE)}):
            seams.replace("simulator.downloads_folder", real_workspace() / "cubins")


def build_only_on_call(_core: ModuleType) -> None:
    """FlashInfer's own tests would first build every variant, and link those as prebuilt modules.

    Their folder is in our cache, where such a link would outlive a change of the module's source.
    """
    seams.replace("simulator.bulk_builds", lambda *_, **__: None)
    seams.replace("simulator.is_prebuilt", False)
