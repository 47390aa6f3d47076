"""Says why a process died."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.core.findings import Finding, FindingKind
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
CLOSED_OUR_DESCRIPTORS = "Crashed: the test closed descriptors that pytest and its supervisor use"

OOM_KILLED = "the kernel's OOM killer struck, as memory ran out"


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


def explain_exit(status: int) -> tuple[FindingKind, str]:
    if status == HARNESS_EXIT_STATUS:
        return "harness", "Harness error: a kernel did not compile for the simulated GPU"
    if status == WIRE_LOST_STATUS:
        return "crash", CLOSED_OUR_DESCRIPTORS
    return "crash", f"Crashed: the process exited with status {status}"


def explain_signal(pid: int, delivery: Delivery, out_of_memory: bool | None) -> str:
    """`out_of_memory` is whether the OOM killer has struck, or None if the kernel does not say."""
    number = delivery.number
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    if number == signal.SIGKILL:
        cause = {
            True: OOM_KILLED,
            False: "sent by a process, and not by the OOM killer",
            None: "sent by a process or by the OOM killer; this kernel does not say which",
        }[out_of_memory]
    elif delivery.overflowed_stack:
        cause = "a stack overflow"
    elif delivery.sender is not None and (number != signal.SIGABRT or delivery.sender != pid):
        cause = "sent by " + ("itself" if delivery.sender == pid else f"process {delivery.sender}")
    else:
        cause = FAULTS.get(number) or signal.strsignal(number) or "it has no handler"
        if delivery.fault_address is not None:
            cause += f", at {delivery.fault_address:#x}"
    thread = "" if delivery.in_main_thread or number not in FAULTS else " in a second thread"
    return f"{'Crashed' if number in FAULTS else 'Killed'} with {name}{thread}: {cause}"
