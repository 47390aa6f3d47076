"""Puts up a fence, and reads what it refused. Its whole state is one folder.

`rules` lists paths, the most specific first, each after `+` if it may be written and `-` if not.
`trusts-code` exists if Python may run from below a `-`. Every other entry is a folder of symbolic
links, each of which is one note:

- `ports` maps each port that a fenced process asked for to the one that it got;
- `moved-sockets` maps the inode of each such socket to the port that it asked for;
- `segments` names what those processes made in /dev/shm;
- `hosts` names what the user lets them reach;
- `refused-addresses`, `refused-paths` and `refused-code` say what was stopped.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import site
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pytest_vllm_guard.core.cache import (
    build_once,
    cache_root,
    contents_of,
    fingerprint,
    run_compiler,
)
from pytest_vllm_guard.core.suites import PACKAGE
from pytest_vllm_guard.fence.inside import FOLDER_VARIABLE, TRUST

ALLOW_VARIABLE = "VLLM_GUARD_ALLOW"

_NATIVE = Path(__file__).with_name("native")
_C_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-O2", "-fPIC", "-fvisibility=hidden"),
    "-fno-delete-null-pointer-checks",
)
_REFUSALS = {
    "refused-addresses": "a connection to {}",
    "refused-paths": "a write to {}",
    "refused-code": "running {}",
}
_MOST_NAMED = 5
# CUDA, Triton and the other compilers keep what they build in these.
_CACHES_AT_HOME = (
    *(".cache", ".config/vllm", ".nv", ".triton", ".tilelang", ".humming", ".deep_gemm"),
    *(".cupy", ".ccache"),
)
_CACHE_VARIABLE = re.compile(r"HF_HOME|FLASHINFER_\w+_(BASE|DIR)|\w*CACHE(_(ROOT|DIR|PATH|HOME))?")


class Fence:
    def __init__(self, scratch: Path, named: Iterable[str], trusts_code: bool) -> None:
        """The fenced processes may write in `scratch`, and in the caches of whoever runs us.

        They write to no path in `named`, and run no Python from there unless `trusts_code`.
        """
        self._library = _build()
        self._folder = scratch / "fence"
        self.temporary = scratch / "t"  # short, as the path of a socket is
        self.temporary.mkdir()
        for kind in ("ports", "moved-sockets", "segments", "hosts", *_REFUSALS):
            (self._folder / kind).mkdir(parents=True)
        allowed = re.findall(r"[^,\s]+", os.environ.get(ALLOW_VARIABLE, ""))
        for host in {each for each in allowed if "/" not in each}:
            (self._folder / "hosts" / host).symlink_to("+")
        rules = {
            **dict.fromkeys(_resolved(_caches()), "+"),
            **dict.fromkeys(_resolved(named), "-"),
            **dict.fromkeys(_resolved([scratch, cache_root()]), "+"),
            **dict.fromkeys(_resolved(each for each in allowed if "/" in each), "+"),
        }
        ordered = (rules[path] + path for path in sorted(rules, key=len, reverse=True))
        (self._folder / "rules").write_bytes(b"".join(os.fsencode(f"{e}\0") for e in ordered))
        if trusts_code:
            (self._folder / TRUST).touch()

    def around(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that put a process, and all that it starts, behind this fence."""

        def joined(*parts: object) -> str:
            return os.pathsep.join(str(part) for part in parts if part)

        return {
            **variables,
            FOLDER_VARIABLE: str(self._folder),
            "LD_PRELOAD": joined(variables.get("LD_PRELOAD"), self._library),
            "PYTHONPATH": joined(Path(__file__).with_name("startup"), variables.get("PYTHONPATH")),
            "TMPDIR": str(self.temporary),
            "HF_HUB_DISABLE_XET": "1",  # its threads would not pass the gate of the hub's client
            "NCCL_SOCKET_IFNAME": "lo",
        }

    def keep_port(self, port: int) -> None:
        """A fenced server gets this very port, so that we can reach it from outside."""
        (self._folder / "ports" / str(port)).symlink_to(str(port))

    def refused(self) -> str | None:
        """Says what the fence has stopped so far, if anything, and how to let that through."""
        found = [form.format(what) for kind, form in _REFUSALS.items() for what in self._of(kind)]
        if not found:
            return None
        if len(found) > _MOST_NAMED:
            found[_MOST_NAMED:] = [f"{len(found) - _MOST_NAMED} more"]
        remedy = f"name a host or a path in {ALLOW_VARIABLE} if it is safe to touch"
        if any(self._of("refused-code")):
            remedy = "add --trust-code if the deployment's code may run here"
        return f"To keep production safe, we refused {', '.join(found)}; {remedy}"

    def refused_a_connection(self) -> bool:
        return any(self._of("refused-addresses"))

    def close(self) -> None:
        """Removes the shared memory that the fenced processes left. They must have ended."""
        with contextlib.suppress(FileNotFoundError):
            for segment in (self._folder / "segments").iterdir():
                Path("/dev/shm", segment.name).unlink(missing_ok=True)

    def _of(self, kind: str) -> Iterator[str]:
        for note in sorted((self._folder / kind).iterdir(), key=lambda e: e.lstat().st_mtime_ns):
            what = str(note.readlink())
            # A client may try before its server listens, and Python does without its bytecode.
            port = self._folder / "ports" / note.name.rpartition(":")[2]
            is_ours = kind == "refused-addresses" and port.is_symlink()
            if not is_ours and "/__pycache__" not in what:
                yield what


def _build() -> Path:
    def compile_into(folder: Path) -> None:
        sources = sorted(_NATIVE.glob("*.c"))
        run_compiler("CC", *_C_FLAGS, *sources, "-shared", "-ldl", "-o", folder / "libfence.so")

    name = fingerprint(contents_of(_NATIVE), _C_FLAGS, platform.platform())
    return build_once(f"fence/{name}", compile_into) / "libfence.so"


def _caches() -> Iterator[str | Path]:
    """Libraries also write beside their own code: bytecode, locks and compiled kernels."""
    yield from (Path.home() / name for name in _CACHES_AT_HOME)
    for name, value in os.environ.items():
        if _CACHE_VARIABLE.fullmatch(name) and value.startswith("/"):
            yield Path(value, ".cache") if name == "FLASHINFER_WORKSPACE_BASE" else value
    yield from (*site.getsitepackages(), site.getusersitepackages(), str(PACKAGE), "/proc")
    for package in ("vllm", "flashinfer"):  # either may be a checkout
        if found := importlib.util.find_spec(package):
            yield from found.submodule_search_locations or ()


def _resolved(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(path).rstrip("/") for path in paths]
