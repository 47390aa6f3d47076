"""Installs releases for a bisection within a bound on the disk, and removes them again."""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_vllm_guard.core.cache import cache_root, remove
from pytest_vllm_guard.core.cache_entries import STACK_MARK, entries_of, megabytes
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.upgrade import installer, stacks
from pytest_vllm_guard.upgrade.installer import BORROWED_MARK, STACK_GB, Release
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import say

DEFAULT_GB = 25.0

_ITS_MODULES = """
import sys
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_workspace
print(simulated_workspace(PROFILES[sys.argv[1]].simulated()).parent.name)
"""


class NoRoom(SetupError):
    """No other release would fare better."""


@dataclass(frozen=True)
class Lender:
    """A borrowed stack has a mark, which lists its folders in our cache and is locked while in use.

    Its wheels go into a cache of our own, since uv cannot take one release out of the user's.
    """

    most_gb: float = DEFAULT_GB

    @contextlib.contextmanager
    def lend(self, release: Release, gpu: GpuTarget) -> Iterator[Stack]:
        mark = release.folder / BORROWED_MARK
        with contextlib.ExitStack() as held:
            with installer.stacks_lock():
                if not release.folder.exists():
                    self._make_room(release)
                _wheels().mkdir(exist_ok=True)
                (_wheels() / STACK_MARK).touch()  # `cache clear` goes by it
                python = installer.install(release, gpu, say, _wheels() / "uv")
                if is_borrowed := mark.exists():
                    noted = held.enter_context(mark.open("a"))
                    fcntl.flock(noted, fcntl.LOCK_SH)
            stack = stacks.stack_at(python, release.package)
            if is_borrowed:
                print(stack.overlay.name, _modules_of(stack, gpu), file=noted, flush=True)
            yield stack

    def close(self) -> None:
        """This also removes what a bisection that was killed has left."""
        if _wheels().exists() or _borrowed():
            with installer.stacks_lock():
                _remove_idle_stacks()
                remove(_wheels())

    def _make_room(self, release: Release) -> None:
        """The wheels go last, as most releases share their torch with the next."""
        for free in (_remove_idle_stacks, lambda: remove(_wheels())):
            if self._has_room():
                return
            free()
        if not self._has_room():
            raise NoRoom(
                f"{release} needs about {STACK_GB} GB in {cache_root()}; make room, raise --disk "
                "or set VLLM_GUARD_CACHE, and the same command goes on from here"
            )

    def _has_room(self) -> bool:
        folders = [each for stack in _borrowed() for each in _folders_of(stack)]
        left = self.most_gb - megabytes([_wheels(), *folders]) / 1e3
        return min(left, shutil.disk_usage(cache_root()).free / 1e9) >= STACK_GB


def _wheels() -> Path:
    return cache_root() / "stacks" / "borrowed-wheels"


def _borrowed() -> list[Path]:
    return [each.parent for each in cache_root().glob(f"stacks/*/{BORROWED_MARK}")]


def _modules_of(stack: Stack, gpu: GpuTarget) -> str:
    command: list[str | Path] = [stack.python, "-c", _ITS_MODULES, gpu.gpu_class]
    done = subprocess.run(
        command, cwd="/", env=stack.variables, capture_output=True, text=True, check=False
    )
    return done.stdout.strip()


def _folders_of(stack: Path) -> list[Path]:
    """The stack itself is the last, so that its mark outlives all that it names."""
    names = (stack / BORROWED_MARK).read_text().split()
    parts = filter(Path.is_dir, (cache_root() / part for part in ("overlays", "modules")))
    return [*(e for part in parts for e in entries_of(part)[0] if e.stem in names), stack]


def _remove_idle_stacks() -> None:
    for stack in filter(_is_idle, _borrowed()):
        say(f"removing {stack}")
        for each in _folders_of(stack):
            remove(each)


def _is_idle(stack: Path) -> bool:
    """Whoever runs its Python by its path takes no lock."""
    with (stack / BORROWED_MARK).open("a") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    return not any(f"{stack}/" in f"{word}/" for command in commands for word in command)
