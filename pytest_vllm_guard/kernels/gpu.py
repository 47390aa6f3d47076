"""Gives a test its real or simulated GPU, as torch sees it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.evidence import Check
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator.build.compilers import explain_build_failure
from pytest_vllm_guard.simulator.cuda import execution, log, runtime
from pytest_vllm_guard.simulator.cuda.chance import Chance
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, refusal_of

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

TOO_LITTLE_MEMORY = "the GPU has too little free memory for this case"

_MOST_CACHED_BYTES = 2 << 30


class Gpu:
    """The `gpu` fixture returns one of these."""

    def __init__(self, target: GpuTarget, chance: Chance | None = None) -> None:
        import torch

        self.target = target
        self.device = torch.device("cuda", 0)
        self.emulations: list[bool] = []
        """Each entry says whether one run of kernels on a simulated GPU was executed."""
        self.checks: set[Check] = set()
        self.launched: set[str] = set()
        """These are the symbols of the kernels that a simulated GPU has been given."""
        self.contracts: set[str] = set()
        """These gave some of the numbers that were compared."""
        self.unchecked_launchers: set[str] = set()
        """A contract stood for each of these, which needs a download or is in the CuTe DSL."""
        self.chance = chance or Chance()
        self.unwritten_reads: list[str] = []
        """These kernels stored what depends on global memory that nothing wrote."""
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
        executed = runtime.count_executed()
        try:
            with execution.executing(**{"chance": self.chance, **options}):
                yield
            self._raise_what_kernels_met()
            if runtime.count_launches() > launches:
                self.emulations.append(True)
        except BaseException as error:  # pytest's own outcomes are no Exception
            if not isinstance(error, CheckFailed | KeyboardInterrupt):  # an audit names the cause
                self._raise_what_kernels_met()
            raise
        finally:
            if runtime.count_executed() > executed:
                self.checks |= (
                    {"kernel-faults", "races"} if self.chance.watched else {"kernel-faults"}
                )
            self.unwritten_reads += execution.take_unwritten_reads()
            execution.take_ending()
            self._is_emulating = False

    def _raise_what_kernels_met(self) -> None:
        __tracebackhide__ = True
        ending = execution.take_ending()
        if ending is None:
            return
        if ending.is_the_kernels_fault:
            self.emulations.append(True)
        raise ending.error()

    def sparing(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, torch computes no large result either, unless kernels run."""
        if self.runs_kernels:
            return contextlib.nullcontext()
        from pytest_vllm_guard.simulator.torch.sparing import Sparing

        return Sparing()

    def direct(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the same bytes where torch is fastest. They are valid while `tensor` lives."""
        if not self.simulated:
            return tensor
        from pytest_vllm_guard.simulator.torch.shadows import shadow

        return shadow(tensor)

    def workspace(self, mib: int) -> torch.Tensor:
        import torch

        return torch.zeros(mib << 20, dtype=torch.uint8, device=self.device)

    def read(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Returns an integer tensor's contents. On a simulated GPU it is a view, not a copy."""
        if self.simulated and tensor.is_cuda:
            from pytest_vllm_guard.simulator.torch.shadows import as_array

            return as_array(tensor)
        contents: NDArray[Any] = tensor.cpu().numpy()
        return contents

    def synchronize(self) -> None:
        """Waits for the kernels, and raises any error that one of them met."""
        import torch

        if self._is_emulating:
            self._raise_what_kernels_met()
        elif not self.simulated and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def release_memory(self) -> None:
        """Frees torch's cached memory if it is large, since other workers may share the GPU."""
        import torch

        if not self.simulated and torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()

    def take_log(self, heeded: str | None = None) -> DeviceLog:
        """Returns what a simulated GPU saw since the last call. A real one keeps no log.

        It raises the first gap, or the first with the `heeded` code.
        """
        if not self.simulated:
            return DeviceLog()
        taken = log.take_log()
        self.launched.update(each.kernel for each in taken.launches)
        for gap in taken.gaps:
            if heeded in (None, gap.code):
                raise HarnessError(gap.text)
        return taken

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps a GPU test, so a late fault fails that test and our gaps are harness errors."""
        __tracebackhide__ = True
        self.checks.add("refusals" if self.simulated else "kernel-faults")
        try:
            yield
            self.synchronize()
            self.release_memory()
        except CheckFailed:
            self.take_log()  # after a gap of ours, the check saw values that were never computed
            raise
        except (HarnessError, NotChecked):
            self.take_log(log.ESCAPED)  # it names the operation, where the error names a kernel
            raise
        except Exception as error:
            taken = self.take_log()
            for read in self.unwritten_reads[:1]:  # pytest shows this beside the failure
                sys.stderr.write(f"This may be the cause. In {read}\n")
            # Other processes may hold a real GPU's memory. A simulated one is the test's alone.
            if not self.simulated and _is_out_of_memory(error):
                raise NotChecked(TOO_LITTLE_MEMORY) from error
            if self.simulated and seams.pattern("simulator.ninja_failed").search(str(error)):
                raise HarnessError(explain_build_failure(str(error))) from error
            audit_refusals(taken)
            raise
        audit_refusals(self.take_log())


def _is_out_of_memory(error: Exception) -> bool:
    import torch

    is_cudas = seams.pattern("simulator.out_of_memory").search(str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(is_cudas)


def audit_refusals(seen: DeviceLog) -> None:
    if seen.refusals:
        raise refusal_of(seen.refusals[0])
