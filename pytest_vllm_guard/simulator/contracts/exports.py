"""Puts a contract in the place of a C++ launcher that one of FlashInfer's modules exports.

All of FlashInfer's Python still runs. So does the launcher, if its download can be had.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.seams.targets import broken
from pytest_vllm_guard.simulator.contracts.contract import Contract, are_in_force
from pytest_vllm_guard.simulator.cuda import ledger

_exported: dict[str, dict[str, Exported]] = defaultdict(dict)


@dataclass(frozen=True)
class Exported(Contract):
    """Its seam is the function that gets the module, and its operation is the launcher's name."""

    source: str = ""
    """FlashInfer passes arguments by position, and this file of its `csrc/` has their names."""

    def install(self) -> None:
        if not _exported[self.seam]:
            seams.on_import("contracts_attention.package", lambda _: _wrap_getters(self.seam))
        _exported[self.seam][self.operation] = self

    def call(self, get_module: Callable[[], Any], *given: Any) -> None:
        def launch() -> None:
            with contextlib.suppress(NotChecked), explaining_shortages():  # of one kernel
                if (module := _if_it_can_be_had(get_module)) is not None:
                    getattr(module, self.operation)(*given)
                    return
            ledger.note_listed("FlashInfer", self.operation)

        names = _parameters_of(self.source, self.operation)
        if len(names) != len(given):
            raise broken(seams.table()[self.seam])
        self._stand_in(launch, dict(zip(names, given, strict=True)), {}, nothing=0)


class _Module:
    def __init__(self, seam: str, get: Callable[[], Any]) -> None:
        self._contracts, self._get = _exported[seam], get

    def __getattr__(self, name: str) -> Any:
        if name in self._contracts:
            return functools.partial(self._contracts[name].call, self._get)
        return getattr(self._get(), name)


def _wrap_getters(seam: str) -> None:
    """Several of FlashInfer's files define such a function, and others import it by name."""
    getter = seams.table()[seam].places[0].partition(":")[2]
    for name, module in list(sys.modules.items()):
        if module and name.startswith("flashinfer.") and getter in vars(module):
            seams.around(
                seam, lambda get: _Module(seam, get) if are_in_force() else get(), on=module
            )


@functools.cache
def _if_it_can_be_had(get_module: Callable[[], Any]) -> Any:
    with contextlib.suppress(NotChecked), explaining_shortages():
        return get_module()
    return None


@functools.cache
def _parameters_of(source: str, function: str) -> list[str]:
    text = (seams.get("contracts_attention.sources") / source).read_text()
    found = re.search(rf"^void {function}\((.*?)\) \{{", text, re.MULTILINE | re.DOTALL)
    listed = re.sub(r"<.*?>|//.*|/\*.*?\*/|=[^,]*", " ", found[1]) if found else ""
    return re.findall(r"(\w+)\s*(?:,|$)", listed)
