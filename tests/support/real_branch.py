"""Takes `rehearse`'s branch for real GPUs through vLLM's own executor and workers.

The CPU platform plays a machine with two GPUs. Run with an act and the server's command line, this
prints that act's manifest.
"""

import os
import subprocess
import sys
import tempfile

import msgspec

from pytest_vllm_guard.deployment import commands
from pytest_vllm_guard.engine.acts import Acts
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator import cpu_platform

DRIVER = "int cuDriverGetVersion(int* v) { return *v = 99000, 0; } int cuInit() { return 0; }"

if __name__ == "__main__":
    os.environ.update(cpu_platform.variables())
    del os.environ["VLLM_WORKER_MULTIPROC_METHOD"]  # so that workers start as a server's do
    gpu = GpuTarget("h100", "NVIDIA H100", (9, 0), 81559, simulated=False, count=2)
    command = commands.from_words(sys.argv[2:], None)
    with tempfile.TemporaryDirectory() as folder:
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(build, input=DRIVER, text=True, check=True)
        os.environ["LD_LIBRARY_PATH"] = ":".join(
            filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])
        )
        found = Acts(command, gpu, 0, lambda _: None, shows_log=True).rehearse(sys.argv[1])
    print(msgspec.json.encode(found.rehearsal or found.miniature).decode())
