"""Compares two measurements, as far as they can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_vllm_guard.live.measure.shapes import NULL
from pytest_vllm_guard.live.measurement import Measurement
from pytest_vllm_guard.report.changes import differences
from pytest_vllm_guard.report.document import Figure
from pytest_vllm_guard.report.measured import answers, results, soundness, speed, texts
from pytest_vllm_guard.report.record import Result
from pytest_vllm_guard.report.verdict import Changes

SPEED = "Speed, with 95% intervals"
SETTINGS = "Settings of the servers"

_PLAIN_CACHES = ("auto", "bfloat16", "float16")


@dataclass(frozen=True)
class Tolerances:
    floor: float = answers.FLOOR
    slower_percent: float = speed.SLOWER_PERCENT
    drift_percent: float = speed.DRIFT_PERCENT


@dataclass
class Judged:
    results: list[Result] = field(default_factory=list)
    """These are the new server's. The old one is the standard, so it passes each."""
    gaps: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    changes: list[Changes] = field(default_factory=list)
    plots: list[Figure] = field(default_factory=list)


def judge(old: Measurement | None, new: Measurement | None, limits: Tolerances) -> Judged:
    if not (old and new):
        return Judged()
    sides = {"old": old, "new": new}
    judged = Judged(list(_shapes(old, new)), list(_unlike(old, new)), list(_caveats(sides)))
    before, after = speed.labelled(old), speed.labelled(new)
    changes = differences(SETTINGS, old.settings, new.settings), differences(SPEED, before, after)
    judged.changes = [each for each in changes if each.rows]
    if judged.gaps:
        return judged
    judged.plots = list(speed.plots_of(sides))
    _judge_replies(old, new, limits.floor, judged)
    judged.gaps += [
        f"The {name} measurement was cut short." for name in sides if sides[name].is_cut_short
    ]
    if obstacles := list(_obstacles_to_timing(sides)):
        judged.gaps += obstacles
    else:
        judged.results += speed.results_of(old, new, limits.slower_percent, limits.drift_percent)
    return judged


def _judge_replies(old: Measurement, new: Measurement, floor: float, judged: Judged) -> None:
    """Two servers that agree on nonsense have shown nothing."""
    was, now = soundness.flaws_of(old), soundness.flaws_of(new)
    for subject, flaw in now.items():
        if not flaw.is_fault:
            judged.gaps.append(f"On the new server, {flaw.text}.")
        elif not (subject in was and was[subject].is_fault):
            judged.results.append(results.failed(subject, flaw.text))
    # The old server's answers are a standard whether or not they came from its cache.
    spoiled = {subject: flaw for subject, flaw in was.items() if subject != soundness.PREFIX_HITS}
    judged.gaps += [f"On the old server, {flaw.text}." for flaw in spoiled.values()]
    judged.results += soundness.lost_hits(old, new)
    if not {soundness.TEXT, soundness.REPLIES} & {*was, *now}:
        judged.results += texts.results_of(old, new)
    if soundness.NUMBERS not in {*was, *now}:
        compared = answers.Answers(old, new, floor)
        judged.results += compared.results()
        judged.gaps += compared.gaps()
        judged.plots += compared.plots()


def _unlike(old: Measurement, new: Measurement) -> Iterator[str]:
    was, now = _deciding(old), _deciding(new)
    for name in (name for name in was if name in now and was[name] != now[name]):
        yield (
            f"The servers differ in {name}: {old.settings[name]} against {new.settings[name]}. "
            "So their answers and speed were not compared."
        )


def _deciding(measurement: Measurement) -> dict[str, str]:
    """The page size and the like may change with a release's defaults, and are only listed."""
    settings = measurement.settings
    # The same weights may be mounted elsewhere.
    kept = {"model": settings.get("model", "").rstrip("/").rpartition("/")[2].lower()}
    kept |= {name: settings.get(name, "") for name in ("max_model_len", "enable_prefix_caching")}
    cache = settings.get("cache_dtype", "")
    kept["cache_dtype"] = "auto" if cache in _PLAIN_CACHES else cache
    return {name: value for name, value in kept.items() if value}


def _obstacles_to_timing(sides: dict[str, Measurement]) -> Iterator[str]:
    for name, each in sides.items():
        yield from (f"{text} So speed was not judged." for text in each.doubts(f"{name} server"))
    sizes = [{(e.input_tokens, e.output_tokens) for e in side.levels} for side in sides.values()]
    if all(sizes) and sizes[0] != sizes[1]:
        yield "The timed requests had other lengths. Measure both servers with the same options."
    elif speed.figures_of(sides["new"]) and not speed.figures_of(sides["old"]):
        yield "The old record has no speed to compare with."


def _caveats(sides: dict[str, Measurement]) -> Iterator[str]:
    yield from dict.fromkeys(note for each in sides.values() for note in each.notes)
    for name in (name for name, each in sides.items() if each.other_requests is None):
        yield f"The {name} server gave no /metrics, so other traffic and drafts went unseen."
    for name in (name for name, each in sides.items() if texts.is_lacking_in(each)):
        yield f"The {name} record is of a release that kept no text, so text was not compared."
    if all(each.levels for each in sides.values()) and not speed.took_turns(*sides.values()):
        yield "The servers were not timed in turns, so a machine's drift may hide a loss of speed."


def _shapes(old: Measurement, new: Measurement) -> Iterator[Result]:
    for reply, was in old.shapes.items():
        name, now = f"shapes[{reply}]", new.shapes.get(reply)
        if reply in new.refusals:
            yield results.failed(name, f"a {reply} is now refused, with {new.refusals[reply]}")
        elif now is None:
            yield results.unchecked(name, f"the new record has no {reply}")
        elif losses := list(_losses(was, now)):
            yield results.failed(name, f"in the reply to a {reply}, {', and '.join(losses)}")
        else:
            yield results.passed(name)


def _losses(was: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    for path, kind in was.items():
        parent = _parent(path)
        if path in now and kind not in (NULL, now[path]):
            yield f"`{path}` has turned from {kind} to {now[path]}"
        # An array may be empty by chance, and a lost object's fields need no mention.
        elif path not in now and not path.endswith("[]") and now.get(parent) == was.get(parent):
            heirs = [each for each in now if each not in was and _parent(each) == parent]
            heirs = [each for each in heirs if now[each] == kind]
            yield f"`{path}` is gone" + (f" (new beside it: {', '.join(heirs)})" if heirs else "")


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
