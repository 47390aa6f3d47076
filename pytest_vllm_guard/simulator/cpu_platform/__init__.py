"""Lets vLLM's CUDA wheel run its real scheduler, engine core and GPU model runner on a CPU.

It serves where no simulated GPU can compute an engine. This package declares no entry point of
vLLM's, so installing it cannot change a server. The plugin exists only for processes that are given
these variables.
"""

from __future__ import annotations

from pathlib import Path

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import build_once, cache_root, fingerprint
from pytest_vllm_guard.hardware.variables import prepend

_PLUGIN = "vllm_guard_cpu"
_GAPS = ("cpu.interpreter", "cpu.no_gpu", "cpu.no_operator", "cpu.no_kernel", "cpu.no_offset")
_OUR_PLACE = "at pytest_vllm_guard/simulator"
_ENTRY_POINTS = f"[vllm.platform_plugins]\n{_PLUGIN} = {__name__}:platform_class\n"


def platform_class() -> str:
    return f"{__name__}.platform.CpuPlatform"


def is_our_gap(error: str) -> bool:
    """Whether an engine died because it has no GPU, which says nothing about vLLM."""
    return _OUR_PLACE in error or any(seams.pattern(each).search(error) for each in _GAPS)


def variables() -> dict[str, str]:
    plugin = build_once(f"cpu-platform/{fingerprint(_ENTRY_POINTS)}", _declare_plugin)
    caches = cache_root() / "cpu-platform"
    return {
        "PYTHONPATH": prepend("PYTHONPATH", str(plugin)),
        "VLLM_PLUGINS": _PLUGIN,
        "CUDA_VISIBLE_DEVICES": "",  # if this were unset, vLLM would turn Triton off
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(caches),
        "FLASHINFER_NO_DOWNLOAD": "1",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # importing this kernel library starts a compiler
    }


def _declare_plugin(folder: Path) -> None:
    metadata = folder / f"{_PLUGIN}-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
