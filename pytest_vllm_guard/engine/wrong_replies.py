"""Says which known bug explains a wrong reply, and whether that reply fails a deployment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.known_bugs.bug import REHEARSAL, Facts, KnownBug, Versions
from pytest_vllm_guard.live.kinds.subject import Outcome

_PARSERS = {"--tool-call-parser", "--reasoning-parser"}


class Judged(NamedTuple):
    case: str
    finding: Finding | None
    bug: KnownBug | None
    is_excused: bool


def judged(
    kinds: Sequence[Outcome], facts: Facts, gpu: GpuTarget, versions: Versions
) -> Iterator[Judged]:
    """A known bug of a request spoils only that request, and every server of its release has it.

    So it fails a deployment only if a release has a fix, and a parser shows that clients ask much.
    """
    has_a_parser = not _PARSERS.isdisjoint(facts.get("flags", ()))
    for outcome in kinds:
        its_facts = {**facts, "driver": REHEARSAL, "stage": ["serve", f"serve: {outcome.kind}"]}
        named = [(each.values.get("case", outcome.kind), each) for each in outcome.faults]
        for case in dict.fromkeys([*outcome.cases, *(name for name, _ in named)]):
            if not (symptoms := [each for name, each in named if name == case]):
                yield Judged(case, None, None, False)
                continue
            finding = Finding("check", "").having(symptoms)
            bug = known_bugs.identify(its_facts, gpu, finding, versions)
            new = known_bugs.unexplained(its_facts, gpu, finding, versions)
            is_excused = bug is not None and not (bug.fixed_in and has_a_parser)
            yield Judged(case, (new or finding.parts)[0], bug, is_excused)
