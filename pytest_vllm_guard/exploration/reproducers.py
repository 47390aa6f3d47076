"""Groups a run's finds, shrinks their flags, and leaves a test and a script for each."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.engine.search.causes import cause_of
from pytest_vllm_guard.engine.search.results import Find
from pytest_vllm_guard.engine.search.setups import changed, simplifications
from pytest_vllm_guard.exploration.runs import Runs
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.report.exploration import searches_in
from pytest_vllm_guard.report.record import Result, RunRecord

_HEADING = "import pytest\n\npytestmark = pytest.mark.guard(default_timeout=600)\n"
_FIELDS = [each.name for each in dataclasses.fields(EngineSetup)]


@dataclass
class Reproducer:
    name: str
    find: Find
    setup: EngineSetup
    script: Path | None = None
    """It has one once its test has failed in a new process."""

    def test_on(self, setup: EngineSetup, name: str) -> str:
        lines = (f"    {each}" for each in self.find.actions)
        return "\n".join(["", "", setup.as_marker(), f"def test_{name}(engine):", *lines, ""])


def grouped(record: RunRecord) -> list[Reproducer]:
    """Of the finds with one cause, the shortest stands for those that need no less than it."""
    found = [
        (find, EngineSetup(**{name: result.case[name] for name in _FIELDS}))
        for result, searched in searches_in(record)
        for find in searched.finds
        if result.case and not (find.is_excused or find.is_ours)
    ]
    found.sort(key=lambda e: (bool(e[0].known_bug), len(e[0].actions), e[1].is_miniature))
    groups: list[Reproducer] = []
    for find, setup in found:
        twins = (e.find for e in groups if e.find.stands_for(find.cause, find.ingredients))
        if twin := next(twins, None):
            twin.count += find.count
        else:
            groups.append(Reproducer(find.known_bug or f"find_{len(groups) + 1}", find, setup))
    return groups


def write_all(
    finds: list[Reproducer], runs: Runs, gpu: GpuTarget, say: Callable[[str], object]
) -> None:
    """A known bug's flags are known, so only those of the other finds are shrunk."""
    for each in finds:
        _write_test(each, runs.folder)
    changes = [[] if each.find.known_bug else simplifications(each.setup) for each in finds]
    alone = [
        [each.setup, *(changed(each.setup, change) for change in own)]
        for each, own in zip(finds, changes, strict=True)
    ]
    say(f"trying them again, on {len({e for own in alone for e in own})} engines")
    together = []
    for each, own, failing in zip(finds, changes, _try(finds, alone, runs, gpu, 1), strict=True):
        idle = [change for change in own if changed(each.setup, change) in failing]
        together.append([changed(each.setup, *idle)] if len(idle) > 1 else [])
        _take_the_last(each, failing, runs.folder)
    if any(together) and not runs.was_interrupted:
        say("trying them without all the flags that none of them needed")
        for each, failing in zip(finds, _try(finds, together, runs, gpu, 2), strict=True):
            _take_the_last(each, failing, runs.folder)
    for path in runs.folder.glob("test_try_*.py"):
        path.unlink()


def _write_test(find: Reproducer, folder: Path) -> None:
    (folder / f"test_{find.name}.py").write_text(_HEADING + find.test_on(find.setup, find.name))


def _take_the_last(find: Reproducer, failing: dict[EngineSetup, Path], folder: Path) -> None:
    if failing:
        find.setup, script = failing.popitem()
        find.script = script.replace(folder / f"{find.name}.py") if script.exists() else None
        _write_test(find, folder)


def _try(
    finds: list[Reproducer], setups: list[list[EngineSetup]], runs: Runs, gpu: GpuTarget, turn: int
) -> Iterator[dict[EngineSetup, Path]]:
    """Yields for each find those of its set-ups on which it showed, each with its script."""
    tests = [
        {f"try_{turn}_{find.name}_{number}": each for number, each in enumerate(own)}
        for find, own in zip(finds, setups, strict=True)
    ]
    texts = (
        find.test_on(setup, name)
        for find, own in zip(finds, tests, strict=True)
        for name, setup in own.items()
    )
    (path := runs.folder / f"test_try_{turn}.py").write_text(_HEADING + "".join(texts))
    record = runs.run(f"flags-{turn}", path, runs.folder, f"--guard-scripts={runs.folder}")
    causes = {re.split(r"::test_|\[", e.id)[1]: _cause(e, gpu, record) for e in record.results}
    for find, own in zip(finds, tests, strict=True):
        same = (name for name in own if causes.get(name) == find.find.cause)
        yield {own[name]: runs.folder / f"test_{name}.py" for name in same}


def _cause(result: Result, gpu: GpuTarget, record: RunRecord) -> str | None:
    if result.known_bug or not (finding := result.finding):
        return result.known_bug
    if finding.kind in ("crash", "hang"):
        return "crash"
    return cause_of(finding, known_bugs.unexplained(result.case or {}, gpu, finding, record.stack))
