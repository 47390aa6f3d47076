"""Shares a machine's GPUs among xdist's workers."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from pytest_vllm_guard.core.cache import build_once, fingerprint


class GpuShare:
    """Holds one worker's share. Workers agree through file locks, which end with their holder."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._uuids = uuids
        self._folder = build_once(f"gpu-locks/{fingerprint(sorted(uuids))}", lambda _: None)
        self._held = contextlib.ExitStack()
        # xdist's worker number would not do, as it counts workers on other machines too.
        self._seat = next(n for n in itertools.count() if self._try(self._held, f"seat{n}"))

    def gpus(self, count: int) -> list[str]:
        return [self._uuids[(self._seat + step) % len(self._uuids)] for step in range(count)]

    @contextlib.contextmanager
    def use(self, count: int, exclusive: bool, on_wait: Callable[[], None]) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            # One worker at a time takes its GPUs, so that none starves and no two deadlock.
            with contextlib.ExitStack() as queue:
                fcntl.flock(self._open(queue, "queue"), fcntl.LOCK_EX)
                mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
                for uuid in self.gpus(count):
                    if not self._try(locks, uuid, mode):
                        on_wait()
                        fcntl.flock(self._open(locks, uuid), mode)
            yield

    def is_awaited(self) -> bool:
        with contextlib.ExitStack() as probe:
            return not self._try(probe, "queue", fcntl.LOCK_SH)

    def has_company(self) -> bool:
        """Says whether another worker has the same GPU, because workers outnumber GPUs."""
        seats = (int(path.name.removeprefix("seat")) for path in self._folder.glob("seat*"))
        others = [n for n in seats if n != self._seat and (n - self._seat) % len(self._uuids) == 0]
        with contextlib.ExitStack() as probe:
            return not all(self._try(probe, f"seat{n}", fcntl.LOCK_SH) for n in others)

    def _open(self, holder: contextlib.ExitStack, name: str) -> int:
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        holder.callback(os.close, descriptor)
        return descriptor

    def _try(self, holder: contextlib.ExitStack, name: str, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self._open(holder, name), mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
