"""Lists what users' programs can depend on, as the installed package shows it to them.

To pin a release, run `python tests/support/surface.py tests/support/releases/COMMIT`.
"""

import contextlib
import dataclasses
import importlib
import io
import json
import lzma
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_vllm_guard.cli import main

CHECKOUT = Path(__file__).parents[2]
COLLECTIONS = {
    "b200": ("kernel_tests", "engine_tests", "-m", "b200"),
    "h100": ("kernel_tests", "-m", "h100"),
}
IMPORTS = {
    "pytest_vllm_guard.datatypes.cases": ("AttentionCase",),
    "pytest_vllm_guard.datatypes.engines": ("EngineSetup",),
    "pytest_vllm_guard.datatypes.errors": ("CheckFailed", "NotChecked", "Stalled", "StartFailed"),
    "pytest_vllm_guard.kernels.mla": ("MlaCase",),
    "pytest_vllm_guard.kernels.moe": ("MoeCase",),
    "pytest_vllm_guard.kernels.product": ("ProductCase",),
    "pytest_vllm_guard.kernels.recurrent": ("RecurrentCase",),
    "pytest_vllm_guard.kernels.rms_norm": ("RmsNormCase",),
    "pytest_vllm_guard.kernels.sampling": ("SamplingCase",),
    "pytest_vllm_guard.kernels.sparse_index": ("SparseIndexCase",),
    "pytest_vllm_guard.kernels.sparse_mla": ("SparseMlaCase",),
    "pytest_vllm_guard.simulator": ("activate",),
}


def _pytest(*arguments, cwd):
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-pno:asyncio"]
    return subprocess.check_output([*command, *arguments], cwd=cwd, text=True)


def options():
    """Each with its default and its choices."""
    found = {}

    class Group:
        def getgroup(self, _name):
            return self

        def addoption(self, name, default=None, choices=(), **_):
            found[name] = {"default": default, "choices": dict.fromkeys(choices, True)}

    importlib.import_module("pytest_vllm_guard.plugin").pytest_addoption(Group())
    return found


def markers_and_fixtures():
    def listed(*arguments):
        with tempfile.TemporaryDirectory() as empty:
            markers = _pytest("--markers", *arguments, cwd=empty)
            fixtures = _pytest("--fixtures", *arguments, cwd=empty)
        return {
            "markers": set(re.findall(r"^@pytest\.mark\.([^:]+):", markers, re.MULTILINE)),
            "fixtures": set(re.findall(r"^(\w+)(?: \[.*\])? -- ", fixtures, re.MULTILINE)),
        }

    with_us, without = listed(), listed("-pno:vllm_guard")
    return {kind: dict.fromkeys(sorted(with_us[kind] - without[kind]), True) for kind in with_us}


def commands():
    """Each with its flags. Those of `run` are pytest's."""

    def help_of(*words):
        with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
            main([*words, "--help"])
        return text.getvalue()

    def flags(name):
        starts = re.findall(r"^  (-\S+(?: \S+)?(?:, -\S+)?)", help_of(name), re.MULTILINE)
        return dict.fromkeys(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(starts)), True)

    names = re.search(r"\{(.*?)\}", help_of())[1].split(",")
    return {name: {} if name == "run" else flags(name) for name in names}


def imports():
    """For a data class, each field's position and default."""

    def fields(kind):
        listed = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        return {
            each.name: [index, None if each.default is dataclasses.MISSING else repr(each.default)]
            for index, each in enumerate(listed)
        }

    return {
        f"{module}.{name}": fields(getattr(importlib.import_module(module), name))
        for module, names in IMPORTS.items()
        for name in names
    }


def names():
    return {
        "options": options(),
        **markers_and_fixtures(),
        "commands": commands(),
        "imports": imports(),
    }


def node_ids(collection):
    listed = _pytest(*COLLECTIONS[collection], "--guard-gpu=sim", "--co", "-q", cwd=CHECKOUT)
    return [line for line in listed.splitlines() if "::" in line]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "names.json").write_text(json.dumps(names(), indent=1) + "\n")
    for name in COLLECTIONS:
        (folder / f"{name}.ids.xz").write_bytes(lzma.compress("\n".join(node_ids(name)).encode()))
