"""Words what a run's searches played, reached and found."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from pytest_vllm_guard.core.text import in_a_row
from pytest_vllm_guard.engine.search.results import PASSED, PROPERTY, Find, Searched
from pytest_vllm_guard.engine.search.setups import features_of
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.report.verdict import bug_name


def searches_in(record: RunRecord) -> list[tuple[Result, Searched]]:
    own = (each for each in record.results if each.case and PROPERTY in each.properties)
    return [(each, msgspec.convert(each.properties[PROPERTY], Searched)) for each in own]


def gaps_in(record: RunRecord) -> Iterator[str]:
    for result, searched in searches_in(record):
        if missed := [name for name, count in searched.reached.items() if not count]:
            yield f"On {_name_of(result)}, no scenario that passed had {in_a_row(missed)}."
        if searched.cut_short:
            yield f"On {_name_of(result)}, a failure ended the engine, and with it the search."


def blocks_of(record: RunRecord) -> Iterator[doc.Block]:
    if not (searches := searches_in(record)):
        return
    yield doc.Section("What was played", [doc.Table([*map(_played, searches)])])
    yield doc.Section("Scenarios that passed, by pair of features", [_matrix(searches)])
    reached = sum((Counter(each.reached) for _, each in searches), Counter[str]())
    rows = [(name, f"{count:,}") for name, count in reached.items()]
    yield doc.Section("What they reached", [doc.Table(rows)])
    finds = [find for _, each in searches for find in each.finds]
    yield doc.Section("Known bugs, with how many scenarios met each", [doc.Table(_known(finds))])


def _name_of(result: Result) -> str:
    return result.id.partition("[")[2].removesuffix("]")


def _played(search: tuple[Result, Searched]) -> tuple[str, ...]:
    result, searched = search
    count, passed = sum(searched.outcomes.values()), searched.outcomes.get(PASSED, 0)
    played = f"{passed:,} of {count:,} passed, in {searched.seconds:.0f} s"
    return _name_of(result), played, f"{searched.states:,} states"


def _matrix(searches: list[tuple[Result, Searched]]) -> doc.Table:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    faulty, models = set(), dict[str, None]()
    for result, searched in searches:
        assert result.case
        models[model := result.case["model"]] = None
        features = features_of(result.case)
        for pair in itertools.combinations(features, 2):
            passed = searched.outcomes.get(PASSED, 0)
            # Only some of an engine's scenarios have these.
            counts[pair][model] += min(searched.reached.get(each, passed) for each in pair)
            if any(not (each.is_excused or each.is_ours) for each in searched.finds):
                faulty.add((pair, model))

    def cell(pair: tuple[str, str], model: str) -> str:
        text = f"{counts[pair][model]:,}" if model in counts[pair] else "-"
        return text + ", and a find" * ((pair, model) in faulty)

    rows = [[" and ".join(pair), *(cell(pair, each) for each in models)] for pair in sorted(counts)]
    return doc.Table([["", *models], *rows] if rows else [])


def _known(finds: list[Find]) -> list[tuple[str, str, str]]:
    groups: dict[str, list[Find]] = defaultdict(list)
    for find in finds:
        groups[find.known_bug or ""].append(find)
    return [
        (
            bug_name(bug),
            f"{sum(each.count for each in own):,}",
            f"first after {min(each.seconds for each in own):.0f} s",
        )
        for bug, own in sorted(groups.items())
        if bug
    ]
