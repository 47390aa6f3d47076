"""The parts of a search that need no engine: traffic, shrinking, causes and the report."""

import itertools
from dataclasses import asdict

import pytest

from pytest_vllm_guard.cli import explore
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.findings import Finding, fail_with
from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.known_model import TINY
from pytest_vllm_guard.engine.oracles.reference_model import log_softmax
from pytest_vllm_guard.engine.oracles.transcript import Transcript
from pytest_vllm_guard.engine.search import setups
from pytest_vllm_guard.engine.search.causes import cause_of
from pytest_vllm_guard.engine.search.kinds import KINDS, NOT_IN_STREAMS, kinds_in
from pytest_vllm_guard.engine.search.results import PROPERTY, Find, Searched
from pytest_vllm_guard.engine.search.shrinking import shrink
from pytest_vllm_guard.engine.search.traffic import Traffic, joined, without_misuse
from pytest_vllm_guard.exploration.reproducers import grouped
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report import exploration
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import Result, RunRecord

CACHED = EngineSetup(prefix_caching=True)


def generated(seed, setup=CACHED, count=500):
    traffic = Traffic(setup, list(KINDS), 16, seed, can_be_late=True)
    found = [traffic.fresh()]
    for _ in range(count):
        found += [traffic.changed(found[-1], found[0]), traffic.fresh()]
    return found


def test_a_seed_decides_the_traffic():
    assert generated("a") == generated("a") != generated("b")


def test_traffic_is_valid_and_has_every_verb():
    scenarios = generated("a")
    assert all(without_misuse(each) == each for each in scenarios)
    actions = [action for each in scenarios for action in each]
    verbs = {"add", "follow", "update", "close", "abort", "preempt", "step", "wait", "delay"}
    assert {each.verb for each in actions} == verbs
    for options in (each.options for each in actions if each.options):
        assert options["max_tokens"] >= options.get("min_tokens", 1)
        transcript = Transcript("a", 128)
        transcript.send([5], options)
        assert next(transcript.next_tokens(1), None) is not None


def test_traffic_has_every_kind_of_option_and_none_that_a_stream_refuses():
    actions = [action for each in generated("a") for action in each]
    assert {kind for each in actions for kind in kinds_in(each.options)} == KINDS.keys()
    assert not any(
        NOT_IN_STREAMS & each.options.keys() for each in actions if each.verb == "update"
    )


def test_traffic_favours_what_has_not_been_reached():
    def preemptions(wanted):
        traffic = Traffic(CACHED, [], 16, "a", can_be_late=False)
        traffic.wanted = wanted
        return sum(Action("preempt") in traffic.fresh() for _ in range(200))

    assert preemptions(["preemptions"]) > 1.5 * preemptions([])


def test_joined_scenarios_may_use_their_names_again():
    one = [Action("add", ("a", 1), {"max_tokens": 1})]
    assert without_misuse(both := joined([one, one])) == both
    assert [each.verb for each in both] == ["add", "finish", "delay", "add"]


def test_a_simpler_setup_loses_what_depends_on_the_change():
    own = {"speculative_config.method": "x", "watermark": 0.1}
    full = EngineSetup(model="dense", adapters=True, speculation="eagle", arguments=own)
    for change in setups.simplifications(full):
        setups.changed(full, change).check()
    assert setups.changed(full, {"speculation": None}).arguments == {"watermark": 0.1}
    assert setups.changed(full, *setups.simplifications(full)).arguments == {}


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(actions):
        sent = [each for each in actions if each.verb == "update"]
        is_long = any(each.arguments[1] >= 2 and "logprobs" in each.options for each in sent)
        return is_long and actions[-1].verb == "abort"

    large = [
        Action("delay", (5,)),
        Action("add", ("a", 30), {"max_tokens": 8}),
        Action("update", ("talk", 17), {"max_tokens": 8, "logprobs": 3, "shared": 16}),
        Action("step", (5,)),
        Action("abort", ("talk",)),
    ]
    smallest = [Action("update", ("talk", 2), {"max_tokens": 1, "logprobs": 3}), large[-1]]
    assert shrink(large, fails, 100) == smallest
    tried = []
    shrink(large, tried.append, 3)
    assert len(tried) == 3


