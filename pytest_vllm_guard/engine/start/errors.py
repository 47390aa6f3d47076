"""Says whose fault an error is, and finds its root."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError, SetupError
from pytest_vllm_guard.core.findings import (
    SIMULATED_DISPATCH,
    Finding,
    blame,
    message_of,
    shorten_paths,
)
from pytest_vllm_guard.core.suites import PACKAGE
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.start import packages
from pytest_vllm_guard.simulator.build.compilers import explain_build_failure
from pytest_vllm_guard.simulator.cuda import ledger

_LONGEST_MESSAGE = 600
_LONGEST_DETAIL = 20_000
_BELOW_VLLM = re.compile(r"(torch|triton|pydantic|numpy)/|[\w.]+\.py$|/")
_SHORTAGES = {
    seams.table()["start.no_host_memory"].pattern: "this machine ran out of memory",
    r"No space left on device|Disk quota exceeded": "a disk of this machine is full",
    r"Read-only file system": "a folder of this machine is read-only",
    r"Too many open files|can't start new thread": "this machine's limits (ulimit) are too low",
}
# These files hand memory from rank to rank. The rest of that folder checks and launches.
_MEETS_OTHER_RANKS = re.compile(
    r"/flashinfer/comm/(mnnvl|cuda_ipc|fd_exchange|comm_backend|nvshmem|torch_symmetric_memory)\.py"
)


@dataclass
class Explained(Exception):
    """An error in words, which can pass from one process to another."""

    finding: Finding
    detail: str

    def __reduce__(self) -> tuple[type[Explained], tuple[Finding, str]]:
        return Explained, (self.finding, self.detail)


class Refused(CheckFailed):
    """It puts a process's error down to an input of the deployment, so it outranks that error."""


def explain(error: BaseException, is_simulated: bool) -> Explained:
    """The finding's kind is `harness` if the error says nothing about vLLM."""
    if is_simulated:
        ledger.doubt_unfinished_kernels()
    chain = _chain_of(error)
    root, doubt = chain[-1], ledger.take_doubt()
    if isinstance(root, Explained):
        return root
    detail = shorten_paths("".join(traceback.format_exception(error)))[-_LONGEST_DETAIL:]
    if ours := next(
        (e for e in chain if isinstance(e, HarnessError | NotChecked | SetupError)), None
    ):
        return Explained(Finding("harness", str(ours)), detail)
    if isinstance(root, CheckFailed):
        finding, why = Finding.of_check(root), None
        detail = detail if _frame_of(chain) else shorten_paths(str(root))  # our frames say nothing
    else:
        text = _message(root)
        if root is not error and isinstance(root, _out_of_memory()):
            text = f"{_message(error)} ({text})"  # vLLM says what it was doing, and what would help
        finding = Finding("exception", text, _frame_of(chain))
        lacks = (lack_of_this_machine(type(each).__name__, str(each)) for each in chain)
        why = next(filter(None, lacks), None) or _why_it_is_ours(root, is_simulated)
    if not (why or isinstance(root, _out_of_memory())):
        why = doubt
    return Explained(Finding("harness", f"{why}: {finding}") if why else finding, detail)


def lack_of_this_machine(type_name: str, text: str) -> str | None:
    """Names what this machine lacks, if the error is about its RAM, disk, limits or packages."""
    line = f"{type_name.rpartition('.')[2]}: {text}"
    for pattern, lack in _SHORTAGES.items():
        if re.search(pattern, line):
            return lack
    module = seams.pattern("start.no_module").search(text)
    return packages.asked_for(ModuleNotFoundError(text, name=module[1] if module else None))


def is_of_dynamo(error: BaseException) -> bool:
    """Dynamo traces a model before vLLM's compiler is called."""
    return type(error).__module__ == "torch._dynamo.exc"


def _chain_of(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := _cause_of(chain[-1])) and cause not in chain:
        chain.append(cause)
    return chain


def _cause_of(error: BaseException) -> BaseException | None:
    frames = traceback.extract_tb(error.__traceback__)
    if any(each.name == "capture_end" for each in frames):  # it fails of what went wrong before
        return error.__context__
    # torch.compile keeps the error of its backend in an attribute.
    return getattr(error, "inner_exception", None) or error.__cause__


def _out_of_memory() -> type[Exception]:
    import torch

    kind: type[Exception] = torch.OutOfMemoryError
    return kind


def _message(error: BaseException) -> str:
    text = shorten_paths(message_of(error))
    return seams.pattern("start.torchs_advice").split(text)[0][:_LONGEST_MESSAGE]


def _frame_of(chain: list[BaseException]) -> str:
    """Names the innermost frame of vLLM, or of a library of kernels that it called."""
    frames = [
        (frame.filename, frame.name)
        for error in reversed(chain)
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if not Path(frame.filename).is_relative_to(PACKAGE)
    ]
    return blame(f for f in frames if not _BELOW_VLLM.match(shorten_paths(f[0]))) or blame(frames)


def _why_it_is_ours(root: BaseException, is_simulated: bool) -> str | None:
    frames = traceback.extract_tb(root.__traceback__)
    path = Path(frames[-1].filename if frames else "")
    is_torchs = str(path).endswith(SIMULATED_DISPATCH)
    is_torchs &= not isinstance(root, AttributeError | TypeError)
    if path.is_relative_to(PACKAGE) and not is_torchs:
        return "pytest-vllm-guard does not recognise this release's API"
    if not is_simulated:
        return None
    called = (frame.filename for frame in frames if frame.name != "<module>")
    if any(map(_MEETS_OTHER_RANKS.search, called)):
        return "FlashInfer's all-reduce needs its other ranks"
    if seams.pattern("simulator.ninja_failed").search(str(root)):
        return explain_build_failure(str(root))
    if re.search(r"'_?(Unbuilt\w*|\w+edBuffer)'", str(root)) or (
        ledger.follows_a_listed_call() and not isinstance(root, _out_of_memory())
    ):
        return "this followed a call into a library that is not built for a simulated GPU"
    return None
