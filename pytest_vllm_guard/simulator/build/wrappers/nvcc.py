"""Compiles FlashInfer's unmodified sources for the simulated GPU. Usage: nvcc.py NVCC ARGUMENT...

Kernels are embedded as uncompressed PTX, for the executor. It saves time in four ways. Batch
prefill and MLA get no machine code, since no plan depends on their registers. A binding does not
read the kernels' headers. A module's usual kernels are compiled with their caller, so that the
headers are read once. And the file for any other mask mode waits until something calls into it:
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
from collections.abc import Callable
from pathlib import Path

Build = Callable[[list[str], Path, Path], "str | None"]

COMPILE_NOW = "--guard-compile-now"
MASK_MODE_FILE = re.compile(r"(batch|single)_prefill\w*_kernel_mask_\d+\.cu")
BINDING_FILE = re.compile(r"\w*(binding|pybind)\.cu")
DISPATCH_FILE = re.compile(r"batch_prefill(_fp8)?(_sm90)?\.cu|batch_mla(_sm90)?_plan\.cu")
JOINED = {
    "batch_decode.cu": ["batch_decode_kernel.cu"],
    "batch_mla_plan.cu": ["batch_mla_run.cu"],
    "batch_prefill.cu": [
        "batch_prefill_paged_kernel_mask_0.cu",
        "batch_prefill_paged_kernel_mask_1.cu",
        "batch_prefill_ragged_kernel_mask_1.cu",
    ],
    "single_decode.cu": ["single_decode_kernel.cu"],
}
INSTANCE = re.compile(r"^template cudaError_t\s+(\w+)<", re.MULTILINE)
DEPENDENCIES = ("-MF", "--dependency-output")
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
  {first}
  lea .Lentry{index}(%rip), %r11
  jmp *guard_call_deferred@GOTPCREL(%rip)
"""


def value_of(command: list[str], *options: str) -> str:
    return next(command[index + 1] for index, word in enumerate(command) if word in options)


def replace(command: list[str], changes: dict[str, str]) -> list[str]:
    return [changes.get(word, word) for word in command]


def can_defer(source: Path) -> bool:
    return platform.machine() == "x86_64" and bool(MASK_MODE_FILE.fullmatch(source.name))


def defer(command: list[str], source: Path, output: Path) -> None:
    """Leaves a build file that makes this source into a library."""
    module = output.resolve().parent
    part = module / "deferred" / source.stem
    part.mkdir(parents=True, exist_ok=True)
    later = replace(command, {str(output): "part.o", value_of(command, *DEPENDENCIES): "part.d"})
    compile_part = shlex.join([sys.executable, "-I", "-S", __file__, COMPILE_NOW, *later])
    link = f"{CXX} -shared part.o -Wl,--no-as-needed {module / module.name}.so -o part.so"
    (part / "build.ninja").write_text(
        "rule part\n"
        f"  command = {compile_part.replace('$', '$$')} && {link}\n"
        "  depfile = part.d\n"
        "  deps = gcc\n"
        f"build part.so: part {source}\n"
    )


def leave_empty(command: list[str], source: Path, output: Path) -> None:
    Path(value_of(command, *DEPENDENCIES)).write_text(f"{output}: {source}\n")
    subprocess.run(
        [CXX, "-c", "-x", "assembler", "-Wa,--noexecstack", os.devnull, "-o", output], check=True
    )


def add_trampolines(
    output: Path, pattern: str = r"_ZN10flashinfer\w*MaskMode\w*", first: str = ""
) -> list[str]:
    """Defines each function that a deferred file would have, as a jump into the stand-in."""
    listing = subprocess.run(["nm", "-u", output], capture_output=True, text=True, check=True)
    symbols = re.findall(rf"\b{pattern}", listing.stdout)
    if not symbols:
        return []
    assembly = output.with_suffix(".s")
    assembly.write_text(
        '.section .note.GNU-stack, "", @progbits\n'
        f'.data\n.Lfolder: .asciz "{output.resolve().parent / "deferred"}"\n'
        + "".join(
            TRAMPOLINE.format(index=i, symbol=symbol, first=first)
            for i, symbol in enumerate(symbols)
        )
    )
    merge_into(output, assembly)
    return symbols


def merge_into(output: Path, *others: Path) -> None:
    merged = output.with_suffix(".merged")
    subprocess.run([CXX, "-r", "-nostdlib", output, *others, "-o", merged], check=True)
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


