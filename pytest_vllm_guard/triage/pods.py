"""Keeps apart the pods whose lines are mixed in one file."""

from __future__ import annotations

import functools
from collections import Counter

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.triage.kernel_log import KernelLog
from pytest_vllm_guard.triage.lines import Line
from pytest_vllm_guard.triage.server_log import ServerLog

_MOST_PODS = 10_000
_Wish = tuple[str, ...] | None


class Pods:
    """Implements scanning's `Listener`, and wants each line that any pod wants."""

    def __init__(self, kernel: KernelLog, file: str) -> None:
        self._kernel, self._file = kernel, file
        self._last = ServerLog(kernel, file, "")
        self.logs = {"": self._last}
        self._wish_of: dict[str, _Wish] = {"": self._last.wanted()}
        self._wishes = Counter(self._wish_of.values())
        self._for_a_new_pod = self._last.wanted()

    def wanted(self) -> _Wish:
        if len(self.logs) == 1:
            return self._wish_of[""]
        return None if None in self._wishes else _union(frozenset(self._wishes))

    def meet(self, name: str, pid: int) -> None:
        """The line was not parsed, so its pod is unknown unless there is only one."""
        if len(self.logs) <= 2:
            self._last.meet(name, pid)

    def hear(self, line: Line) -> None:
        if line.pod not in self.logs:
            if len(self.logs) > _MOST_PODS:
                raise SetupError(f"{self._file} is of more than {_MOST_PODS:,} pods; give fewer")
            self.logs[line.pod] = ServerLog(self._kernel, self._file, line.pod)
            self._wish_of[line.pod] = self._for_a_new_pod
            self._wishes[self._for_a_new_pod] += 1
        self._last = self.logs[line.pod]
        self._last.hear(line)
        if (wish := self._last.wanted()) != (earlier := self._wish_of[line.pod]):
            self._wish_of[line.pod] = wish
            self._wishes += Counter({wish: 1, earlier: -1})


@functools.cache
def _union(wishes: frozenset[_Wish]) -> tuple[str, ...]:
    return tuple(sorted({pattern for wish in wishes for pattern in wish or ()}))
