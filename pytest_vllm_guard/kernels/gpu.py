"""The GPU that a test runs on, as torch sees it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_vllm_guard.core.errors import CheckFailed, HarnessError, NoPtx, NotChecked, SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import SIMULATE_INSTEAD
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

_CUDA_ERROR_NOT_INITIALIZED = 3
_MOST_CACHED_BYTES = 2 << 30


class Gpu:
    """What the `gpu` fixture gives."""

    def __init__(self, target: GpuTarget) -> None:
        import torch

        self.target = target
        self.device = torch.device("cuda", 0)
        self.emulations: list[bool] = []
        """For each run of kernels on a simulated GPU, whether they were executed."""
        self._is_emulating = False

    @property
    def simulated(self) -> bool:
        return self.target.simulated

    @property
    def runs_kernels(self) -> bool:
        """Whether a kernel's output means anything."""
        return self._is_emulating or not self.target.simulated

    @contextlib.contextmanager
    def emulating(self, **options: Any) -> Iterator[None]:
        """Within this, a simulated GPU executes kernels. A real one does so anyway."""
        __tracebackhide__ = True
        if self.runs_kernels:
            yield
            return
        self._is_emulating, launches = True, runtime.count_launches()
        try:
            with execution.executing(**options):
                yield
            self._raise_what_kernels_met()
            if runtime.count_launches() > launches:
                self.emulations.append(True)
        except Exception as error:
            if not isinstance(error, CheckFailed):  # or an audit has named the cause
                self._raise_what_kernels_met()
            raise
        finally:
            execution.take_ending()
            self._is_emulating = False

    def _raise_what_kernels_met(self) -> None:
        __tracebackhide__ = True
        ending = execution.take_ending()
        if ending is None:
            return
        if ending.kind == "binary":
            raise NoPtx(f"the kernel {ending.kernel} is machine code only")
        if ending.kind == "unknown":
            raise NotChecked(f"the PTX executor does not know {ending.why}")
        self.emulations.append(True)
        raise CheckFailed("kernel", f"{ending.kernel}: {ending.why}")

    @contextlib.contextmanager
    def direct(self, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """The same bytes where torch is fastest: on a simulated GPU, as CPU tensors."""
        if not self.simulated:
            yield list(tensors)
            return
        from pytest_vllm_guard.simulator.ops.shadows import shadows

        with shadows(tensors) as aliases:
            yield aliases

    def workspace(self, mib: int) -> torch.Tensor:
        import torch

        return torch.zeros(mib << 20, dtype=torch.uint8, device=self.device)

    def read(self, tensor: torch.Tensor) -> NDArray[Any]:
        """An integer tensor's contents. On a simulated GPU this is a view, not a copy."""
        if self.simulated and tensor.is_cuda:
            from pytest_vllm_guard.simulator.ops import shadows as tensors

            return tensors.as_array(tensor)
        contents: NDArray[Any] = tensor.cpu().numpy()
        return contents

    def synchronize(self) -> None:
        """Raises what a kernel met."""
        import torch

        if self._is_emulating:
            self._raise_what_kernels_met()
        elif not self.simulated and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def release_memory(self) -> None:
        """One long case must not keep gigabytes from other workers on the same GPU."""
        import torch

        if not self.simulated and torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()

    def take_log(self) -> DeviceLog:
        """What a simulated GPU saw since the last call. A real one keeps no log."""
        if not self.simulated:
            return DeviceLog()
        log = runtime.take_log()
        if log.unmodelled:
            raise HarnessError(f"the simulated GPU does not model {log.unmodelled[0]}")
        for launch in log.launches:
            if "/libtorch_" in launch.library:
                raise HarnessError(
                    f"the simulated GPU cannot run torch's kernel {launch.kernel[:120]}"
                )
        return log


def prepare_to_fork_simulated() -> None:
    """Lets this process import what it likes, and its forks still use the simulated GPU."""
    from pytest_vllm_guard.simulator.ops import shadows as tensors

    runtime.library().guard_hold_fork_handlers()
    tensors.install()


def start(target: GpuTarget) -> None:
    """Readies this process for tests on the GPU."""
    import torch

    if target.simulated:
        from pytest_vllm_guard.simulator.ops import shadows as tensors

        runtime.stop_preloading()
        runtime.library().guard_release_fork_handlers()
        tensors.install()
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        remedy = (
            "install a CUDA build of torch"
            if target.simulated
            else f"mend it, or {SIMULATE_INSTEAD}"
        )
        raise SetupError(f"torch cannot use the {target} ({reason}); {remedy}") from error
    if (name := torch.cuda.get_device_name(0)) != target.name:
        raise SetupError(
            f"NVML's first GPU is an {target.name} but CUDA's is an {name}; "
            "choose one by its UUID in CUDA_VISIBLE_DEVICES"
        )
    if target.simulated:
        runtime.forget_probes()


def fork_hazard() -> str | None:
    """Asked in a forked process: CUDA does not survive a fork."""
    torch = sys.modules.get("torch")
    spoiled = torch is not None and torch.cuda._is_in_bad_fork()
    return "an import initialised CUDA" if spoiled or _driver_is_initialised() else None


def _driver_is_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if hasattr(driver, "guard_take_log"):
        return False
    # In a fork of a process that used it, cuInit fails with this; otherwise it starts the driver.
    return bool(driver.cuInit(0) == _CUDA_ERROR_NOT_INITIALIZED)
