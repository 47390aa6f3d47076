"""States how large and how deep a deployment may be. docs/options.md lists these limits."""

from typing import NamedTuple

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import MIB

LARGEST_FILE = MIB // 4
"""This holds for every file but the manifests of Kubernetes, which come in whole releases."""
LARGEST_MANIFESTS = 8 * MIB
LONGEST_COMMAND = MIB
LARGEST_MODEL_CONFIG = 32 * MIB
DEEPEST = 64
MOST_STEPS = 200_000
"""A step is one command, word or value of a script, or 100 characters, each time it is read."""

EXPANDED = "give the expanded command line after `--`"


class SizeLimit(NamedTuple):
    values: int
    characters: int
    remedy: str

    def apply(self, name: str, values: int, characters: int) -> None:
        if values > self.values or characters > self.characters:
            limit = f"{self.values:,} values and {self.characters >> 20} MiB"
            raise SetupError(f"{name} is past the limit of {limit}; {self.remedy}")


OF_A_COMMAND = SizeLimit(10_000, LONGEST_COMMAND, "check that it is what you meant")
OF_MANIFESTS = SizeLimit(1_000_000, LARGEST_MANIFESTS, "give only the server's part")


def limit_depth(name: str, depth: int) -> None:
    if depth > DEEPEST:
        problem = f"is nested too deeply, past {DEEPEST} levels"
        raise SetupError(f"{name} {problem}; check that it is what you meant")


def limit_length(characters: int) -> None:
    if characters > LONGEST_COMMAND:
        problem = f"is past the limit of {LONGEST_COMMAND >> 20} MiB"
        raise SetupError(f"a value, with its variables put in, {problem}; {EXPANDED}")
