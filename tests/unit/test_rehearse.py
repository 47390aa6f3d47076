"""What `vllm-guard rehearse` makes of a check and a manifest: its verdict, record and reports."""

from dataclasses import replace

import pytest

from ci.maintain.sightings import sightings_of
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.cli import main
from pytest_vllm_guard.cli import rehearse as command
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.judgements import (
    ENDED,
    Deployment,
    Judgement,
    LayerKind,
    MemoryEstimate,
)
from pytest_vllm_guard.engine.manifest import Failure, KernelUse, Rehearsal, Stage
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report import record as records
from pytest_vllm_guard.report.record import RunRecord
from tests.support.helpers import Run
from tests.unit.test_reports import MARKUP, Page

STAGES = ["import", "configuration", "load", "profile", "KV cache", "serve: a shared prefix"]
OUT_OF_MEMORY = Finding("exception", "OutOfMemoryError: 2 GiB", "torch/utils/_device.py in call")
SIGFPE = next(
    seen.finding
    for seen in sightings_of(known_bugs.catalogue()["vllm_27194"])
    if seen.finding.kind == "crash"
)
NO_TOKENIZER = {"missing tokenizer": ("not_checked", "No tokenizer could be had.", "no_tokenizer")}


def checked(**outcomes):
    subjects = ("command line", "configuration", "model", "memory")
    outcomes = dict.fromkeys(subjects, ("passed",)) | outcomes
    return Deployment(
        "vllm serve m",
        "b200",
        [Judgement(subject, *how) for subject, how in outcomes.items() if how],
        settings={"cascade_attention": True},
        layers=[LayerKind("full attention", "FLASHINFER", True, 12, 1, 128)],
        memory=MemoryEstimate(1, 1, 1, 1, 1, 1),
    )


def whole(**fields):
    kernels = [KernelUse("gemm", 9, "audited"), KernelUse("fused_moe", 2, "listed")]
    found = Rehearsal(list(map(Stage, STAGES)), True, kernels=kernels, weights_gib=2, kv_tokens=99)
    return replace(found, **{"backends": {"attention": ["FLASHINFER"]}, **fields})


def stopped(stage, finding=None, **fields):
    stages = list(map(Stage, STAGES[: STAGES.index(stage) + 1]))
    return Rehearsal(stages, failure=finding and Failure(stage, finding, "its frames"), **fields)


