"""Has the stand-in runtime execute kernels from their PTX, and says how they ended."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_guard.core.cores import share_of_cores
from pytest_vllm_guard.core.errors import HarnessError, NoPtx, SetupError
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.hardware.gpus import SIMULATED_CLASS_VARIABLE
from pytest_vllm_guard.simulator.cuda import log
from pytest_vllm_guard.simulator.cuda.chance import Chance, inherited
from pytest_vllm_guard.simulator.cuda.runtime import library
from pytest_vllm_guard.simulator.policy import policy

_MOST_THREADS = 8
_MOST_STEPS = 1 << 28
"""The PTX executor allows one block this many steps, which take some seconds."""
EXECUTOR_VARIABLE = "GUARD_SIMULATED_EXECUTOR"
NO_PTX_VARIABLE = "GUARD_NO_PTX"
"""--guard-emulate=0 sets this. No process that has it loads the PTX executor."""
_TURNED_OFF = b"--guard-emulate is 0"

_skipping = contextvars.ContextVar("skipping", default=False)
_texts: list[bytes] = []


@dataclass(frozen=True)
class Ending:
    kind: str
    """The kind is `fault`, `unknown` (not modelled), `binary` (the kernel has no PTX), `budget`,
    or `declined`, which says its own reason. With `race` and `unwritten`, its result is chance."""
    kernel: str
    why: str

    @property
    def is_the_kernels_fault(self) -> bool:
        return self.kind in ("fault", "race", "unwritten")

    def error(self) -> Exception:
        if self.is_the_kernels_fault:
            message = f"{self.kernel}: {self.why}"
            return CheckFailed("kernel", message, self.kind, kernel=self.kernel, fault=self.why)
        if self.kind == "binary":
            return NoPtx(f"the kernel {self.kernel} is machine code only")
        if self.why == _TURNED_OFF.decode():
            return NotChecked(f"the kernel {self.kernel} was not executed, as {self.why}")
        reasons = {
            "unknown": f"the PTX executor does not know {self.why}, in {self.kernel}",
            "budget": f"{self.kernel} is beyond the work budget; --guard-emulate raises that",
        }
        return NotChecked(reasons.get(self.kind, self.why))


def is_forbidden() -> bool:
    return bool(os.environ.get(NO_PTX_VARIABLE))


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Within this, no PTX is executed, here or in any process that starts meanwhile."""
    with changed_variables({NO_PTX_VARIABLE: "1", EXECUTOR_VARIABLE: None}):
        if SIMULATED_CLASS_VARIABLE in os.environ:
            library().guard_swap_executor(None)
        yield


def executor_variables() -> dict[str, str]:
    """Returns the variables under which a new process executes kernels, if it may."""
    from pytest_vllm_guard.simulator.build.executor import build_executor

    return {} if is_forbidden() else {EXECUTOR_VARIABLE: str(build_executor())}


@contextlib.contextmanager
def executing(
    threads: int | None = None, executor: Path | None = None, chance: Chance | None = None
) -> Iterator[None]:
    """Executes kernels from their PTX, here and in any process that starts meanwhile.

    After a kernel that does not finish, the others are only logged.
    """
    _refuse_if_forbidden()  # before it is built
    path = str(executor or _default_executor())
    chance = chance or inherited()
    earlier = _use(path, threads, chance)
    try:
        with changed_variables({EXECUTOR_VARIABLE: path, **chance.variables()}):
            yield
    finally:
        inherited().apply()
        library().guard_swap_executor(ctypes.c_void_p(earlier))


def attach_ptx(function: int, ptx: bytes) -> None:
    """Where only steering is computed, no other kernel is executed."""
    _texts.append(ptx)
    library().guard_attach_ptx(ctypes.c_void_p(function), ptx)


def withhold(address: int, size: int) -> None:
    """A kernel that touches this memory is stopped there, and is not executed again."""
    library().guard_withhold(ctypes.c_uint64(address), ctypes.c_uint64(size))


def is_executing() -> bool:
    return bool(os.environ.get(EXECUTOR_VARIABLE)) and not is_forbidden()


def follow_the_parent() -> None:
    """A new process executes kernels if it was started within `executing`."""
    library()
    if is_executing():
        _use(os.environ[EXECUTOR_VARIABLE], None, inherited())
    elif is_forbidden() and policy().foreign:
        library().guard_swap_executor(_declining)


def _decline(_job: int, why: Any) -> int:
    """Takes the PTX executor's place, so that a script learns of each kernel that did not run."""
    why[0] = _TURNED_OFF
    return -1


_declining = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char_p))(
    _decline
)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Within this, the PTX executor passes over this thread's launches."""
    earlier = library().guard_pause(True)
    try:
        yield
    finally:
        library().guard_pause(earlier)


def is_paused() -> bool:
    return bool(library().guard_is_paused())


@contextlib.contextmanager
def skipping() -> Iterator[None]:
    """Within this, not even Triton's kernels run. Everywhere else they do."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def is_skipping() -> bool:
    return _skipping.get()


def take_ending() -> Ending | None:
    """Returns the first kernel that ended early since the last call."""
    return next(map(parse_ending, log.take("ending")), None)


def take_unwritten_reads() -> list[str]:
    """Describes each kernel that stored what depends on global memory that nothing wrote."""
    lines = (line.partition("\t") for line in log.take("unwritten"))
    return [f"{log.short_name(kernel)}: {why}" for kernel, _, why in lines]


def parse_ending(line: str) -> Ending:
    kind, kernel, why = line.split("\t", 2)
    is_a_symbol = " " not in kernel  # a contract, or an operation of torch, is named in words
    return Ending(kind, log.short_name(kernel) if is_a_symbol else kernel, why)


def stop(kind: str, name: str, why: str = "") -> Exception:
    """Logs an ending, so the test learns of it even if the returned error is caught."""
    why = " ".join(why.split())
    library().guard_stop(kind.encode(), name.encode(), why.encode(errors="replace"))
    return Ending(kind, name, why).error()


def _use(executor: str, threads: int | None, chance: Chance) -> int | None:
    """Switches to this PTX executor, and returns the address of the one that was in use."""
    chance.apply()
    library().guard_limit_executor(
        threads or min(share_of_cores(), _MOST_THREADS), ctypes.c_uint64(_MOST_STEPS)
    )
    earlier: int | None = library().guard_swap_executor(_load(executor).guard_execute)
    return earlier


def _load(executor: str) -> ctypes.CDLL:
    """Every use of the PTX executor passes here."""
    _refuse_if_forbidden()
    return _open(executor)


_open = functools.cache(ctypes.CDLL)


def _refuse_if_forbidden() -> None:
    __tracebackhide__ = True
    if is_forbidden():
        raise NotChecked(f"the test needs its kernels executed, and {_TURNED_OFF.decode()}")


@functools.cache
def _default_executor() -> Path:
    from pytest_vllm_guard.simulator.build.executor import build_executor

    try:
        return build_executor()
    except SetupError as error:
        raise HarnessError(str(error)) from error
