"""Reads what this process and its descendants asked the simulated GPU to do."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import Gap
from pytest_vllm_guard.core.symbols import readable_names
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.seams.kernel_roles import Role, role_of
from pytest_vllm_guard.simulator.cuda.runtime import library

CHILDREN_VARIABLE = "GUARD_SIMULATED_LOG"  # as in native/log.cpp
ESCAPED = "escaped"
"""A kernel of torch was launched instead of run on the CPU, so it computed nothing."""
BROKEN_SEAM = "broken_seam"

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
    gaps: tuple[Gap, ...] = ()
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
    for each in take_log().gaps:
        if each.code == BROKEN_SEAM:  # a library may have swallowed the error, and gone on without
            _unread["gap"].append(f"{each.code}\t{each.text}")
    library().cudaGetLastError()


def take_log() -> DeviceLog:
    _read()
    _unread.pop("unmeasured", None)  # only `simulate` tells of these
    return DeviceLog(
        launches=tuple(map(_parse_launch, _unread.pop("launch", ()))),
        refusals=tuple(_unread.pop("refused", ())),
        gaps=tuple(
            parse_gap(kind, text)
            for kind in (ESCAPED, "gap", "unmodelled")  # the first says most
            for text in _unread.pop(kind, ())
        ),
        estimated_occupancy=tuple(_unread.pop("estimated", ())),
        asked_about_clusters=bool(_unread.pop("clusters", ())),
    )


@contextlib.contextmanager
def watching_launches() -> Iterator[list[Launch]]:
    """Tallied launches are logged within this. The list has this thread's once it has ended."""
    launches: list[Launch] = []
    library().guard_watch_launches(True)
    try:
        yield launches
    finally:
        library().guard_watch_launches(False)
        launches += map(_parse_launch, take("launch"))


def take(kind: str) -> list[str]:
    """An `ending` is a kernel that the PTX executor could not finish, and `compiled` is one that
    a library has compiled for itself, as DeepGEMM does."""
    _read()
    return _unread.pop(kind, [])


def peek(kind: str) -> list[str]:
    _read()
    return _unread.get(kind, [])


def parse_gap(kind: str, text: str) -> Gap:
    if kind == ESCAPED:
        name = short_name(text)
        return Gap(f"torch launched its own {name}, which the simulated GPU cannot run", kind)
    if kind == "unmodelled":
        return Gap(f"the simulated GPU does not model {text}", kind)
    code, _, text = text.partition("\t")
    return Gap(text, code)


def short_name(mangled: str) -> str:
    """Returns a kernel's name without its namespaces and template arguments."""
    (name,) = readable_names([mangled])
    return name.rpartition("::")[2]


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