def test_a_cause_is_the_first_symptom_that_no_known_bug_explains():
    def death(name):
        return CheckFailed("engine died", "it died", "error", error=f"KeyError: '{name}' at 7")

    stale = CheckFailed("block hashes", "block 1 is stale", "stale", request="talk")
    one, other = (Finding.of_check(death(name)) for name in ("talk-0123abcd", "b"))
    both = Finding.of_check(fail_with([stale, death("a")]))
    assert (
        cause_of(one, one.parts) == cause_of(other, other.parts) == cause_of(both, both.parts[1:])
    )
    assert cause_of(both, both.parts) == "block_hashes.stale"


def test_the_tables_of_a_prompt_and_of_other_tokens_are_checked():
    prompt, context = [5, 9, 7], TINY.new_context()
    rows = [log_softmax(context.extend([each])) for each in prompt]
    right = [{token: float(row[token])} for token, row in zip(prompt[1:], rows, strict=False)]
    transcript = Transcript("a", 128)
    transcript.send(prompt, {"max_tokens": 2, "logprobs": 2, "prompt_logprobs": 0})
    transcript.judge_prompt(right)
    for wrong in (right[:1], right[::-1], [right[0], {7: right[1][7] + 0.01}]):
        with pytest.raises(CheckFailed, match="prompt"):
            transcript.judge_prompt(wrong)
    token = int(rows[-1].argmax())
    with pytest.raises(CheckFailed, match="for the token 3"):
        transcript.receive(token, rows[-1][token], {3: rows[-1][3] + 0.01})


def test_the_matrix_has_every_pair_of_features():
    found = setups.matrix(PROFILES["h100"].simulated(), "full", 3)
    assert len(found) % 3 == 0
    for setup in found.values():
        setup.check()
    features = [setups.features_of(each.facts()) for each in found.values()]
    assert len({pair for own in features for pair in itertools.combinations(own, 2)}) == 8 * 7 / 2


def record_with(*searches):
    record = RunRecord.begin([], "full")
    for setup, searched in searches:
        properties = {PROPERTY: asdict(searched)}
        name = f"e.py::test[{setup.id}]"
        record.results.append(Result(name, "passed", case=setup.facts(), properties=properties))
    return record


def find(*ingredients, **fields):
    return Find(
        "tokens.wrong", "wrong", ["engine.step(1)", *ingredients], [*ingredients], 1, **fields
    )


def test_finds_of_several_engines_are_grouped():
    first = Searched(finds=[find("delay", "abort"), find(known_bug="vllm_1", is_excused=True)])
    second = Searched(finds=[find("delay"), find("preempt")])
    groups = grouped(record_with((CACHED, first), (EngineSetup(model="moe"), second)))
    assert [(each.find.ingredients, each.find.count, each.setup.model) for each in groups] == [
        (["delay"], 2, "moe"),
        (["preempt"], 1, "moe"),
    ]


def test_the_report_has_the_matrix_and_what_was_never_reached():
    sound = Searched({"passed": 1200}, {"aborts": 4, "prefix hits": 0})
    faulty = Searched({"passed": 3, "failed": 1}, {"aborts": 1}, finds=[find()])
    record = record_with((CACHED, sound), (EngineSetup(model="mla", cuda_graphs=True), faulty))
    shown = " ".join(" ".join(terminal.lines(exploration.blocks_of(record))).split())
    assert "tiny mla async scheduling and graphs - 3, and a find" in shown
    assert "prefix caching and async scheduling 1,200 -" in shown
    (gap,) = exploration.gaps_in(record)
    assert gap == f"On {CACHED.id}, no scenario that passed had prefix hits."


@pytest.mark.parametrize(("is_ours", "status"), [(True, Status.NOT_CHECKED), (False, Status.FOUND)])
def test_a_harness_error_is_a_gap_and_no_find(is_ours, status):
    record = record_with((CACHED, Searched({"failed": 1}, finds=[find(is_ours=is_ours)])))
    record.complete, (result,) = True, record.results
    result.outcome = "error" if is_ours else "failed"
    result.finding = Finding("harness" if is_ours else "check", "it broke")
    assert explore._verdict(record, grouped(record)).status == status


def test_a_find_stands_in_for_the_failure_of_its_test():
    record = record_with((CACHED, Searched({"failed": 1}, finds=[find()])))
    record.complete, record.arguments, (result,) = True, ["explore"], record.results
    result.outcome, result.finding = "failed", Finding("check", "it broke")
    report = report_of(explore._verdict(record, grouped(record)))
    shown = "\n".join(terminal.lines(report.blocks))
    assert ("What was played" in shown, "it broke" in shown) == (True, False)
