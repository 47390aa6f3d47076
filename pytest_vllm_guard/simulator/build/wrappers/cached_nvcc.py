"""Runs nvcc, unless it has compiled the same text before. Usage: cached_nvcc.py NVCC ARGUMENT...

Files are named by their place in the folders that the command searches, so an environment at
another path finds the same objects. An object is used only if its headers are the same.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).parent
OBJECTS = TOOLS.parents[1] / "objects"
SEARCHED = re.compile(r"(?:\0-I\0?|\0-isystem\0|-idirafter,)([^\0]+)")
# A header that shares no more of its path with a searched folder is the system's own.
SYSTEM_DEPTH = 2


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Compilation:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.output = Path(self.value_of("-o"))
        self.dependencies = Path(self.value_of("-MF", "--dependency-output"))
        source = Path(self.value_of("-c", "-ptx"))
        given = [source.parent, Path(command[0]).parents[1], *SEARCHED.findall("\0".join(command))]
        self.folders = [os.path.abspath(each) for each in given]  # noqa: PTH100
        self.folders += map(os.path.realpath, given)
        paths = {command[0], str(source), str(self.output), str(self.dependencies)}
        options = SEARCHED.sub(
            "", "\0".join(["", *(each for each in command if each not in paths)])
        )
        key = repr([(TOOLS / "compilers").read_text(), options, source.name, len(given)])
        self.entries = OBJECTS / digest(key.encode() + source.read_bytes())

    def value_of(self, *options: str) -> str:
        return next(self.command[i + 1] for i, word in enumerate(self.command) if word in options)

    def place_of(self, header: str) -> tuple[int | None, str]:
        """Returns the number of the nearest folder, and the way from there."""
        path = os.path.abspath(header)  # noqa: PTH100  # a link's own place counts, not its target's
        shared = [os.path.commonpath([path, folder]) for folder in self.folders]
        nearest = max(range(len(shared)), key=lambda i: (len(shared[i]), -len(self.folders[i])))
        if shared[nearest].count("/") <= SYSTEM_DEPTH and shared[nearest] != self.folders[nearest]:
            return None, path
        return nearest, os.path.relpath(path, self.folders[nearest])

    def path_of(self, folder: int | None, way: str) -> Path:
        return Path(way if folder is None else os.path.normpath(f"{self.folders[folder]}/{way}"))

    def restore(self, entry: Path) -> bool:
        try:
            facts: dict[str, Any] = json.loads(entry.read_bytes())
            files = {self.path_of(folder, way): text for folder, way, text in facts["headers"]}
            if any(digest(path.read_bytes()) != text for path, text in files.items()):
                return False
            if digest(built := entry.with_suffix(".o").read_bytes()) != facts["object"]:
                return False
            sys.stderr.write(facts["messages"])
        except (OSError, LookupError, TypeError, ValueError):  # it is damaged, or a header is gone
            return False
        self.output.write_bytes(built)
        names = (str(path).replace(" ", "\\ ") for path in files)
        self.dependencies.write_text(f"{self.output}: {' '.join(names)}\n")
        return True

    def keep(self, messages: str) -> None:
        listed = self.dependencies.read_text().replace("\\\n", " ").partition(":")[2]
        names = (each.replace("\\ ", " ") for each in re.findall(r"(?:\\ |\S)+", listed))
        headers = [(*self.place_of(name), digest(Path(name).read_bytes())) for name in names]
        built = self.output.read_bytes()
        facts = {"headers": headers, "object": digest(built), "messages": messages}
        self.entries.mkdir(parents=True, exist_ok=True)
        for suffix, data in (("o", built), ("json", json.dumps(facts).encode())):
            draft = self.entries / f"{os.getpid()}.partial"
            draft.write_bytes(data)
            draft.replace(self.entries / f"{digest(repr(headers).encode())}.{suffix}")


def main(command: list[str]) -> int:
    needed = ({"-c", "-ptx"}, {"-o"}, {"-MF", "--dependency-output"})
    if any(options.isdisjoint(command) for options in needed):
        os.execv(command[0], command)
    compilation = Compilation(command)
    if any(map(compilation.restore, compilation.entries.glob("*.json"))):
        return 0
    result = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
    sys.stderr.write(result.stderr)
    if result.returncode == 0:
        compilation.keep(result.stderr)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
