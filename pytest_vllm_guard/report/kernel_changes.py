"""Tells a change of kernels by the part that they serve, and says whether they were checked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_vllm_guard.core.evidence import CONTRACT
from pytest_vllm_guard.core.text import in_a_row
from pytest_vllm_guard.engine.manifest import KernelUse, Rehearsal
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import ABSENT, PRESENT, Changes
from pytest_vllm_guard.seams.kernel_roles import SUBJECTS, bare_name, subject_of

_MINIATURE = ""
"""This stands among the ids of the cases that compared a kernel's numbers."""


@dataclass
class _Subject:
    """Holds the kernels that serve one part, on the two stacks."""

    kept: list[KernelUse] = field(default_factory=list)
    edited: list[KernelUse] = field(default_factory=list)
    come: list[KernelUse] = field(default_factory=list)
    gone: list[KernelUse] = field(default_factory=list)

    @property
    def fresh(self) -> list[KernelUse]:
        return self.come + self.edited

    @property
    def is_rewritten(self) -> bool:
        """A module has put new kernels in place of its old ones, and the part has kept none."""
        come, gone = ({use.module for use in uses} - {""} for uses in (self.come, self.gone))
        return bool(come & gone) and not (self.kept or self.edited)


class KernelChanges:
    def __init__(self, old: Rehearsal, new: Rehearsal) -> None:
        """What one did not reach has not changed, and one on a real GPU lists no kernels."""
        are_whole = all(each.finished and each.kernels for each in (old, new))
        self._old, self._new = (each.kernels if are_whole else [] for each in (old, new))
        self._subjects = {name: _Subject() for name in SUBJECTS}
        before, after = _Known(self._old), _Known(self._new)
        for use, its in self._by_subject(self._new):
            is_kept, is_named = before.has_the_code(use), before.has_the_name(use)
            (its.kept if is_kept else its.edited if is_named else its.come).append(use)
        for use, its in self._by_subject(self._old):
            if not (after.has_the_code(use) or after.has_the_name(use)):
                its.gone.append(use)

    def _by_subject(self, uses: list[KernelUse]) -> Iterator[tuple[KernelUse, _Subject]]:
        for use in {use.name: use for use in uses}.values():
            if name := subject_of(use.name, use.module, use.role):
                yield use, self._subjects[name]

    def are_the_same_for(self, role: str) -> bool:
        """Whether both stacks were seen to do the work of this part with the same kernels."""
        was, now = (_names_for(role, uses) for uses in (self._old, self._new))
        return bool(was) and was == now

    def sentences(self, new: RunRecord) -> Iterator[str]:
        """Parts of which the same is true share a sentence."""
        checkers = checkers_in(new)
        groups: dict[tuple[bool, frozenset[bool]], list[str]] = defaultdict(list)
        for name, its in self._subjects.items():
            if its.fresh or its.gone:
                are_checked = frozenset(use.name in checkers for use in its.fresh)
                groups[its.is_rewritten, are_checked].append(name)
        for (is_rewritten, _), names in sorted(groups.items(), key=lambda each: not each[0][0]):
            found = [checkers.get(u.name, set()) for n in names for u in self._subjects[n].fresh]
            yield _sentence(names, is_rewritten, found)

    def lists(self, new: RunRecord) -> Iterator[Changes]:
        checkers = checkers_in(new)
        for name, its in self._subjects.items():
            rows = [(use.name, PRESENT, "gone") for use in its.gone]
            for use in its.fresh:
                was, now = (ABSENT, "new") if use in its.come else (PRESENT, "changed")
                how = _how_checked([checkers.get(use.name, set())])
                rows.append((use.name, was, f"{now}; its numbers {how}"))
            yield Changes(f"Kernels of {name}", rows)


class _Known:
    """Recognises the kernels of one stack in those of another."""

    def __init__(self, uses: list[KernelUse]) -> None:
        self._digests = {use.digest for use in uses}
        self._digests_by_name = {bare_name(use.name): use.digest for use in uses}

    def has_the_name(self, use: KernelUse) -> bool:
        return bare_name(use.name) in self._digests_by_name

    def has_the_code(self, use: KernelUse) -> bool:
        """Where either has no digest, only the name can tell."""
        if use.digest and use.digest in self._digests:
            return True
        ours = self._digests_by_name.get(bare_name(use.name))
        return ours is not None and not (ours and use.digest)


def _names_for(role: str, uses: list[KernelUse]) -> set[str]:
    own = (use for use in uses if use.role == role and subject_of(use.name, use.module, role))
    return {bare_name(use.name) for use in own}


def checkers_in(record: RunRecord) -> dict[str, set[str]]:
    """Says of each kernel which passed cases ran it and compared their numbers."""
    found = defaultdict(set)
    for result in record.results:
        # Under a contract, a case names kernels that were launched and not executed.
        if result.outcome == "passed" and result.has_numbers and result.evidence != CONTRACT.name:
            for name in result.properties.get("guard_kernels", ()):
                found[name].add(result.id)
    miniature = record.deployment and record.deployment.miniature
    if miniature and miniature.has_passed and miniature.has_an_outside_reference:
        for use in miniature.run.kernels:
            # It compares the log-probabilities that go into the sampler.
            if use.evidence == "executed" and use.role != "sampling":
                found[use.name].add(_MINIATURE)
    return dict(found)


def _sentence(subjects: list[str], is_rewritten: bool, checkers: list[set[str]]) -> str:
    was, has, its = ("were", "have", "their") if subjects[1:] else ("was", "has", "its")
    what = f"{was} rewritten" if is_rewritten else f"{has} new or changed kernels"
    what += f", and {its} numbers {_how_checked(checkers)}"
    if not checkers:
        what = f"{has} dropped some of {its} kernels"
    text = f"{in_a_row(subjects)} {what}."
    return text[0].upper() + text[1:]


def _how_checked(checkers: list[set[str]]) -> str:
    """`checkers` has those of each kernel."""
    if not (everyone := set[str]().union(*checkers)):
        return "were not checked"
    count = len(everyone - {_MINIATURE})
    who = in_a_row(["the miniature"] * (_MINIATURE in everyone) + [cases(count)] * bool(count))
    if all(checkers):
        return f"were checked by {who}"
    return f"were checked for {sum(map(bool, checkers))} of {len(checkers)} kernels, by {who}"
