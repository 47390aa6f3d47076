"""Compiles only the CUTLASS kernels that are launched. Usage: splitting_nvcc.py NVCC ARGUMENT...

Each of FlashInfer's modules for Blackwell has dozens, and each kernel takes a minute. So each
launcher becomes a deferred part, as nvcc.py has them. All other files go to nvcc.py as they are.
"""

from __future__ import annotations

import hashlib
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

nvcc = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("nvcc.py"))))

# These files instantiate a launcher, by calling it.
CALLERS = {"fmha_cutlass_sm100.cu": "run_fmha_fwd", "cutlass_mla.cu": "runMla"}
# These only call launchers, which other files instantiate, one to a line.
PRODUCTS = re.compile(r"fp[48]_gemm_cutlass\.cu")
INSTANCES = re.compile(r"fp[48]_gemm_cutlass_\w+(_\d+){3}\.cu")
INSTANCE = re.compile(r"^\s*INSTAN\w+\((.*)\);?$", re.MULTILINE)

FORWARDER = """
template <typename... Types> struct GuardChoice {{}};
template <typename... Types, typename... Arguments>
cudaError_t guard_launcher(GuardChoice<Types...>, Arguments... arguments){body}
template <typename... Types, typename... Arguments>
cudaError_t guard_forward(Arguments... arguments) {{
  return guard_launcher(GuardChoice<Types...>(), arguments...);
}}
"""
BODY = """ {{
  {namespace}
  return {launcher}<Types...>(arguments...);
}}"""
# Before a product, every launcher is called with no tensors, to learn how much workspace it needs.
# None needs any, and the one that then runs would say so if it did.
ANSWER_NO_WORKSPACE = "mov %rdi, %rax; or %rsi, %rax; jnz 1f; ret; 1:"


def defer(command: list[str], source: Path, output: Path, name: str, text: str) -> None:
    """The name's end is what simulator/build/deferred.py looks for."""
    part = output.resolve().parent / f"cutlass_part_{name}.cu"
    if not part.exists() or part.read_text() != text:
        part.write_text(text)
    nvcc.defer(
        [*nvcc.replace(command, {str(source): str(part)}), f"-I{source.parent}"], part, output
    )


def defer_instances(command: list[str], source: Path, output: Path) -> None:
    text = source.read_text()
    for line in INSTANCE.finditer(text):
        name = "_".join(re.findall(r"bfloat16|half|\b\d+\b", line[1]))
        start, end = (INSTANCE.sub("", part) for part in (text[: line.start()], text[line.end() :]))
        defer(command, source, output, name, start + line[0] + end)
    nvcc.leave_empty(command, source, output)


def compile_caller(command: list[str], source: Path, output: Path) -> str | None:
    """The launcher is only declared, under another name, after the source's last header."""
    launcher, text = CALLERS[source.name], source.read_text()
    end = text.index("\n", text.rindex("\n#include ") + 1) + 1
    headers, redirection = text[:end], f"#define {launcher} guard_forward\n"
    caller = output.with_name(f"{source.stem}_caller.cu")
    caller.write_text(headers + FORWARDER.format(body=";") + redirection + text[end:])
    shutil.copystat(source, caller)  # with its time, or ninja would build it again
    forwarding = [*nvcc.replace(command, {str(source): str(caller)}), f"-I{source.parent}"]
    complaint: str | None = nvcc.compile_file(forwarding, source, output, has_kernels=False)
    if complaint is not None:
        return complaint
    namespace = "".join(re.findall(r"^using namespace .*;", text, re.MULTILINE))
    definition = FORWARDER.format(body=BODY.format(namespace=namespace, launcher=launcher))
    for symbol in nvcc.add_trampolines(output, r"_Z14guard_launcher\w*"):
        plain = subprocess.check_output(["c++filt", symbol], text=True)
        instance = f"template cudaError_t guard_launcher{plain[plain.index('(') :].strip()};\n"
        name = hashlib.sha256(symbol.encode()).hexdigest()[:16]
        defer(command, source, output, name, headers + definition + instance)
    return None


def compile_product_caller(command: list[str], source: Path, output: Path) -> str | None:
    complaint: str | None = nvcc.compile_file(command, source, output, has_kernels=False)
    if complaint is None:
        nvcc.add_trampolines(output, r"_Z\w*GemmKernelLauncher\w*", ANSWER_NO_WORKSPACE)
    return complaint


def main(command: list[str]) -> int:
    if "-c" in command and platform.machine() == "x86_64":
        source, output = (Path(nvcc.value_of(command, option)) for option in ("-c", "-o"))
        if INSTANCES.fullmatch(source.name):
            defer_instances(command, source, output)
            return 0
        if source.name in CALLERS or PRODUCTS.fullmatch(source.name):
            build = compile_caller if source.name in CALLERS else compile_product_caller
            return int(nvcc.compile_once_a_run(command, source, output, build))
    return int(nvcc.main(command))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