@pytest.fixture
def cli(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: Run(main(words), capsys.readouterr().out, None)


@pytest.fixture
def rehearse(cli, monkeypatch, tmp_path):
    """Runs the command, with given answers in place of its process."""

    def run(rehearsal, deployment=None, *words, name="new.json", release="0.10.2"):
        monkeypatch.setattr(records, "versions", lambda: {"vllm": release})
        found = deployment or checked()

        def supervise(_start, order, *_):
            is_rehearsed = order.act == "full" and not settlement.obstacle(found)
            return replace(found, rehearsal=rehearsal if is_rehearsed else None)

        monkeypatch.setattr(command.supervisor, "start_of", lambda *_, **__: None)
        monkeypatch.setattr(command.supervisor, "supervise", supervise)
        options = ["--only=full", "--gpu=b200", "--guard-gpu=sim", f"--json={name}", *words]
        done = cli("rehearse", *options, "--", "vllm", "serve", "m")
        done.record = RunRecord.read(tmp_path / name)
        assert done.record.exit_status == done.status == cli("report", name).status
        return done

    return run


@pytest.mark.parametrize(
    ("rehearsal", "outcomes", "status"),
    [
        (whole(), {}, 0),
        (whole(left_out=["There is no tokenizer."]), {}, 0),
        (whole(gaps=["cuFoo is not modelled."]), {}, 3),
        (stopped("profile"), {}, 3),
        (stopped("load", OUT_OF_MEMORY), {}, 1),
        (whole(), {"--gone": ("failed", "no such flag")}, 1),
        (whole(), {"--tokenizer-mode": ("failed", "invalid tokenizer mode")}, 1),
        (whole(), {"memory": ("failed", "an estimate")}, 0),
        (stopped("KV cache", gaps=["x"]), {"memory": ("failed", "an estimate")}, 1),
        (whole(), {"model": ("not_checked", "it needs its files"), "memory": None}, 0),
        (whole(), {"model": ("failed", "heads are not divisible")}, 1),
        (whole(), {"metrics": ("not_checked", "an unknown API")}, 3),
        (stopped("configuration", SIGFPE), {"configuration": ("not_checked", "", ENDED)}, 1),
        (whole(), NO_TOKENIZER, 0),
        (whole(), {"missing drafter": ("not_checked", "It ran with no speculation.")}, 3),
        (stopped("configuration", gaps=["x"]), NO_TOKENIZER, 3),
        (stopped("configuration", OUT_OF_MEMORY), NO_TOKENIZER, 1),
    ],
)
def test_the_exit_status(rehearse, rehearsal, outcomes, status):
    run = rehearse(rehearsal, checked(**outcomes))
    assert run.status == status
    assert run.record.deployments["b200"].rehearsal == rehearsal


def test_nothing_is_rehearsed_without_a_configuration(rehearse):
    for how, status in ((("not_checked", "no model"), 3), (("failed", "no"), 1), (None, 3)):
        run = rehearse(whole(), checked(configuration=how))
        assert (run.status, run.record.deployments["b200"].rehearsal) == (status, None)
        assert "Nothing was rehearsed, as " in run.output


@pytest.mark.parametrize(
    ("rehearsal", "starts"), [(whole(), 1), (stopped("profile", OUT_OF_MEMORY), 2)]
)
def test_only_an_engine_that_sized_no_cache_is_followed_by_a_check(monkeypatch, rehearsal, starts):
    acts = []

    def supervise(_start, order, *_):
        acts.append(order.act)
        return replace(checked(), rehearsal=None if order.act == "check" else rehearsal)

    monkeypatch.setattr(command.supervisor, "start_of", lambda *_, **__: None)
    monkeypatch.setattr(command.supervisor, "supervise", supervise)
    found = command.Acts(None, PROFILES["b200"].simulated(), 7, print).rehearse("full")
    assert (acts, found.rehearsal) == (["full", "check"][:starts], rehearsal)


def test_a_stage_has_not_passed_while_another_runs_inside_it():
    stages = list(map(Stage, ["load", "compile", "profile", "warm-up", "graph capture"]))
    assert settlement.passed_stages(Rehearsal(stages)) == ["load", "compile", "profile"]


def test_a_pass_is_labelled_and_replaces_the_estimate(rehearse):
    run = rehearse(whole())
    assert "Rehearsal on a SIMULATED NVIDIA B200:" in run.output
    assert "1 listed (2 launches), 1 audited (9 launches)" in run.output
    assert "did not run (1): fused_moe\n" in run.output
    assert "ESTIMATE" not in run.output
    assert "SIMULATED" in run.output.splitlines()[-1]
    evidence = {result.id: result.evidence for result in run.record.results}
    assert evidence["rehearsal::load"] == evidence["check::memory"] == "rehearsed"
    assert evidence["check::command line"] == "host-only"


def test_on_a_real_gpu_the_evidence_is_served():
    real = replace(PROFILES["b200"].simulated(), simulated=False)
    record = command.record_of_rehearsal(settlement.settle(checked(), whole()), real, [])
    assert (record.results[-1].evidence, record.results[-1].ran_on) == ("served", "gpu")


def test_a_failure_has_its_stage_root_error_frame_and_known_bug(rehearse):
    run = rehearse(stopped(STAGES[-1], SIGFPE))
    assert "Failed in the stage 'serve: a shared prefix': worker_sigfpe: Crashed" in run.output
    assert "(at flashinfer/prefill.py in paged_run)\n  | its frames" in run.output
    assert "Known bug vllm #27194: move to vllm 0.11.0 or later" in run.output
    assert (run.status, run.record.results[-1].known_bug) == (1, "vllm_27194")


@pytest.mark.parametrize(
    ("rehearsal", "deployment", "release"),
    [
        (stopped("profile", SIGFPE), checked(), "0.10.2"),
        (stopped(STAGES[-1], replace(SIGFPE, where="vllm/a.py in b")), checked(), "0.10.2"),
        (stopped(STAGES[-1], SIGFPE), replace(checked(), settings={}), "0.10.2"),
        (stopped(STAGES[-1], SIGFPE), replace(checked(), layers=[]), "0.10.2"),
        (stopped(STAGES[-1], SIGFPE), checked(), "0.11.0"),
    ],
)
def test_a_near_miss_is_no_known_bug(rehearse, rehearsal, deployment, release):
    run = rehearse(rehearsal, deployment, release=release)
    assert (run.status, run.record.known_bugs) == (1, {})


@pytest.mark.parametrize(
    ("old", "new", "status", "text"),
    [
        (whole(), whole(), 0, "No regression"),
        (whole(stages=list(map(Stage, ["compile", *STAGES]))), whole(), 0, "No regression"),
        (whole(), stopped("load", OUT_OF_MEMORY), 1, "Regressed: 1 case\n  - 1 case: in the"),
        (stopped("load", OUT_OF_MEMORY), whole(), 0, "Fixed: 1 case"),
        (stopped("load", OUT_OF_MEMORY), stopped("load", OUT_OF_MEMORY), 1, "fails on both"),
        (whole(), whole(gaps=["cuFoo is not modelled."]), 3, "cuFoo"),
    ],
)
def test_two_rehearsals_are_compared_by_stage(rehearse, cli, old, new, status, text):
    rehearse(old, name="old.json")
    rehearse(new)
    run = cli("compare", "old.json", "new.json")
    assert (run.status, text in run.output) == (status, True)
    assert "absent" not in run.output


def test_what_changed_between_two_manifests_is_listed(rehearse, cli):
    rehearse(whole(warnings=["took 1 s", "was"], launches_per_decode_step=5), name="old.json")
    new = whole(
        backends={"attention": ["FLASH_ATTN"]},
        weights_gib=2.5,
        kv_tokens=50,
        launches_per_decode_step=7,
        kernels=[KernelUse("gemm", 3, "audited"), KernelUse("topk", 1, "executed")],
        compiled_while_serving=["topk"],
        warnings=["took 2 s", "is"],
    )
    rehearse(new)
    run = cli("compare", "old.json", "new.json")
    changes = run.output.partition("What changes for it:")[2].partition("\n\n")[0]
    assert [" ".join(line.split()) for line in changes.strip().splitlines()] == [
        "How it runs (4):",
        "attention backend FLASHINFER -> FLASH_ATTN",
        "weights 2.00 GiB -> 2.50 GiB (+25.0%)",
        "tokens of KV cache 99 -> 50 (-49.5%)",
        "launches per decode step 5 -> 7 (+40.0%)",
        "New warnings from vLLM (1):",
        "- is",
        "The sampler has new or changed kernels, and its numbers were not checked.",
        "The MoE layer has dropped some of its kernels.",
    ]
    assert (run.status, "NVIDIA B200, SIMULATED" in run.output) == (0, True)


@pytest.mark.parametrize("count", [300, 5000])
def test_the_reports_have_every_kernel_and_keep_text_as_text(rehearse, tmp_path, count):
    text = MARKUP[:-1]
    kernels = [KernelUse(f"kernel_{n}_{'x' * 60}", 1, "listed") for n in range(count)]
    rehearsal = whole(kernels=[KernelUse(text, 2, "listed"), *kernels], warnings=[text] * 50)
    run = rehearse(rehearsal, None, "--html=r.html", "--markdown=r.md")
    assert (len(run.output.splitlines()) < 50, "\x1b" in run.output) == (True, False)
    page, comment = Page((tmp_path / "r.html").read_text()), (tmp_path / "r.md").read_text()
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert all(use.name in page.text for use in kernels)
    assert "Rehearsal on a SIMULATED" in page.text
    assert "Rehearsal on a SIMULATED" in comment
    assert len(comment) < 65536
    assert (kernels[-1].name in comment) == (count == 300)
    assert all("`` <script>" in line for line in comment.splitlines() if "<script>" in line)
