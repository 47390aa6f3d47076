"""Shows or clears what we have built and installed. All of it comes back when it is needed."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.cache import PARTS, cache_root, remove
from pytest_vllm_guard.core.cache_entries import STACKS_LOCK, entries_of, megabytes
from pytest_vllm_guard.core.errors import SetupError, Status


def main(words: list[str]) -> int:
    parser = Parser("vllm-guard cache", description=__doc__)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    options = parser.parse_args(words)
    if unknown := set(options.parts) - PARTS.keys():
        raise SetupError(f"{min(unknown)!r} is no part of the cache; use {', '.join(PARTS)}")
    root = cache_root()
    try:
        present = {
            name: entries_of(root / name)
            for name in options.parts or PARTS
            if (root / name).is_dir()
        }
        ours = {name: entries for name, (entries, _) in present.items() if entries}
        print(f"{root}{'' if ours else ' holds nothing of that' if options.parts else ' is empty'}")
        for name, entries in ours.items():
            print(f"{megabytes(entries):>10,.0f} MB  {name:<16}{PARTS[name]}", flush=True)
            if options.action == "clear":
                _clear(root / name, entries)
    except OSError as error:
        raise SetupError(f"cannot {options.action} {root} ({error}); see to it by hand") from None
    if options.action == "clear":
        for name, (_, others) in present.items():
            if kept := [each.name for each in others if each.name != STACKS_LOCK]:
                print(f"Kept in {root / name}, as we did not make them: {', '.join(kept[:10])}")
        if ours:
            wheels = " To free the wheels too, run: uv cache clean" if "stacks" in ours else ""
            print(f"Cleared.{wheels}")
    return Status.NOTHING_FOUND


def _clear(part: Path, entries: list[Path]) -> None:
    for entry in entries:
        remove(entry)
    with contextlib.suppress(OSError):  # it stays if it holds something else
        part.rmdir()
