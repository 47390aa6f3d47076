"""Says what a result can claim, from where its test ran and which checks it made.

A record may hold names that a later release added. Readers keep them, and never rank them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Place = Literal["gpu", "simulated-gpu", "cpu-platform"]
Outputs = Literal["compared", "not compared", "not computed"]
Check = Literal[
    "configuration",
    "plan",
    "cascade",
    "launches",
    "refusals",
    "kernel-faults",
    "races",
    "numbers",
    "start",
    "progress",
    "invariants",
    "tokens",
    "HTTP",
    "tools",
    "reasoning",
    "schemas",
    "adapters",
    "images",
    "audio",
    "pooling",
    "collectives",
    "offloading",
    "sleep",
    "pair",
]


@dataclass(frozen=True)
class Evidence:
    """A kind of evidence, which sums up a result's place and checks in one word."""

    name: str
    strength: int
    """A pass with weaker evidence than an earlier failure does not show that it is fixed."""
    place: Place | None
    outputs: Outputs | None
    passed: str
    """A report describes a pass in these words."""
    caveat: str = ""
    """The summary adds this sentence when a test on a GPU has this kind of evidence."""

    @property
    def has_numbers(self) -> bool:
        return self.outputs == "compared"


HOST_ONLY = Evidence(
    "host-only",
    1,
    None,
    None,
    "passed, host-only: no numbers checked",
    "In a host-only case we compared no numbers, and only audited any plan or launch that it made.",
)
CONTRACT = Evidence(
    "contract",
    2,
    None,
    "compared",
    "passed, by contract",
    "In a contract case plain torch did the work of a kernel that we may not execute, and the "
    "numbers were compared. That checks vLLM's call, and never that kernel.",
)
MEASURED = Evidence("measured", 3, None, "compared", "passed, on a live server")
COMPUTED = Evidence(
    "computed",
    3,
    None,
    "compared",
    "passed, computed in miniature",
    "In a computed case a miniature with seeded weights ran on a simulated GPU, and its numbers "
    "were compared. That says nothing of the real weights, or of a contract's kernel.",
)
KINDS = {
    kind.name: kind
    for kind in (
        Evidence("hardware", 4, "gpu", "compared", "passed on hardware"),
        Evidence("emulated", 3, "simulated-gpu", "compared", "passed, emulated"),
        Evidence("cpu-engine", 3, "cpu-platform", "compared", "passed on the CPU platform"),
        Evidence(
            "served",
            3,
            "gpu",
            "not compared",
            "passed on hardware: no numbers checked",
            "In a served case a real engine ran on the GPU, and its tokens were not compared.",
        ),
        Evidence(
            "rehearsed",
            1,
            "simulated-gpu",
            "not compared",
            "passed, rehearsed: no numbers checked",
            "In a rehearsed case the real GPU engine ran on a simulated GPU: its launches and "
            "memory were audited, and no numbers were.",
        ),
        CONTRACT,
        COMPUTED,
        MEASURED,
        HOST_ONLY,
    )
}


def evidence_for(place: Place, outputs: Outputs) -> Evidence:
    matches = (kind for kind in KINDS.values() if (kind.place, kind.outputs) == (place, outputs))
    return next(matches, HOST_ONLY)


def evidence_of_a_miniature(place: Place) -> Evidence:
    return COMPUTED if place == "simulated-gpu" else evidence_for(place, "compared")


def falls_short(new: str | None, old: str | None, was_failing: bool) -> bool:
    """Whether a pass with the new evidence leaves open what the old result had settled."""
    if new == old or old is None:
        return False
    if new is None:
        return was_failing
    if new not in KINDS or old not in KINDS:
        return True
    return KINDS[new].strength < KINDS[old].strength and (was_failing or new == HOST_ONLY.name)
