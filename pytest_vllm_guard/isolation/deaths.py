"""Says why a process died."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core import findings
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.core.findings import Finding, FindingKind
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation.records import Delivery
from pytest_vllm_guard.isolation.wire import WIRE_LOST_STATUS

FAULTS: dict[int, str] = {
    signal.SIGFPE: "an integer division by zero or overflow in host code",
    signal.SIGSEGV: "an invalid memory access in host code",
    signal.SIGBUS: "an access to memory that is not backed",
    signal.SIGILL: "an instruction that this CPU does not have",
    signal.SIGABRT: "abort() was called",
    signal.SIGTRAP: "a trap instruction",
    signal.SIGSYS: "a system call that is not allowed",
}
KERNEL_COUNTERS = Path("/proc/vmstat")
CLOSED_OUR_DESCRIPTORS = Symptom(
    "Crashed: the test closed descriptors that pytest and its supervisor use", "closed_descriptors"
)
_SIGKILLS = {
    True: (findings.BY_THE_OOM_KILLER, "the kernel's OOM killer struck, as memory ran out"),
    False: ("process", "sent by a process, and not by the OOM killer"),
    None: ("unknown", "sent by a process or by the OOM killer; this kernel does not say which"),
}


@dataclass(frozen=True)
class Explanation:
    finding: Finding | None
    """This is None if the text names no cause of a failure."""
    text: str

    @classmethod
    def of_harness_error(cls, text: str) -> Explanation:
        return cls(Finding("harness", text.partition("\n")[0]), text)


def count_oom_kills() -> int | None:
    """Counts the OOM kills on the whole machine, including those at a container's limit."""
    try:
        count = re.search(rb"\noom_kill (\d+)", KERNEL_COUNTERS.read_bytes())
    except OSError:
        return None
    return int(count[1]) if count else None


def explain_exit(status: int) -> tuple[FindingKind, Symptom]:
    if status == HARNESS_EXIT_STATUS:
        text = "Harness error: a kernel did not compile for the simulated GPU"
        return "harness", Symptom(text, "not_compiled")
    if status == WIRE_LOST_STATUS:
        return "crash", CLOSED_OUR_DESCRIPTORS
    text = f"Crashed: the process exited with status {status}"
    return "crash", Symptom(text, "exited", {"status": str(status)})


def explain_signal(
    pid: int, delivery: Delivery, out_of_memory: bool | None, of_a_descendant: bool = False
) -> Symptom:
    """`out_of_memory` is whether the OOM killer has struck, or None if the kernel does not say."""
    number = delivery.number
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    if number == signal.SIGKILL:
        cause, why = _SIGKILLS[out_of_memory]
    elif delivery.overflowed_stack:
        cause, why = "stack_overflow", "a stack overflow"
    elif delivery.sender == pid and number != signal.SIGABRT:
        cause, why = "itself", "sent by itself"
    elif delivery.sender not in (None, pid):
        cause, why = "process", f"sent by process {delivery.sender}"
    else:
        cause, why = "fault", FAULTS.get(number) or signal.strsignal(number) or "it has no handler"
        if delivery.fault_address is not None:
            why += f", at {delivery.fault_address:#x}"
    is_fault, thread, clues = number in FAULTS, "", []
    fate = "Crashed" if is_fault else "Killed"
    if of_a_descendant:
        fate = f"A descendant {'crashed' if is_fault else 'was killed'}"
        clues.append(findings.OF_A_DESCENDANT)
    if is_fault and not delivery.in_main_thread:
        thread = " in a second thread"
        clues.append("second_thread")
    code = findings.CRASHED if is_fault else findings.KILLED
    values = {"signal": name, "cause": cause}
    return Symptom(f"{fate} with {name}{thread}: {why}", code, values, tuple(clues))
