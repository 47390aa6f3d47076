"""Sizes a deployment's memory as its first start does, whatever our cache has compiled since.

While vLLM profiles memory, the compiler's example tensors can be the peak. A start from the
compile cache lacks them, and so would get a larger KV cache than a new pod does.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from vllm import envs

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import cache_root, fingerprint, remove
from pytest_vllm_guard.core.code_state import state_of_stack
from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.simulator.torch import allowance

_Peaks = dict[str, tuple[int, int]]
"""This has each rank's most bytes in its profile run: torch's, and a simulated GPU's besides."""

_peaks: _Peaks = {}


class FirstStart:
    def __init__(self, order: Order, journal: Journal) -> None:
        """Gives this deployment a compile cache of its own, which is empty for its first start."""
        inputs = fingerprints.without_downloads(fingerprints.of_command(order.command))
        shared = Path(envs.VLLM_CACHE_ROOT)
        ours = shared if order.gpu.simulated else cache_root() / "private"
        folder = ours / "deployments" / fingerprint(inputs, order.gpu, state_of_stack())
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._file, self._lock = folder / "peaks.json", FileLock(folder.with_suffix(".lock"))
        self._is_simulated = order.gpu.simulated
        self._lock.acquire()
        self._known: _Peaks = {}
        with contextlib.suppress(OSError, ValueError):
            self._known = json.loads(self._file.read_bytes())
            self._lock.release()
        journal.is_a_restart = bool(self._known)
        if not self._known:  # a start that ended early may have compiled a part
            remove(folder)
            folder.mkdir()
        os.environ.setdefault("DG_JIT_CACHE_DIR", str(shared / "deep_gemm"))
        os.environ["VLLM_CACHE_ROOT"] = str(folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")

    def before_profile(self, executor: Any) -> None:
        executor.collective_rpc(_watch, args=(self._known, self._is_simulated))

    def after_profile(self, executor: Any) -> None:
        if not self._known:
            answers = executor.collective_rpc(_peaks_of)
            self._file.write_text(json.dumps({k: v for each in answers for k, v in each.items()}))
            self._lock.release()


def _peaks_of(_worker: Any) -> _Peaks:
    return _peaks


def _watch(worker: Any, known: _Peaks, is_simulated: bool) -> None:
    rank = str(worker.vllm_config.parallel_config.rank)

    def profile(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        outside = allowance.charged_bytes() if is_simulated else 0
        peak, charged = _peaks[rank] = known.get(rank, (torch.cuda.max_memory_allocated(), outside))
        if charged > outside:  # for the kernels that filled the compiler's examples
            allowance.charge(charged - outside)
        # A first start does this too, so that both round the size alike.
        torch.cuda.empty_cache()
        torch.empty(max(0, peak - torch.cuda.memory_allocated()), dtype=torch.uint8, device="cuda")

    seams.around("start.profile_run", profile, on=worker.model_runner)
