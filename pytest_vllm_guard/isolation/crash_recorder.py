"""Builds the crash recorder from native/, and preloads it into every isolated process."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import platform
import signal
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.isolation.processes import libc

NATIVE = Path(__file__).with_name("native")
C_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread")

# These must match native/crash_recorder.h.
STACKS_SIGNAL = signal.SIGRTMIN + 7
_PYTHON_STACKS_SIGNAL = signal.SIGRTMIN + 8
_VARIABLE = "PYTEST_GUARD_CRASH_RECORDER"


@dataclass(frozen=True)
class CrashRecorder:
    library: Path | None
    lack: str | None = None
    """This says why there is no library."""

    @classmethod
    def build(cls, wanted: bool) -> CrashRecorder:
        if not wanted:
            return cls(None, "--guard-no-preload was given")
        sources = sorted(NATIVE.iterdir())
        inputs = ([path.read_bytes() for path in sources], C_FLAGS, platform.platform())

        def compile_into(folder: Path) -> None:
            # A static unwinder keeps us from loading a libgcc_s ahead of the program's own.
            linking = ("-shared", "-static-libgcc", "-Wl,-z,now,--exclude-libs,ALL", "-ldl")
            files = (path for path in sources if path.suffix == ".c")
            run_compiler("CC", *C_FLAGS, *files, *linking, "-o", folder / "libcrash_recorder.so")

        try:
            folder = build_once(f"crash-recorder/{fingerprint(*inputs)}", compile_into)
        except SetupError as error:
            return cls(None, str(error))
        return cls(folder / "libcrash_recorder.so")

    def environment(self, base: Mapping[str, str], records: Path) -> dict[str, str]:
        if self.library is None:
            return dict(base)

        def joined(*parts: object) -> str:
            return ":".join(str(part) for part in parts if part)

        return {
            **base,
            _VARIABLE: joined(os.getpid(), records),
            "LD_PRELOAD": joined(base.get("LD_PRELOAD"), self.library),
            "PYTHONPATH": joined(Path(__file__).with_name("startup"), base.get("PYTHONPATH")),
            # A program built with AddressSanitizer would refuse to start behind our library.
            "ASAN_OPTIONS": joined("verify_asan_link_order=0", base.get("ASAN_OPTIONS")),
        }


def unrecorded(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for a process whose children's deaths are no business of a test's."""
    return {name: value for name, value in variables.items() if name != _VARIABLE}


def stop_recording() -> None:
    """From now on, no death of this process or of its descendants is put down to a test."""
    os.environ.pop(_VARIABLE, None)
    getattr(libc, "guard_stop_recording", lambda: None)()
    faulthandler.disable()


@contextlib.contextmanager
def recording_an_exit() -> Iterator[None]:
    record_exit_of = getattr(libc, "guard_record_exit_of", lambda _: None)
    record_exit_of(os.getpid())
    try:
        yield
    finally:
        record_exit_of(0)


def records_of_this_process() -> Path:
    """Returns the folder of records. Without the crash recorder, that path is no folder."""
    return Path(os.environ.get(_VARIABLE, "").partition(":")[2] or os.devnull)


def watch_this_process(preloaded: bool, records: str) -> None:
    """Sets up Python stack traces. Without the crash recorder, faulthandler writes them."""
    if preloaded:
        faulthandler.disable()  # pytest's would get the signal first, and hide its cause
        faulthandler.register(_PYTHON_STACKS_SIGNAL, 2)
        return
    path = f"{records}/{time.monotonic_ns()}-{os.getpid()}.python"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(descriptor)
    faulthandler.register(STACKS_SIGNAL, descriptor)