def compile_file(command: list[str], source: Path, output: Path, has_kernels: bool) -> str | None:
    """Returns the compiler's complaint, if it fails."""
    needs_registers = has_kernels and not source.name.startswith(
        ("batch_prefill", "batch_mla", "cutlass_part")
    )
    if has_kernels:
        command = with_ptx(command, keep_machine_code=needs_registers)
    else:
        command = [*command, *skip_device_code(command[0])]
    result = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
    if result.returncode:
        return result.stderr
    if needs_registers:
        write_resources(result.stderr, output)
    return None


def compile_alone(command: list[str], source: Path, output: Path) -> str | None:
    if BINDING_FILE.fullmatch(source.name):
        # Only glue. Elsewhere -O3 stays: it decides whether a division by zero traps.
        command = replace(command, {"-O3": "-O0"})
        if compile_as_plain_cxx(command, source, output):
            return None
    is_host_code = BINDING_FILE.fullmatch(source.name) or DISPATCH_FILE.fullmatch(source.name)
    return compile_file(command, source, output, has_kernels=not is_host_code)


def joined_to(source: Path) -> list[Path]:
    if "dtype_q_e4m3" in source.parent.name:  # FA2 plans for fp8 queries, and most GPUs stop there
        return []
    return [path for name in JOINED.get(source.name, ()) if (path := source.parent / name).exists()]


def is_joined(source: Path) -> bool:
    leaders = (source.with_name(name) for name in JOINED)
    return any(each.exists() and source in joined_to(each) for each in leaders)


def compile_as_one(command: list[str], source: Path, output: Path) -> bool:
    """The caller knows the templates by other names, or it would compile every variant of them."""
    first, *others = joined = joined_to(source)
    templates = {name for path in joined for name in INSTANCE.findall(path.read_text())}
    aliases = {name: name.swapcase() for name in sorted(templates)}
    lines = [f'#include "{first.name}"']
    for index, path in enumerate(others):  # each defines this constant
        lines += [f"#define use_custom_mask use_custom_mask_{index}", f'#include "{path.name}"']
        lines += ["#undef use_custom_mask"]
    lines += [f"#define {name} {alias}" for name, alias in aliases.items()]
    whole = output.with_name(f"{source.stem}_joined.cu")
    whole.write_text("\n".join([*lines, f'#include "{source.name}"', ""]))
    shutil.copystat(source, whole)  # with its time, or ninja would build it again
    command = [*replace(command, {str(source): str(whole)}), f"-I{source.parent}"]
    if compile_file(command, source, output, has_kernels=True) is not None:
        return False
    for name, alias in aliases.items():
        output.write_bytes(output.read_bytes().replace(alias.encode(), name.encode()))
    merge_into(output)  # the linker matches those symbols up
    return True


def compile_joined(command: list[str], source: Path, output: Path) -> str | None:
    if compile_as_one(command, source, output):
        return None
    # Their names may clash, or a kernel may not compile that nothing will launch.
    parts = {
        path: output.with_suffix(f".{path.stem}.o")
        for path in joined_to(source)
        if not can_defer(path)
    }
    dependencies, listed = Path(value_of(command, *DEPENDENCIES)), []
    for path, part in {**parts, source: output}.items():
        apart = replace(command, {str(source): str(path), str(output): str(part)})
        if (complaint := compile_alone(apart, path, part)) is not None:
            return complaint
        listed.append(dependencies.read_text().partition(":")[2].strip())
    dependencies.write_text(f"{output}: {' '.join(listed)}\n")
    merge_into(output, *parts.values())
    return None


def compile_once_a_run(
    command: list[str], source: Path, output: Path, build: Build | None = None
) -> int:
    """Hundreds of cases may need a file that does not compile. Only the first waits to learn it."""
    failure = output.with_suffix(".failed")
    this_run = os.environ.get("VLLM_GUARD_RUN", str(os.getpid())) + "\n"
    if failure.exists() and (earlier := failure.read_text()).startswith(this_run):
        sys.stderr.write(earlier.removeprefix(this_run))
        return 1
    build = build or (compile_joined if joined_to(source) else compile_alone)
    complaint = build(command, source, output)
    if complaint is None:
        return 0
    sys.stderr.write(complaint)
    failure.write_text(this_run + complaint)
    return 1


def main(command: list[str]) -> int:
    now = command[0] == COMPILE_NOW
    command = command[1:] if now else command
    if "-c" not in command:
        os.execv(command[0], command)
    source, output = Path(value_of(command, "-c")), Path(value_of(command, "-o"))
    if now:
        return compile_once_a_run(command, source, output)
    if can_defer(source):
        defer(command, source, output)
    if can_defer(source) or is_joined(source):
        leave_empty(command, source, output)
        return 0
    status = compile_once_a_run(command, source, output)
    if status == 0 and any(map(can_defer, source.parent.iterdir())):
        add_trampolines(output)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
