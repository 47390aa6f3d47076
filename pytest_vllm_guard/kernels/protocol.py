"""What a kernel family provides. kernels/checking.py does the rest, in the same way for all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    from pytest_vllm_guard.simulator.cuda.log import DeviceLog

Output = TypeVar("Output")


@runtime_checkable
class KernelCase(Protocol):
    """One call of a kernel, described without reference to any library's API."""

    @property
    def id(self) -> str:
        """It becomes part of the test's node id, so it must never change."""

    @property
    def size(self) -> int:
        """A measure of the work, by which the smallest failing case is chosen."""

    def facts(self) -> dict[str, Any]:
        """Flat JSON values, for the run record and for matching known bugs."""


class KernelCall(Protocol[Output]):
    """A case that the library under test is ready to run."""

    @property
    def emulation_cost(self) -> float:
        """In multiplications on the PTX executor. It is infinite for machine code."""

    @property
    def has_plan(self) -> bool:
        """Whether the library has decided anything that can be audited before the run."""

    def audit_plan(self) -> None: ...

    def run(self) -> Output:
        """It may be called again. It fills its inputs only while `gpu.runs_kernels`."""

    def audit_launches(self, log: DeviceLog) -> None:
        """Raises CheckFailed unless a simulated GPU received the launches that the case needs."""

    def compare(self, output: Output) -> float:
        """Returns the largest error as a share of the tolerance, or raises CheckFailed."""


@dataclass(frozen=True)
class Adapter:
    module: str
    """It has `prepare(case, gpu)`, which returns a KernelCall. It may import torch."""
    library: str
    """Where this is not installed, the case is not checked."""


@dataclass(frozen=True)
class KernelFamily:
    """The `FAMILY` of a folder in kernels/. Importing that folder must not import torch."""

    name: str
    case_type: type[KernelCase]
    adapter: Callable[[Any], Adapter]
    """Chooses the one for a case."""
    requires: tuple[str, ...] = ()
    """A run that has these cases stops at once if one of these libraries is missing."""
    explaining_refusals: Callable[[Any], contextlib.AbstractContextManager[Any]] = (
        contextlib.nullcontext
    )
    """Around a case, it turns a library's word that it does not support it into NotChecked."""
