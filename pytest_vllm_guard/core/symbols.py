"""Turns the symbols of C++ functions and kernels into names that people read."""

from __future__ import annotations

import re
import shutil
import subprocess

_RETURN_TYPE = re.compile(r"^[\w:]+<.*?>::type (?=\w)")
_KERNEL_NAME = re.compile(r"cutlass::\w+(<[\w:]+){1,2}|\b(?!void\b|std::)[\w:.]+(?=[<(]|$)")


def readable_names(symbols: list[str]) -> list[str]:
    """Demangles and shortens symbols. Without c++filt, they stay mangled."""
    return [shorten(name) for name in full_names(symbols)]


def kernel_names(symbols: list[str]) -> list[str]:
    """Drops template arguments, but for CUTLASS, whose kernels are all one template."""
    plain = (name.replace("(anonymous namespace)::", "") for name in full_names(symbols))
    found = (_KERNEL_NAME.search(_RETURN_TYPE.sub("", name)) for name in plain)
    return [each[0] + ">" * each[0].count("<") if each else "unnamed" for each in found]


def shorten(function: str) -> str:
    """Drops template arguments, parameters, the return type and the compiler's suffixes."""
    text, count = function.replace("(anonymous namespace)::", ""), 1
    while count:
        text, count = re.subn(r"(?<!operator)(<[^<>]*>|\([^()]*\))|\[[^\[\]]*\]", "", text)
    words = [word for word in text.split() if word != "const"]
    name = words[-1] if words and "operator" not in text else " ".join(words)
    return re.sub(r"(\.(cold|part|isra|constprop|lto_priv|\d+))+$|@.*", "", name) or function


def full_names(names: list[str]) -> list[str]:
    if not any(name.startswith("_Z") for name in names) or not shutil.which("c++filt"):
        return names
    done = subprocess.run(
        ["c++filt", "--no-recurse-limit"],  # a kernel's symbol can be thousands of letters long
        input="\n".join(names),
        capture_output=True,
        errors="replace",
        check=False,
    )
    plain = done.stdout.splitlines()
    return plain if len(plain) == len(names) else names
