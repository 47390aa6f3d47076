"""The `rehearse` fixture, and the marker that says in which runs its tests take part."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine import wrong_replies
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Failure, Miniature, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.plugin.deployment_selection import is_record
from pytest_vllm_guard.plugin.fixtures import DEPLOYMENT, TARGET, uses_fixture_of

if TYPE_CHECKING:
    from pytest_vllm_guard.engine.acts import Only
    from pytest_vllm_guard.engine.start.launch import RankCount

MARKER = "guard_rehearsal"
REHEARSED = pytest.StashKey[Deployment]()

_CHOICES: dict[str, tuple[object, ...]] = {
    "tier": ("quick", "full"),
    "deployment": (None, True, False),
}
_ONLY_A_RECORD = (
    "a record of check lacks what a rehearsal needs; give --guard-deployment the command line"
)


@dataclass
class Manifest(Rehearsal):
    """The inherited fields are of the full size, and are empty if only the miniature ran."""

    miniature: Miniature | None = None


class RehearsalFailed(CheckFailed):
    def __init__(self, failure: Failure, whose: str = "the") -> None:
        text = f"in {whose} stage {failure.stage!r}: {failure.finding}\n\n{failure.detail}"
        super().__init__("rehearsal", text.rstrip())
        self.finding = failure.finding


def rehearses(node: pytest.Item) -> bool:
    return uses_fixture_of(__name__, "rehearse", node)


def _setting(item: pytest.Item, name: str) -> Any:
    given = (mark.kwargs[name] for mark in item.iter_markers(MARKER) if name in mark.kwargs)
    return next(given, _CHOICES[name][0])


def prepare(item: pytest.Item) -> bool:
    """Marks a test that rehearses, and returns whether it will rehearse --guard-deployment."""
    for mark in item.iter_markers(MARKER):
        if mark.args or any(v not in _CHOICES.get(k, ()) for k, v in mark.kwargs.items()):
            raise SetupError(
                f"{item.nodeid}: {MARKER} takes tier='quick' or 'full', "
                "and deployment=True or False"
            )
    item.add_marker(MARKER)
    source = item.config.getoption("guard_deployment")
    if not (source and _setting(item, "deployment")):
        return False
    if is_record(source):
        item.add_marker(pytest.mark.skip(reason=_ONLY_A_RECORD))
    return not is_record(source)


def deselect_idle(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leaves out the rehearsals of other runs, as their skips would only be noise."""
    is_given = bool(config.getoption("guard_deployment"))

    def is_idle(item: pytest.Item) -> bool:
        is_too_wide = (_setting(item, "tier"), config.getoption("guard_tier")) == ("full", "quick")
        return is_too_wide or _setting(item, "deployment") is (not is_given)

    if idle := dict.fromkeys(filter(is_idle, items)):
        config.hook.pytest_deselected(items=list(idle))
        items[:] = [item for item in items if item not in idle]


@pytest.fixture
def rehearse(request: pytest.FixtureRequest) -> Callable[..., Manifest]:
    """`rehearse("vllm serve ...")` does what `vllm-guard rehearse` does, and gives the manifest."""
    item = request.node
    if TARGET not in item.stash:
        pytest.fail("name `rehearse` among the test's arguments: it is chosen at collection", False)

    def run(
        command: str | os.PathLike[str] | None = None,
        only: Only | None = None,
        ranks: RankCount = "few",
    ) -> Manifest:
        __tracebackhide__ = True
        if only not in (None, "full", "miniature"):
            pytest.fail("`rehearse` takes only='full' or only='miniature'", False)
        if ranks not in ("few", "all"):
            pytest.fail("`rehearse` takes ranks='few' or ranks='all'", False)
        if (command is None) != (DEPLOYMENT in item.stash):
            pytest.fail(
                f"give `rehearse` either a command line or {MARKER}(deployment=True)", False
            )
        item.stash[REHEARSED] = found = _rehearse(item, command, only, ranks)
        manifest = _judge(found)
        _judge_replies(item, found)
        return manifest

    return run


def _rehearse(
    item: pytest.Item, source: str | os.PathLike[str] | None, only: Only | None, ranks: RankCount
) -> Deployment:
    from pytest_vllm_guard.deployment import commands, input_screen
    from pytest_vllm_guard.engine.acts import Acts

    gpu, option = item.stash[TARGET], item.config.getoption
    given = (option("guard_deployment"), option("guard_server"))
    command = commands.from_text(*given) if source is None else commands.from_text(str(source))
    command.trusts_code = option("guard_trust_code")
    input_screen.screen(command)
    checkout = option("guard_source")
    try:
        return Acts(
            command,
            gpu,
            option("guard_seed"),
            lambda text: print(f"vllm-guard: {text}", flush=True),
            shows_log=True,
            preloads=not option("guard_no_preload"),
            source=checkout and item.config.invocation_params.dir / checkout,
            ranks=ranks,
        ).rehearse(only)
    except SetupError as error:  # the engine's other tests need no CUDA toolkit
        raise NotChecked(str(error)) from error


def _judge_replies(item: pytest.Item, deployment: Deployment) -> None:
    """A known bug's own test fails by that bug, and by no other that is known."""
    __tracebackhide__ = True
    mark = item.get_closest_marker("known_bug")
    kinds = deployment.miniature.kinds if deployment.miniature else []
    facts, gpu = settlement.facts_of(deployment), item.stash[TARGET]
    wrong = [
        symptom
        for each in wrong_replies.judged(kinds, facts, gpu, versions())
        if each.finding
        if (each.bug.id == mark.args[0] if mark and each.bug else not each.is_excused)
        for symptom in each.finding.symptoms
    ]
    if wrong:
        raise fail_with(wrong)


def _judge(deployment: Deployment) -> Manifest:
    __tracebackhide__ = True

    def listed(outcome: str) -> list[str]:
        return [f"{each.subject}: {each.text}" for each in deployment.those(outcome)]

    rehearsal, miniature = deployment.rehearsal or Rehearsal(), deployment.miniature
    if problems := listed("failed"):  # first, so that no known bug excuses them
        subjects = [each.subject for each in deployment.those("failed")]
        raise CheckFailed("command line", "; ".join(problems), "refused", subjects=subjects)
    if not deployment.is_rehearsed:
        raise NotChecked("; ".join(listed("not_checked")) or settlement.obstacle(deployment))
    if rehearsal.failure:
        raise RehearsalFailed(rehearsal.failure)
    gaps = [*rehearsal.gaps, *listed("not_checked")]
    if miniature and miniature.run.failure:
        raise RehearsalFailed(miniature.run.failure, "the miniature's")
    if miniature and not miniature.has_passed:
        gaps.append(f"the miniature: {'; '.join(miniature.run.gaps) or 'it did not finish'}")
    if gaps:
        raise NotChecked("; ".join(gaps))
    return Manifest(**vars(rehearsal), miniature=miniature)
