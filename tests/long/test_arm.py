"""Our C and C++ on aarch64: built as the product builds them, and run on an emulated CPU.

On Debian, this needs g++-aarch64-linux-gnu and qemu-user.
"""

import ctypes
import os
import shutil
import signal
import struct
import subprocess

import pytest

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.isolation.crash_recorder import CrashRecorder
from pytest_vllm_guard.simulator.build.executor import SOURCES, build_executor
from pytest_vllm_guard.simulator.build.stand_in import build_libraries
from tests.simulator.test_executor import *  # noqa: F403
from tests.simulator.test_executor_arithmetic import *  # noqa: F403
from tests.support import executor_driver

CROSS = "aarch64-linux-gnu"
QEMU = ("qemu-aarch64", "-L", f"/usr/{CROSS}")


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """A folder, and a cache in it for which the product's compilers are the cross compilers."""
    assert shutil.which(f"{CROSS}-g++"), __doc__
    assert shutil.which(QEMU[0]), __doc__
    folder = tmp_path_factory.mktemp("arm")
    find_toolkit((9, 0)), find_toolkit((10, 0))  # remembered, so they must be this machine's
    variables = {"VLLM_GUARD_CACHE": str(folder / "cache")}
    for variable, compiler in {"CC": "gcc", "CXX": "g++"}.items():
        strict = folder / compiler
        strict.write_text(f'#!/bin/sh\nexec {CROSS}-{compiler} -Wall -Wextra -Werror "$@"\n')
        strict.chmod(0o755)
        variables[variable] = str(strict)
    with changed_variables(variables):
        yield folder


def program(folder, source, *flags):
    output = folder / source.stem
    subprocess.run([f"{CROSS}-g++", "-pthread", source, *flags, "-o", output], check=True)
    return output


@pytest.fixture(scope="module")
def executor(arm):
    source = CHECKOUT / "tests/support/executor_program.cpp"
    return program(arm, source, f"-I{SOURCES}", build_executor("no vectors"))


@pytest.fixture(autouse=True)
def _execute_on_arm(request, monkeypatch):
    """The executor's own tests, which are imported above, then run there."""

    def execute(job, values, arrays):
        blocks = [bytes(job), job.module, job.kernel, values.tobytes()]
        for index, array in arrays.items():
            blocks += [struct.pack("Q", executor_driver.address_of(index)), array.tobytes()]
        given = b"".join(struct.pack("Q", len(block)) + block for block in blocks)
        command = [*QEMU, request.getfixturevalue("executor")]
        done = subprocess.run(command, input=given, capture_output=True, timeout=300, check=False)
        assert done.returncode in range(len(executor_driver.ENDINGS)), done.stderr
        rest = done.stdout
        for array in arrays.values():
            ctypes.memmove(array.ctypes.data, rest, array.nbytes)
            rest = rest[array.nbytes :]
        return done.returncode, rest

    monkeypatch.setattr(executor_driver, "execute", execute)


def test_the_stand_in_answers(arm, write):
    folder = build_libraries(find_toolkit((10, 0)))
    source = """
        #include <cstdio>
        extern "C" int cudaMalloc(void**, size_t), cudaMemcpy(void*, const void*, size_t, int),
            nvmlDeviceGetName(void*, char*, unsigned);
        int main() {
          char name[96], back[96];
          void* device;
          return nvmlDeviceGetName(nullptr, name, 96) || cudaMalloc(&device, 96) ||
                 cudaMemcpy(device, name, 96, 1) || cudaMemcpy(back, device, 96, 2) ||
                 std::printf("%s", back) < 0;
        }
    """
    asks = program(arm, write(source, "asks.cpp"), *folder.glob("*.so.1"), f"-Wl,-rpath,{folder}")
    gpu = {"GUARD_SIMULATED_GPU": "12 1 48 102400 1536 24 1 1000000 NVIDIA GB10"}
    assert subprocess.check_output([*QEMU, asks], env=os.environ | gpu) == b"NVIDIA GB10"


@pytest.mark.parametrize(
    ("statement", "status"),
    [("return 7 / zero", 0), ("return *(volatile int*)(long)zero", -signal.SIGSEGV)],
)
def test_the_recorder_sees_a_crash_and_a_division_by_zero_is_none(
    arm, write, tmp_path, statement, status
):
    recorder = CrashRecorder.build(wanted=True)
    assert recorder.lack is None
    source = write(f"volatile int zero; int main() {{ {statement}; }}", "faults.cpp")
    (records := tmp_path / "records").mkdir()
    variables = recorder.environment({}, records)
    inside = [word for name in variables for word in ("-E", f"{name}={variables[name]}")]
    command = [*QEMU, *inside, program(arm, source)]
    assert subprocess.run(command, cwd=tmp_path, timeout=60, check=False).returncode == status
    written = "".join(path.read_text() for path in records.iterdir())
    assert (f"{arm}/faults" in written) == bool(status)
