"""Lets FlashInfer download kernels as it does for a server, and notes when it is left without one.

FlashInfer still finds, fetches and verifies each file. We decide only whether it may try.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.download_marker import downloading
from pytest_vllm_guard.core.secrets import hide_in_log
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.hardware import kernel_repository

_LOADER = "flashinfer.jit.cubin_loader"
_OFF = "FLASHINFER_NO_DOWNLOAD"
_FORBIDDEN = f"{_OFF} is set; unset it"
_MIRROR = f"name a mirror in {kernel_repository.VARIABLE}"

_failures: list[str] = []
"""Each says why a download failed, and what would mend that."""
_shortages: list[str] = []
"""Each is a skip's reason, for a file that FlashInfer needed and did not get."""


@contextlib.contextmanager
def explaining_shortages() -> Iterator[None]:
    """Raises NotChecked in place of FlashInfer's complaint about a file that it could not get."""
    __tracebackhide__ = True
    _attach_on_import()
    earlier = len(_shortages)
    try:
        yield
    except Exception as error:
        if len(_shortages) > earlier and _comes_from_flashinfer(error):
            reason, _shortages[earlier:] = _shortages[earlier], []  # it explains no later error
            raise NotChecked(reason) from error
        raise


def _comes_from_flashinfer(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith("flashinfer.") for frame in frames)


@functools.cache
def _attach_on_import() -> None:
    seams.on_import("hardware.download", attach)


@functools.cache
def attach(loader: ModuleType) -> None:
    get = seams.find("hardware.get_artifact") or seams.get("hardware.get_cubin")
    loader.logger.addFilter(hide_in_log)  # it writes each address, password and all, to a file
    seams.around("hardware.download", _download)
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("flashinfer.")]
    for module, name in itertools.product(filter(None, modules), ("get_artifact", "get_cubin")):
        if vars(module).get(name) is get:  # they import it by name
            seams.around(f"hardware.{name}", _get, on=module)


def _get(get: Callable[..., bytes], name: str, *arguments: Any, **options: Any) -> bytes:
    """Returns no bytes for a missing file, which is how FlashInfer reports a failed download.

    Some releases raise instead, inside a callback, and their launcher then loads the last cubin.
    """
    earlier = len(_failures)
    try:
        if contents := get(name, *arguments, **options):
            return contents
        problem = (*_failures[earlier:], f"what arrived has the wrong checksum; {_MIRROR}")[0]
    except RuntimeError:
        if not os.environ.get(_OFF):
            raise
        problem = _FORBIDDEN
    except OSError as error:
        problem = f"it cannot be saved ({error.strerror}); name a folder in FLASHINFER_CUBIN_DIR"
    except ValueError:
        problem = f"{kernel_repository.VARIABLE} is no URL; correct it"
    # Releases differ on whether flashinfer-cubin or FLASHINFER_CUBIN_DIR decides this.
    folder = sys.modules[_LOADER].FLASHINFER_CUBIN_DIR
    _shortages.append(
        f"{'trtllm-gen' if 'trtllm' in name else 'FlashInfer'}'s kernels are a download, and "
        f"{problem}, or copy them from a connected machine to {folder}"
    )
    print(f"{name}: {_shortages[-1]}", file=sys.stderr)
    return b""


def _download(
    download: Callable[..., object], source: str, destination: str | Path, **options: Any
) -> bool:
    if os.environ.get(_OFF):  # older releases have no such switch
        _failures.append(_FORBIDDEN)
        return False
    with downloading():
        call = functools.partial(download, source, destination, **options)
        failure = kernel_repository.fetch(source, Path(destination), call)
    if failure:
        _failures.append(f"{failure}; {_MIRROR}")
    return not failure
