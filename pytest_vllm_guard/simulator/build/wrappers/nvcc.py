"""Compiles FlashInfer's unmodified sources for the simulated GPU. Usage: nvcc.py NVCC ARGUMENT...

Kernels are embedded as uncompressed PTX, for the executor. It saves time in three ways. Batch
prefill and MLA get no machine code, since no plan depends on their registers. A binding does not
read the kernels' headers. And the file for each mask mode waits until something calls into it:
simulator/build/deferred.py then builds it.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

COMPILE_NOW = "--guard-compile-now"
MASK_MODE_FILE = re.compile(r"(batch|single)_prefill\w*_kernel_mask_\d+\.cu")
BINDING_FILE = re.compile(r"\w*(binding|pybind)\.cu")
DISPATCH_FILE = re.compile(r"batch_prefill(_fp8)?(_sm90)?\.cu|batch_mla(_sm90)?_plan\.cu")
MACRO = re.compile(r"^#define (?:.*\\\n)*.*", re.MULTILINE)
MACHINE_CODE = re.compile(r"(-gencode=arch=(compute_\w+)),code=sm_\w+")
COMPRESSION = re.compile(r"-Xfatbin=-compress-all|--compress-mode=.*")
CXX = os.environ.get("CXX", "c++")

TRAMPOLINE = """
  .data
  .balign 8
.Lentry{index}: .quad 0, .Lname{index}, .Lfolder
.Lname{index}: .asciz "{symbol}"
  .text
  .weak {symbol}
  .hidden {symbol}
{symbol}:
  lea .Lentry{index}(%rip), %r11
  jmp *guard_call_deferred@GOTPCREL(%rip)
"""


def value_of(command: list[str], *options: str) -> str:
    return next(command[index + 1] for index, word in enumerate(command) if word in options)


def replace(command: list[str], changes: dict[str, str]) -> list[str]:
    return [changes.get(word, word) for word in command]


def can_defer(source: Path) -> bool:
    return platform.machine() == "x86_64" and bool(MASK_MODE_FILE.fullmatch(source.name))


def defer(command: list[str], source: Path) -> None:
    """Leaves an empty object, and a build file that makes the real one into a library."""
    output = value_of(command, "-o")
    dependencies = value_of(command, "-MF", "--dependency-output")
    module = Path(output).resolve().parent
    part = module / "deferred" / source.stem
    part.mkdir(parents=True, exist_ok=True)
    later = replace(command, {output: "part.o", dependencies: "part.d"})
    compile_part = shlex.join([sys.executable, "-I", "-S", __file__, COMPILE_NOW, *later])
    link = f"{CXX} -shared part.o -Wl,--no-as-needed {module / module.name}.so -o part.so"
    (part / "build.ninja").write_text(
        "rule part\n"
        f"  command = {compile_part.replace('$', '$$')} && {link}\n"
        "  depfile = part.d\n"
        "  deps = gcc\n"
        f"build part.so: part {source}\n"
    )
    Path(dependencies).write_text(f"{output}: {source}\n")
    subprocess.run(
        [CXX, "-c", "-x", "assembler", "-Wa,--noexecstack", os.devnull, "-o", output], check=True
    )


def add_trampolines(output: Path) -> None:
    """Defines each function that a deferred file would have, as a jump into the stand-in."""
    listing = subprocess.run(["nm", "-u", output], capture_output=True, text=True, check=True)
    symbols = re.findall(r"\b_ZN10flashinfer\w*MaskMode\w*", listing.stdout)
    if not symbols:
        return
    assembly = output.with_suffix(".s")
    assembly.write_text(
        '.section .note.GNU-stack, "", @progbits\n'
        f'.data\n.Lfolder: .asciz "{output.resolve().parent / "deferred"}"\n'
        + "".join(TRAMPOLINE.format(index=i, symbol=symbol) for i, symbol in enumerate(symbols))
    )
    merged = output.with_suffix(".merged")
    subprocess.run([CXX, "-r", "-nostdlib", output, assembly, "-o", merged], check=True)
    merged.replace(output)


def write_resources(report: str, output: Path) -> None:
    """Keeps each kernel's registers and static shared memory, which decide its occupancy."""
    rows = []
    for entry in report.split("Compiling entry function '")[1:]:
        if used := re.search(r"Used (\d+) registers(?:.*?(\d+) bytes smem)?", entry):
            name = entry.partition("'")[0]
            rows.append(f"{name} {used[1]} {used[2] or 0}\n")
    output.with_suffix(".resources").write_text("".join(rows))


