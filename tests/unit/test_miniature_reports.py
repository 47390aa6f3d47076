"""What a record, a verdict, the coverage and a comparison make of a miniature."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.cli import main
from pytest_vllm_guard.cli import rehearse as command
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.engine.manifest import COMPARISON, Failure, KernelUse, Miniature, Stage
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.live.kinds.subject import Outcome
from pytest_vllm_guard.report import coverage
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.lost_checks import gaps_between
from pytest_vllm_guard.report.record import MINIATURE, RunRecord
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.upgrade.plan import Plan
from tests.unit.test_decision import levels, parts, run, screen
from tests.unit.test_promises import RELEASES
from tests.unit.test_rehearse import OUT_OF_MEMORY, checked, stopped, whole

WRONG = Failure(COMPARISON, Finding("check", "answers: request 3 is off", code="answers.wrong"))
BACKENDS = {"attention": ["FLASHINFER"], "moe": ["TRITON"], "gemm": ["Unquantized"]}
NAMES = ("paged_attention", "fused_moe", "gumbel_sample")
EXECUTED = [KernelUse(name, 1, "executed") for name in NAMES]
FA3 = KernelUse("FlashAttention 3", 1, "contract", role="attention")
FULL_SIZE = whole(backends=BACKENDS)


def small(failure=None, gaps=(), kernels=EXECUTED, **fields):
    stages = list(map(Stage, ["load", "graph capture", COMPARISON]))
    its_run = whole(stages=stages, backends=BACKENDS, kernels=kernels, gaps=list(gaps))
    usual = {"reference": "transformers", "compared": 2000, "largest_error": 0.07, "limit": 0.2}
    usual |= {"weights": "abc", "probe": [-1.0, -2.0], "differs": ["It has 2 layers of 32."]}
    usual["contracts"] = [use.name for use in kernels if use.evidence == "contract"]
    return Miniature(replace(its_run, failure=failure, finished=not failure), **usual | fields)


def both(miniature, **fields):
    return run(rehearsal=FULL_SIZE, miniature=miniature, **fields)


@pytest.fixture
def rehearse(monkeypatch, tmp_path, capsys):
    def answer(rehearsal, miniature):
        found = replace(checked(), rehearsal=rehearsal, miniature=miniature)
        monkeypatch.setattr(command.Acts, "rehearse", lambda *_: found)
        path = tmp_path / "r.json"
        options = ["--guard-gpu=sim", "--gpu=b200", f"--json={path}"]
        status = main(["rehearse", *options, "--", "vllm", "serve", "m"])
        said = " ".join(capsys.readouterr().out.split())
        assert main(["report", str(path)]) == status
        assert RunRecord.read(path).deployment.miniature == miniature
        return status, said, " ".join(capsys.readouterr().out.split())

    return answer


@pytest.mark.parametrize(
    ("rehearsal", "miniature", "status", "words"),
    [
        (whole(), small(), 0, "seeded weights matched transformers in 2,000 log-probabilities."),
        (None, small(), 0, "Only the miniature ran, on a SIMULATED"),
        (whole(), small(kernels=[FA3]), 0, "Contracts stood in for 1 kernel."),
        (whole(), small(reference="itself"), 0, "A fault that both engines share cannot show."),
        (whole(), small(WRONG, first_layer=1), 1, "'the comparison', from layer 1 on."),
        (whole(), small(gaps=["no contract"]), 3, "its numbers are not checked."),
        (whole(), small(compared=0), 3, "its numbers are not checked."),
        (None, Miniature(), 3, "its numbers are not checked."),
        (whole(gaps=["cuFoo"]), small(), 3, "It ran on a SIMULATED"),
        (whole(), None, 0, "No numbers were checked."),
        (stopped("load", OUT_OF_MEMORY), None, 1, "No numbers were checked."),
    ],
)
def test_the_verdict(rehearse, rehearsal, miniature, status, words):
    given, said, reported = rehearse(rehearsal, miniature)
    assert given == status
    assert words in said.partition("Verdict:")[2]
    assert ("checked no numbers" in reported) == (miniature is None)


def test_the_manifest_says_how_much_what_differs_and_where(rehearse):
    miniature = small(WRONG, kernels=[FA3], first_layer=0, without={"graphs": "passes"})
    for text in rehearse(whole(), miniature)[1:]:
        for words in (
            "Miniature on a SIMULATED",
            "0.07 nats; the limit is 0.2",
            "first layer that parts 0",
            "without graphs the fault goes away",
            "that was not checked (1): FlashAttention 3",
            "says nothing of the real ones. It has 2 layers of 32.",
            "in the miniature's stage 'the comparison': answers: request 3 is off",
        ):
            assert words in text


@pytest.mark.parametrize(("is_simulated", "evidence"), [(True, "computed"), (False, "hardware")])
def test_its_evidence(is_simulated, evidence):
    gpu = replace(PROFILES["h100"].simulated(), simulated=is_simulated)
    last = record_of_rehearsal(replace(checked(), miniature=small()), gpu, []).results[-1]
    assert (last.id, last.outcome, last.evidence) == (MINIATURE, "passed", evidence)


def test_its_failure_can_be_a_known_bug(monkeypatch):
    symptoms, facts = [{"code": "answers.wrong"}], {"act": "miniature", "stage": COMPARISON}
    bug = known_bugs.KnownBug("it", "A title", "vllm", "", "", "0.1", symptoms, rehearsal=facts)
    monkeypatch.setitem(known_bugs.catalogue(), "it", bug)
    assert both(small(WRONG)).results[-1].known_bug == "it"


@pytest.mark.parametrize(
    ("miniature", "raised"),
    [
        (small(), "attention MoE sampling graphs scheduling"),
        (small(other_backends=["moe"]), "attention sampling graphs scheduling"),
        (small(kernels=[*EXECUTED, FA3]), "MoE sampling graphs scheduling"),
        (small(kernels=EXECUTED[:1]), "attention graphs scheduling"),
        (small(reference="itself"), "graphs scheduling"),
        (small(gaps=["no contract"]), ""),
        (small(WRONG), ""),
    ],
)
def test_which_parts_have_their_numbers_checked(miniature, raised):
    found = levels(compare(both(miniature), both(miniature)))
    assert [name for name, level in found.items() if level == coverage.NUMBERS] == raised.split()


def test_a_contract_has_its_own_level_and_a_command_that_runs_both_acts():
    words = ["--only", "miniature", "--source=vllm", "serve.sh"]
    record = both(small(kernels=[*EXECUTED, FA3]), words=words)
    attention, _, gemm, *_ = parts(compare(record, record))
    assert attention.level == gemm.level == coverage.BY_CONTRACT
    assert "plain torch in place of FlashAttention 3" in attention.basis
    assert gemm.closer.command == "vllm-guard rehearse --guard-gpu=real --json=real.json serve.sh"


def test_with_no_full_size_a_backend_may_not_be_the_deployments():
    deployment = replace(checked(), miniature=small(), layers=[])
    record = record_of_rehearsal(deployment, PROFILES["b200"].simulated(), [])
    verdict = compare(record, record)
    assert (verdict.status, levels(verdict)["attention"]) == (0, coverage.PARTLY)


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        (small(), small(probe=[-1.0, -2.39]), 0, "differ by at most 0.39 nats"),
        (small(), small(probe=[-1.0, -2.41]), 1, "differ by 0.41 nats"),
        (small(), small(probe=[-9.0, -2.0], weights="other"), 0, "different weights"),
        (small(), small(WRONG), 1, "The miniature fails on the new stack."),
        (small(WRONG), small(WRONG), 1, "The miniature fails on both stacks."),
        (small(WRONG), small(probe=[-9.0, -2.0]), 0, "Fixed"),
        (small(), small(kernels=[FA3]), 0, "numbers by contract attention"),
        (small(), small(reference="itself"), 3, "Only the old miniature was compared with"),
        (small(), small(gaps=["no contract"]), 3, "no contract"),
        (small(), None, 3, "the miniature: not in the new run"),
        (small(gaps=["no contract"]), None, 0, "No regression"),
        (None, small(), 0, "No regression"),
        (None, small(WRONG), 1, "had not been checked"),
    ],
)
def test_a_comparison(old, new, status, words):
    verdict = compare(both(old), both(new))
    assert (verdict.status, words in screen(verdict)) == (status, True), screen(verdict)


def test_a_miniature_changes_no_verdict_against_an_earlier_releases_record():
    old = RunRecord.read(RELEASES / "4ad5dd3/rehearsal.record.json")
    gpu = PROFILES[old.deployment.gpu_class].simulated()
    new = record_of_rehearsal(replace(old.deployment, miniature=small()), gpu, old.arguments)
    assert (compare(old, new).status, compare(new, old).status) == (0, 3)


@pytest.mark.parametrize("only", [None, "full"])
def test_an_upgrade_runs_both_acts_unless_it_is_told(tmp_path, only):
    stacks = {"new": SimpleNamespace(version="1")}
    gpu = PROFILES["h100"].simulated()
    first = Plan(stacks, gpu, "quick", None, ["--", "m"], tmp_path, only=only).steps("new")[0]
    assert first.arguments[-3] == ("--only=full" if only else f"--json={first.path}")


WRONG_CHAT = Outcome("chat", 2, ["a chat"], [Symptom("it was refused", values={"case": "a chat"})])


def served(*checks, **fields):
    miniature = small(**fields)
    miniature.run.checks = list(checks)
    return miniature


@pytest.mark.parametrize(
    ("flags", "miniature", "row", "level"),
    [
        ([], None, "HTTP", coverage.UNCHECKED),
        ([], served("HTTP"), "HTTP", coverage.ANSWERS),
        ([], served("HTTP", failure=WRONG), "HTTP", coverage.UNCHECKED),
        ([], served("HTTP", kinds=[WRONG_CHAT]), "HTTP", coverage.PARTLY),
        ([], served("HTTP"), "tools", None),
        (["--enable-auto-tool-choice"], served("HTTP"), "tools", coverage.UNCHECKED),
        (["--enable-auto-tool-choice"], served("tools"), "tools", coverage.ANSWERS),
        (["--enable-auto-tool-choice"], served("reasoning"), "tools", coverage.PARTLY),
        (["--enable-lora"], served("adapters"), "adapters", coverage.ANSWERS),
        (["--enable-lora"], served(), "adapters", coverage.UNCHECKED),
        (["--kv-transfer-config"], served("pair"), "moved memory", coverage.ANSWERS),
        ([], served("images"), "media", coverage.ANSWERS),
    ],
)
def test_a_kind_of_request_has_a_row_if_the_deployment_takes_it(flags, miniature, row, level):
    assert levels(compare(run(), both(miniature, unexercised=flags))).get(row) == level


def test_collectives_have_numbers_only_if_the_miniature_had_several_ranks():
    def level(**fields):
        record = run(rehearsal=whole(world_size=8, ranks=[0]), miniature=small(**fields))
        return levels(compare(run(), record))["collectives"]

    assert level(ranks=1) == coverage.UNCHECKED
    assert level(ranks=2, collectives=900) == coverage.BY_CONTRACT


def test_a_kind_of_request_that_only_the_old_miniature_got_is_a_gap():
    old, new = both(served("HTTP", "tools")), both(served("HTTP"))
    assert list(gaps_between(old, new)) == ["Only the old miniature had the check 'tools'."]
    assert not list(gaps_between(new, old))
