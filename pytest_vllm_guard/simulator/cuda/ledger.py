"""Keeps account of a rehearsal's kernels in this process, and of what the simulator lacked."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_guard.core.errors import Gap
from pytest_vllm_guard.core.symbols import kernel_names
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.simulator.cuda import execution, log, runtime
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.triton.definitions import Definition, definition_of

_LIBRARIES = {"cublas": "cuBLAS", "nccl": "NCCL"}


@dataclass(frozen=True)
class Kernel:
    name: str
    origin: str
    evidence: str
    role: str = ""
    definition: Definition = field(default=Definition(), compare=False)


@dataclass(frozen=True)
class Problems:
    faults: list[CheckFailed]
    gaps: list[Gap]

    def raise_first(self) -> None:
        if self.faults:
            raise self.faults[0]
        if self.gaps:
            raise NotChecked("; ".join(dict.fromkeys(each.text for each in self.gaps)))


triton_functions: dict[str, object] = {}
dispensable: set[str] = set()
"""These kernels also compute floats, so nothing is lost if the executor cannot finish one."""
on_doubt: Callable[[], None] | None = None
"""This is called before the host gets a value that was not computed, since a crash may follow."""

_listed = Counter[Kernel]()
_compiled: list[str] = []
_launches_when_listed: int | None = None
_uncomputed_read: str | None = None


def note_listed(origin: str, name: str) -> None:
    """Counts a call whose library is not built, so that no launch of it is seen."""
    global _launches_when_listed
    _listed[Kernel(name, origin, "listed")] += 1
    _launches_when_listed = runtime.count_launches()
    if policy().contracts and not execution.is_paused():
        why = f"the kernel {name} ({origin}) is not built for a simulated GPU, and has no contract"
        execution.stop("declined", name, why)


def note_contract(name: str, role: str) -> None:
    _listed[Kernel(name, "", "contract", role)] += 1


def take_unrun() -> list[Kernel]:
    """Returns what was listed or had a contract since the last call. A rehearsal keeps count."""
    taken = list(_listed)
    _listed.clear()
    return taken


def follows_a_listed_call() -> bool:
    """Whether nothing has been launched since such a call, which returns nothing of use."""
    return _launches_when_listed == runtime.count_launches()


def note_uncomputed_read(origin: str) -> None:
    """The host has read a value that depends on this operation, which was not computed."""
    global _uncomputed_read
    is_new, _uncomputed_read = origin != _uncomputed_read, origin
    if is_new and on_doubt:
        on_doubt()


def doubt() -> str | None:
    """Says why a failure at this point could be our doing."""
    if _uncomputed_read is None:
        return None
    return f"vLLM had read a result of {_uncomputed_read}, which a rehearsal does not compute"


def doubt_unfinished_kernels() -> None:
    """One that met a fault has left its results half written, though that alone is no gap."""
    global _uncomputed_read
    for kind, kernel, _ in (line.split("\t", 2) for line in log.peek("ending")):
        if kind == "fault" and kernel in dispensable:
            _uncomputed_read = f"the kernel {kernel}"


def take_doubt() -> str | None:
    global _uncomputed_read
    taken, _uncomputed_read = doubt(), None
    return taken


def note_compiled(name: str) -> None:
    _compiled.append(name)


def take_compiled() -> list[str]:
    taken = [*_compiled, *log.take("compiled")]
    _compiled.clear()
    return taken


def count_launches() -> int:
    return runtime.count_launches() + _listed.total()


def tally() -> Counter[Kernel]:
    """Kernels that differ only in their template arguments count as one."""
    rows = [line.split("\t") for line in runtime.tally().splitlines()]
    names = kernel_names([row[0] for row in rows])
    executed = {row[0] for row in rows if row[3] == "1"}
    found = _listed.copy()
    for name, (symbol, library, launches, _) in zip(names, rows, strict=True):
        origin = _origin(symbol, library)
        evidence = "executed" if symbol in executed else "audited"
        if origin in _LIBRARIES.values():  # their host code is replaced too
            evidence = "contract" if origin == "NCCL" and policy().ranks == "real" else "listed"
        definition = definition_of(triton_functions.get(symbol))
        found[Kernel(name, origin, evidence, definition=definition)] += int(launches)
    return found


def _origin(symbol: str, library: str) -> str:
    if library:
        return Path(library).name.partition(".")[0].removeprefix("lib")
    if symbol in triton_functions or symbol.startswith("triton_"):
        return "Triton"
    closed = re.match("|".join(_LIBRARIES), symbol)
    return _LIBRARIES[closed[0]] if closed else "loaded at run time"


def take_problems() -> Problems:
    """Returns what this process and its descendants have met since the last call."""
    doubt_unfinished_kernels()
    faults, gaps = list[CheckFailed](), []
    for line in log.take("ending"):
        _, kernel, why = line.split("\t", 2)
        if policy().compute == "all":
            if faults:  # what follows may be a result of it
                break
            if isinstance(error := execution.parse_ending(line).error(), CheckFailed):
                faults.append(error)
            else:
                gaps.append(Gap(str(error), "unfinished_kernel"))
        elif kernel not in dispensable:
            # Its input may come from a kernel that did not run, so a fault may be ours too.
            text = f"the PTX executor could not finish {log.short_name(kernel)}: {why}"
            gaps.append(Gap(text, "unfinished_kernel"))
    seen = log.take_log()
    faults += map(log.refusal_of, seen.refusals)
    for each in map(json.loads, log.take("ranks")):
        faults.append(CheckFailed("ranks", each["message"], each["code"], calls=each["calls"]))
    return Problems(faults, [*gaps, *seen.gaps])
