"""Defines what a kernel family provides. kernels/checks.py does the rest, for all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    from pytest_vllm_guard.seams.kernel_roles import Part
    from pytest_vllm_guard.simulator.cuda.log import DeviceLog

Output = TypeVar("Output")


@runtime_checkable
class KernelCase(Protocol):
    """Describes one call of a kernel without reference to any library's API."""

    @property
    def id(self) -> str:
        """It becomes part of the test's node id, so it must never change."""

    @property
    def size(self) -> int:
        """Measures the work, so that a report can pick the smallest failing case."""

    def facts(self) -> dict[str, Any]:
        """Returns flat JSON values, for the run record and for matching known bugs."""


class KernelCall(Protocol[Output]):
    """A case that the library under test is ready to run."""

    emulation_cost: float
    """This counts multiplications on the PTX executor. It is infinite if nothing can do them."""
    has_plan: bool = False
    """Whether the library has decided anything that can be audited before the run."""

    def audit_plan(self) -> None:
        """Most launchers divide the work by themselves, and so have no plan."""
        return

    def run(self) -> Output:
        """Runs the kernels, and may be called again. It fills inputs only if `gpu.runs_kernels`."""

    def audit_launches(self, log: DeviceLog) -> None:
        """Raises CheckFailed unless a simulated GPU received the launches that the case needs."""

    def compare(self, output: Output) -> float:
        """Returns the largest error as a share of the tolerance, or raises CheckFailed."""


@dataclass(frozen=True)
class Adapter:
    module: str
    """This module has `prepare(case, gpu)`, which returns a KernelCall. It may import torch."""
    library: str
    """If this library is not installed, the case is not checked."""
    contracts: tuple[Part, ...] = ()
    """On a simulated GPU, contracts do the work of these parts' kernels that we may not execute.

    That checks their caller, so it is of no use for a direct call of such a kernel.
    """


@dataclass(frozen=True)
class KernelFamily:
    """Each folder in kernels/ defines one as `FAMILY`, and must do so without importing torch."""

    name: str
    case_type: type[KernelCase]
    adapter: Callable[[Any], Adapter]
    """Chooses the adapter for a case."""
    requires: tuple[str, ...] = ()
    """A run that has these cases stops at once if one of these libraries is missing."""
    explaining_refusals: Callable[[Any], contextlib.AbstractContextManager[Any]] = (
        contextlib.nullcontext
    )
    """Wraps a case, and raises NotChecked if the library says that it does not support it."""
    needs_source: Callable[[Any], bool] = lambda _case: False
    """A simulated GPU has numbers for such a case only with the source of vLLM's C++ kernels."""
    build_key: Callable[[Any], Hashable] = lambda _case: None
    """Cases with one key need the same compilation, which is begun early unless the key is None."""