def skip_device_code(nvcc: str) -> list[str]:
    usage = subprocess.run([nvcc, "--help"], capture_output=True, text=True, check=False).stdout
    return ["-fdevice-syntax-only"] if "fdevice-syntax-only" in usage else []


def with_ptx(command: list[str], keep_machine_code: bool) -> list[str]:
    words = []
    for word in command:
        if target := MACHINE_CODE.fullmatch(word):
            words += [f"{target[1]},code={target[2]}", *([word] if keep_machine_code else [])]
        elif not COMPRESSION.fullmatch(word):
            words.append(word)
    return [*words, "--no-compress", *(["--resource-usage"] if keep_machine_code else [])]


def compile_as_plain_cxx(command: list[str], binding: Path, output: Path) -> bool:
    """A binding only declares and exports functions, so its configuration's macros may suffice."""
    folder = output.parent / "binding"
    folder.mkdir(exist_ok=True)
    copy = folder / f"{binding.stem}.cpp"
    shutil.copy2(binding, copy)  # with its time, or ninja would build it again
    for configuration in binding.parent.glob("*_config.inc"):
        macros = MACRO.findall(configuration.read_text())
        (folder / configuration.name).write_text("\n".join(["#include <cuda_runtime.h>", *macros]))
        shutil.copystat(configuration, folder / configuration.name)
    plain = replace(command, {str(binding): str(copy)})
    return subprocess.run(plain, stderr=subprocess.DEVNULL, check=False).returncode == 0


def compile_once_a_run(command: list[str], source: Path, output: Path) -> int:
    """Hundreds of cases may need a file that does not compile. Only the first waits to learn it."""
    failure = output.with_suffix(".failed")
    this_run = os.environ.get("VLLM_GUARD_RUN", str(os.getpid())) + "\n"
    if failure.exists() and (earlier := failure.read_text()).startswith(this_run):
        sys.stderr.write(earlier.removeprefix(this_run))
        return 1
    needs_registers = False
    if BINDING_FILE.fullmatch(source.name):
        # Only glue. Elsewhere -O3 stays: it decides whether a division by zero traps.
        command = replace(command, {"-O3": "-O0"})
        if compile_as_plain_cxx(command, source, output):
            return 0
    if BINDING_FILE.fullmatch(source.name) or DISPATCH_FILE.fullmatch(source.name):
        command = [*command, *skip_device_code(command[0])]
    else:
        needs_registers = not source.name.startswith(("batch_prefill", "batch_mla"))
        command = with_ptx(command, keep_machine_code=needs_registers)
    result = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
    if result.returncode:
        sys.stderr.write(result.stderr)
        failure.write_text(this_run + result.stderr)
    elif needs_registers:
        write_resources(result.stderr, output)
    return result.returncode


def main(command: list[str]) -> int:
    now = command[0] == COMPILE_NOW
    command = command[1:] if now else command
    if "-c" not in command:
        os.execv(command[0], command)
    source, output = Path(value_of(command, "-c")), Path(value_of(command, "-o"))
    if can_defer(source) and not now:
        defer(command, source)
        return 0

    status = compile_once_a_run(command, source, output)
    if status == 0 and not now and any(map(can_defer, source.parent.iterdir())):
        add_trampolines(output)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
