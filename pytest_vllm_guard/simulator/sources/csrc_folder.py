"""Finds the `csrc/` that goes with the installed vLLM."""

from __future__ import annotations

import contextlib
import email
import importlib.util
import zlib
from pathlib import Path, PurePosixPath

from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.installed import versions

HELP = "a checkout of vLLM or its source distribution, for its C++ kernels"
_REMEDY = "name a checkout of vLLM, or the source distribution of the installed release"
_WANTED = ("csrc", "CMakeLists.txt", "PKG-INFO")
_MOST_BYTES = 256 << 20


def find_csrc(given: Path | None, *nearby: Path) -> Path | None:
    """With none given, it is in one of the `nearby` folders, or where vLLM is installed from."""
    installed = importlib.util.find_spec("vllm")
    homes = [Path(installed.origin).parents[1]] if installed and installed.origin else []
    if given is None:
        folder = next(filter(_has_kernels, (*nearby, *homes)), None)
    else:
        folder = _unpacked(given) if given.is_file() else given.resolve()
        if not _has_kernels(folder):
            raise SetupError(f"{given} has no csrc/ with vLLM's torch_bindings.cpp; {_REMEDY}")
    if folder is None:
        return None
    if folder not in homes:  # an editable install may give itself any version
        _refuse_another_release(folder, given or folder)
    return folder / "csrc"


def _has_kernels(folder: Path) -> bool:
    return any(any(folder.glob(f"csrc/{below}torch_bindings.cpp")) for below in ("", "*/"))


def _refuse_another_release(folder: Path, named: Path) -> None:
    """Its kernels would get the arguments of other launchers, and fail for no fault of theirs."""
    with contextlib.suppress(OSError):  # a checkout names no release
        theirs = email.message_from_bytes((folder / "PKG-INFO").read_bytes()).get("Version", "")
        ours = versions().get("vllm", theirs)
        if theirs.partition("+")[0] != ours.partition("+")[0]:
            raise SetupError(f"{named} is of vLLM {theirs}, but {ours} is installed; {_REMEDY}")


def _unpacked(archive: Path) -> Path:
    status = archive.stat()
    name = fingerprint(archive.resolve(), status.st_size, status.st_mtime_ns)
    return build_once(f"sources/{name}", lambda folder: unpack(archive, folder))


def unpack(archive: Path, folder: Path) -> None:
    import tarfile  # here, so that a run which does not use this plugin never waits for it

    room = _MOST_BYTES
    try:
        with tarfile.open(archive) as packed:
            for member in packed:
                parts = PurePosixPath(member.name).parts[1:]
                if not (member.isfile() and parts and parts[0] in _WANTED) or ".." in parts:
                    continue
                if (room := room - member.size) < 0:
                    raise tarfile.ReadError(f"its csrc/ has more than {_MOST_BYTES >> 20} MiB")
                path, content = folder.joinpath(*parts), packed.extractfile(member)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read() if content else b"")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        reason = str(error).partition(":\n")[0]
        raise SetupError(f"cannot unpack {archive} ({reason}); {_REMEDY}") from None
