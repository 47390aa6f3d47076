"""What every form of a deployment's report must say, and must not."""

from dataclasses import replace

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core.symbols import kernel_names
from pytest_vllm_guard.engine.judgements import MemoryEstimate
from pytest_vllm_guard.engine.manifest import KernelUse, Substitute
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report.check_records import record_of
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import html, markdown, terminal
from pytest_vllm_guard.report.verdict import judge_run
from tests.unit.test_decision import run
from tests.unit.test_rehearse import checked, whole
from tests.unit.test_reports import Page

GPU = PROFILES["b200"].simulated()


@pytest.fixture
def forms(capsys):
    def of(verdict):
        report = report_of(verdict)
        terminal.show_report(report)
        return capsys.readouterr().out, markdown.render(report), Page(html.render(report)).text

    return of


def of_check(deployment):
    return record_of(deployment, GPU, ["check"])


def test_each_form_has_the_command_the_notes_and_the_substitutes(forms):
    notes = ["A folder stood in."]
    only_checked = of_check(replace(checked(), notes=notes))
    rehearsed = run(rehearsal=whole(substitutes=[Substitute("a.seam", "It waits.")]), notes=notes)
    for record in (only_checked, rehearsed):
        for text in (*forms(judge_run(record)), *forms(compare(record, record))):
            assert "vllm serve m" in text
            assert text.count(notes[0]) == 1
            assert ("a.seam" in text) == (record is rehearsed)


def test_a_shared_report_says_what_a_contract_leaves_out(forms):
    record = of_check(checked())
    record.results[0].properties |= {
        "guard_contracts": ["FA9"],
        "guard_unchecked_launchers": ["go"],
    }
    for text in forms(judge_run(record))[1:]:
        assert all(each in text for each in ("never that kernel", "FA9", "were not checked"))


def test_a_finding_of_check_has_its_code_and_matches_one_that_had_none():
    old, new = (of_check(checked(GPUs=("failed", "few", code))) for code in ("", "too_few_gpus"))
    assert new.results[-1].finding.code == "too_few_gpus"
    assert [each.title for each in compare(old, new).sections] == ["Failing on both"]


def test_a_stage_lists_only_the_checks_that_it_can_make():
    made = ["configuration", "start", "refusals", "progress", "invariants"]
    checks = {each.id: each.checks for each in run(rehearsal=whole(checks=made)).results}
    stages = ("import", "load", "serve: a shared prefix")
    assert [checks[f"rehearsal::{name}"] for name in stages] == [made[:2], made[:3], made]


@pytest.mark.parametrize(("outcome", "is_listed"), [("passed", True), ("failed", False)])
def test_a_flag_that_may_have_failed_the_configuration_is_not_idle(forms, outcome, is_listed):
    record = of_check(replace(checked(configuration=(outcome, "no")), unexercised=["-tp"]))
    assert ("not exercised" in forms(judge_run(record))[-1]) == is_listed


def test_a_comparison_of_two_deployments_warns_and_names_what_is_lost(forms):
    other = replace(checked(model=None, memory=None), command="vllm serve other")
    for text in forms(compare(of_check(checked()), of_check(other))):
        assert "The deployments differ" in text
        assert "model: not in the new run" in text
    assert not compare(of_check(other), of_check(other)).caveats


def test_small_figures_and_a_lone_section_read_well(forms):
    rehearsal = whole(ranks=[0], world_size=8, kernels=[KernelUse("gemm", 1, "audited")])
    judgements = checked(GPUs=("failed", "few")).judgements
    memory = MemoryEstimate(1, 1, 1, 1, 2**-7, 1)
    page = forms(judge_run(run(rehearsal=rehearsal, memory=memory, judgements=judgements)))[-1]
    assert all(words in page for words in ("1 of 8 (rank 0)", "(1 launch)", "8 MiB"))
    assert page.count("Failed: 1 case") == 1


def test_a_return_type_is_not_a_kernels_name():
    guarded = "std::enable_if<((8)>(0))&&vllm::_typeConvert<c10::BFloat16>::exists, void>::type"
    names = [f"{guarded} vllm::norm<c10::BFloat16, 8>(int)", "void vllm::norm<a<b>::type >(int)"]
    assert kernel_names(names) == ["vllm::norm"] * 2


@pytest.mark.parametrize("words", [[], ["absent.sh"]])
def test_a_command_that_is_refused_leaves_no_folder(tmp_path, words):
    assert main(["check", "--json", str(tmp_path / "no/dir/x"), *words]) == 2
    assert not (tmp_path / "no").exists()
