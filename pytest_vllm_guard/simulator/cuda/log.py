"""Reads what this process and its descendants asked the simulated GPU to do."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.seams.kernel_roles import Role, role_of
from pytest_vllm_guard.simulator.cuda.runtime import library

CHILDREN_VARIABLE = "GUARD_SIMULATED_LOG"  # as in native/log.cpp

_unread: dict[str, list[str]] = defaultdict(list)
_from_children: int | None = None


@dataclass(frozen=True)
class Launch:
    """One kernel launch that the simulated GPU received."""

    kernel: str
    library: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory: int

    @property
    def role(self) -> Role:
        return role_of(self.kernel)


@dataclass(frozen=True)
class DeviceLog:
    """What the simulated GPU saw since its log was last read."""

    launches: tuple[Launch, ...] = ()
    refusals: tuple[str, ...] = ()
    """A real GPU of this class would have failed these calls."""
    unmodelled: tuple[str, ...] = ()
    escapes: tuple[str, ...] = ()
    """These kernels of torch were launched instead of run on the CPU, so they computed nothing."""
    gaps: tuple[str, ...] = ()
    """These are the messages of the harness errors that the simulator has raised."""
    estimated_occupancy: tuple[str, ...] = ()
    """The occupancy of these kernels was asked for while their register count was unknown."""
    asked_about_clusters: bool = False


def refusal_of(call: str) -> CheckFailed:
    return CheckFailed("launch audit", f"the GPU would refuse {call}", "refused", call=call)


def start_afresh() -> None:
    """Drops what is logged so far. From now on, the log has descendants' problems too."""
    global _from_children
    _from_children, path = tempfile.mkstemp()  # conda's Python has no os.memfd_create
    Path(path).unlink()
    os.environ[CHILDREN_VARIABLE] = f"{os.getpid()}:/proc/{os.getpid()}/fd/{_from_children}"
    take_log()
    library().cudaGetLastError()


def take_log() -> DeviceLog:
    _read()
    _unread.pop("unmeasured", None)  # only `simulate` tells of these
    return DeviceLog(
        launches=tuple(map(_parse_launch, _unread.pop("launch", ()))),
        refusals=tuple(_unread.pop("refused", ())),
        unmodelled=tuple(_unread.pop("unmodelled", ())),
        escapes=tuple(_unread.pop("escaped", ())),
        gaps=tuple(_unread.pop("gap", ())),
        estimated_occupancy=tuple(_unread.pop("estimated", ())),
        asked_about_clusters=bool(_unread.pop("clusters", ())),
    )


@contextlib.contextmanager
def watching_launches() -> Iterator[list[Launch]]:
    """A rehearsal logs launches only within this. The list has this thread's once it has ended."""
    launches: list[Launch] = []
    library().guard_watch_launches(True)
    try:
        yield launches
    finally:
        library().guard_watch_launches(False)
        _read()
        launches += map(_parse_launch, _unread.pop("launch", ()))


def take_endings() -> list[str]:
    """Returns one line for each kernel that the PTX executor could not finish."""
    _read()
    return _unread.pop("ending", [])


def peek_at_endings() -> list[str]:
    _read()
    return _unread.get("ending", [])


def take_compiled() -> list[str]:
    """Returns the kernels that a library has compiled for itself, as DeepGEMM does."""
    _read()
    return _unread.pop("compiled", [])


def _read() -> None:
    text = library().guard_take_log()
    is_ours = os.environ.get(CHILDREN_VARIABLE, "").startswith(f"{os.getpid()}:")
    while is_ours and _from_children is not None and (more := os.read(_from_children, 1 << 16)):
        text += more
    for line in text.decode(errors="replace").splitlines():
        kind, _, rest = line.partition("\t")
        _unread[kind].append(rest)


def _parse_launch(text: str) -> Launch:
    kernel, origin, grid, block, shared_memory = text.split("\t")
    return Launch(kernel, origin, _parse_size(grid), _parse_size(block), int(shared_memory))


def _parse_size(text: str) -> tuple[int, int, int]:
    x, y, z = map(int, text.split("x"))
    return x, y, z
