"""The comparison of two runs that rehearsed a deployment: what decides it, and how it is shown."""

import contextlib
import io
import re
from dataclasses import replace

import pytest

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.judgements import Judgement, LayerKind
from pytest_vllm_guard.engine.manifest import KernelUse, Stage
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report import coverage, deployment_changes, layout
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.heat_maps import heat_maps
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.measured import results as measured
from pytest_vllm_guard.report.printers import html, markdown, terminal
from pytest_vllm_guard.report.record import Result
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.report.remedies import with_remedies
from tests.unit.test_rehearse import OUT_OF_MEMORY, checked, stopped, whole
from tests.unit.test_reports import MARKUP, Page

SETTINGS = {
    "gpus": 8,
    "kv_cache_dtype": "bfloat16",
    "trtllm_attention": True,
    "cascade_attention": False,
    "prefix_caching": True,
    "async_scheduling": True,
    "speculation": None,
    "cuda_graphs": "FULL",
}
TRTLLM = KernelUse("fmhaSm100fKernel", 9, "audited")
FA2 = KernelUse("flashinfer::BatchPrefillWithPagedKVCacheKernel", 9, "audited")
CRASH = Finding("crash", "SIGFPE", "in plan")


def attention(outcome="passed", name="a", evidence="host-only", own=False, **case):
    usual = {"api": "vllm", "backend": "default", "head_size": 128, "dtype": "bf16"}
    result = Result(f"t.py::test[{name}]", outcome, gpu="b200", of_deployment=own)
    result.case = usual | {"page_size": 16, "longest_kv": 99} | case
    if outcome == "not_checked":
        return replace(result, reason="its kernels are a download")
    return replace(result, evidence=evidence, finding=CRASH if outcome == "failed" else None)


def run(*results, rehearsal=None, release="0.17.1", words=("--gpu=b200", "serve.sh"), **fields):
    usual = {"settings": SETTINGS, "rehearsal": rehearsal or whole(kernels=[TRTLLM])}
    deployment = replace(checked(), **(usual | fields))
    record = record_of_rehearsal(deployment, PROFILES["b200"].simulated(), ["rehearse", *words])
    record.stack = {"vllm": release}
    record.results += results
    return record


def screen(verdict):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        terminal.show_report(report_of(verdict), terminal.ONE_SCREEN)
    return " ".join(shown.getvalue().split())


def parts(verdict):
    return coverage.parts_of(verdict.runs["New"], verdict.decision.judged)


def changes(old, new):
    return deployment_changes.sort_out(old, new, compare(old, new).changes)


def levels(verdict):
    return {part.name: part.level for part in parts(verdict)}


@pytest.mark.parametrize(
    ("case", "fields", "is_reached"),
    [
        ({}, {}, True),
        ({"head_size": 256}, {}, False),
        ({"dtype": "fp8"}, {}, False),
        ({"backend": "triton"}, {}, False),
        ({"drafts": 3}, {}, False),
        ({"api": "paged_prefill", "backend": "trtllm-gen"}, {}, True),
        ({"api": "paged_prefill", "backend": "fa2"}, {}, False),
        ({"api": "paged_prefill", "backend": "fa2", "own": True}, {}, False),
        ({"api": "paged_prefill", "backend": "fa2"}, {"rehearsal": whole(kernels=[FA2])}, True),
        ({"api": "cascade", "backend": "auto"}, {"rehearsal": whole(kernels=[FA2])}, False),
        # Where reach is not known, a case counts.
        ({"head_size": 256, "backend": "triton"}, {"layers": []}, True),
        ({"dtype": "fp8", "drafts": 3}, {"settings": {}}, True),
        ({"head_size": 256}, {"settings": SETTINGS | {"speculation": "eagle3"}}, True),
        ({"kernel_family": "of a later release"}, {}, True),
    ],
)
def test_only_what_it_reaches_decides(case, fields, is_reached):
    old, new = (run(attention(outcome, **case), **fields) for outcome in ("passed", "failed"))
    verdict = compare(old, new)
    assert verdict.status == int(is_reached)
    shown = verdict.of_tone("bad") if is_reached else verdict.decision.unreached
    assert [(each.title, each.count) for each in shown] == [("Regressed", 1)]


@pytest.mark.parametrize(
    ("bug", "takes_streams", "status"),
    [("vllm_57790", False, 0), ("vllm_57790", True, 1), ("vllm_46243", False, 1), (None, False, 1)],
)
@pytest.mark.parametrize("own", [False, True])
def test_a_bug_of_streams_needs_a_model_that_takes_them(bug, takes_streams, status, own):
    case = {"driver": "stepped", "scheduling": "async", "chunks": 2}
    good = Result("t.py::test", "passed", evidence="cpu-engine", case=case, of_deployment=own)
    bad = replace(good, outcome="failed", finding=CRASH, known_bug=bug)
    settings = SETTINGS | {"streaming_input": takes_streams}
    without, with_it = run(good, settings=settings), run(bad, settings=settings)
    assert compare(without, with_it).status == status
    assert len(compare(with_it, without).of_tone("good")) == status


def test_with_no_rehearsal_every_case_decides():
    old, new = (run(attention(outcome, head_size=256)) for outcome in ("passed", "failed"))
    for record in (old, new):
        record.deployments = {}
    verdict = compare(old, new)
    assert (verdict.status, verdict.decision) == (1, None)


def test_each_break_has_a_cause_and_a_remedy():
    gone = Judgement("--swap-space", "failed", "this vLLM has no such flag")
    new = run(attention("failed"), rehearsal=stopped("load", OUT_OF_MEMORY), release="0.35.0")
    new.results += run(judgements=[gone]).results[:1]
    verdict = compare(run(attention()), new)
    breaks = [with_remedies(each, *verdict.runs.values()) for each in verdict.of_tone("bad")]
    causes = [cause for each in breaks for cause in each.causes]
    assert (verdict.status, len(causes)) == (1, 3)
    text = screen(verdict)
    assert all(cause.text in text and f"Remedy: {cause.remedy}" in text for cause in causes)
    assert "stay on vllm 0.17.1" in text
    assert "The rehearsal did not finish on the new stack" in text


def test_a_move_to_the_transformers_backend_is_said():
    def on(module, name):
        return run(rehearsal=whole(implementation=f"vllm.model_executor.models.{module}.{name}"))

    own, generic = on("llama", "Llama"), on("transformers", "TransformersForCausalLM")
    assert "moves from vLLM's own implementation to the Transformers" in screen(
        compare(own, generic)
    )
    assert not changes(own, on("moved", "Llama")).its_own


def test_a_default_matters_only_if_the_flag_is_not_given():
    given = [*checked().judgements, Judgement("--no-b", "passed")]
    old, new = (
        run(flag_defaults=dict.fromkeys(["--a", "--b", "--no-b"], value), judgements=given)
        for value in "12"
    )
    changed = changes(old, new)
    assert [each.rows for each in changed.its_own] == [[("--a", "1", "2")]]
    assert [each.rows for each in changed.others] == [[("--b", "1", "2")]]


@pytest.mark.parametrize(
    ("results", "level"),
    [
        ([attention(own=True, evidence="emulated")], coverage.NUMBERS),
        (
            [attention(own=True, evidence="emulated"), attention(name="b", own=True)],
            coverage.HOST_SIDE,
        ),
        (
            [attention(own=True, evidence="emulated", api="paged_prefill", backend="fa2")],
            coverage.HOST_SIDE,
        ),
        ([attention(evidence="emulated")], coverage.HOST_SIDE),
    ],
)
def test_attention_has_numbers_only_if_its_own_backend_had(results, level):
    assert levels(compare(run(*results), run(*results)))["attention"] == level


def test_coverage_names_each_part_and_the_commands_for_hardware():
    rehearsal = whole(
        kernels=[
            KernelUse("fused_moe", 9, "listed"),
            KernelUse("cutlass_gemm", 9, "audited"),
            KernelUse("fmha", 9, "listed"),
        ],
        stages=[Stage("graph capture")],
        ranks=[0],
        world_size=8,
    )
    words = ["--gpu", "b200", "--json=a.json", "--server=2", "--", "my file.yaml"]
    verdict = compare(run(), run(rehearsal=rehearsal, words=words))
    assert levels(verdict) == {
        **dict.fromkeys(["attention", "MoE", "collectives", "answers, speed"], coverage.UNCHECKED),
        **dict.fromkeys(["GEMM", "sampling", "graphs", "scheduling"], coverage.HOST_SIDE),
        **dict.fromkeys(["HTTP", "tokenizer"], coverage.UNCHECKED),
    }
    assert [each.command for each in coverage.closers_of(parts(verdict))] == [
        "vllm-guard rehearse --guard-gpu=real --json=real.json --server=2 'my file.yaml'",
        "vllm-guard run kernel --guard-gpu=real --guard-deployment=real.json -k test_its_attention",
        "vllm-guard measure URL --json=measured-new.json",
    ]


def rows(*results, **fields):
    record = run(*results, **fields)
    return {part.name: part for part in parts(compare(record, record))}


def test_no_number_of_helper_kernels_stands_in_for_one_that_never_ran():
    kernels = [
        KernelUse("_combine_sampled_tokens", 900, "executed"),
        KernelUse("top_p_sampling", 1, "listed"),
        KernelUse("dense_blockscaled", 5, "listed"),
        KernelUse("batch_decode_mla", 5, "listed"),
    ]
    found = rows(rehearsal=whole(kernels=kernels))
    for name, level, text in (
        ("sampling", coverage.PARTLY, "top_p_sampling"),
        ("other kernels", coverage.UNCHECKED, "dense_blockscaled"),
        ("GEMM", coverage.UNCHECKED, "among the other kernels"),
        ("attention", coverage.UNCHECKED, "batch_decode_mla"),
    ):
        assert (found[name].level, text in found[name].basis) == (level, True), name


def test_what_was_never_asked_for_is_not_claimed():
    pooling = whole(stages=[Stage("serve: long and short prompts")])
    found = rows(rehearsal=pooling, unexercised=["--port"])
    assert "sampling" not in found
    assert (found["other flags"].level, "--port" in found["other flags"].basis) == (
        coverage.UNCHECKED,
        True,
    )


def test_a_few_cases_do_not_stand_in_for_the_sweep():
    one = attention(own=True, evidence="emulated")
    no_host_code = whole(kernels=[KernelUse("cudnn.sdpa", 1, "listed")])
    found = rows(one, attention("not_checked", "b", own=True), rehearsal=no_host_code)
    assert found["attention"].level == coverage.PARTLY
    for change in ({"keywords": "q1-"}, {"complete": False}):
        record = replace(run(one), **change)
        assert levels(compare(record, record))["attention"] == coverage.HOST_SIDE


@pytest.mark.parametrize(
    ("speeds", "level"),
    [
        ([], coverage.UNCHECKED),
        ([measured.unchecked("speed[a]", "noise")], coverage.UNCHECKED),
        ([measured.unchecked("speed[a]", "noise"), measured.passed("speed[b]")], coverage.PARTLY),
        ([measured.passed("speed[a]")], coverage.NUMBERS),
    ],
)
def test_speed_has_numbers_only_if_it_was_judged(speeds, level):
    found = rows(measured.passed("answers[a]"), *speeds)
    assert (found["answers"].level, found["speed"].level) == (coverage.NUMBERS, level)


@pytest.mark.parametrize(
    ("more", "less", "lost"),
    [
        ({"checkpoint": "the headers of m"}, {}, "the checkpoint's headers"),
        ({"checks": ["start", "plan"]}, {"checks": ["start"]}, "the check 'plan'"),
        ({}, {"left_out_codes": ["no_tokenizer"]}, "the tokenizer"),
        ({}, {"left_out_codes": ["no_processor"]}, "the processor"),
        ({}, {"left_out_codes": ["no_remote_code"]}, "the model's own code"),
        ({}, {"left_out_codes": ["no_drafter"]}, "the drafter"),
    ],
)
def test_a_check_that_the_new_rehearsal_lost_is_a_gap(more, less, lost):
    more, less = (run(attention(), rehearsal=whole(**each)) for each in (more, less))
    verdict = compare(more, less)
    assert (verdict.status, f"had {lost}, and the new one did not" in screen(verdict)) == (3, True)
    assert compare(less, more).status == compare(less, less).status == 0


def test_a_failed_start_covers_nothing():
    verdict = compare(run(), run(rehearsal=stopped("load", OUT_OF_MEMORY)))
    assert set(levels(verdict).values()) == {coverage.UNCHECKED}


def test_a_backend_with_no_case_run_is_drawn_as_such():
    layers = [*checked().layers, LayerKind("MLA", "FLASHMLA"), LayerKind("", "GDN", form="gdn")]
    on_fa2 = attention(name="b", api="paged_prefill", backend="fa2")
    record = run(attention("not_checked"), on_fa2, layers=layers)
    maps = heat_maps(record.results, "", record)
    assert [(each.title, len(each.rows[0]) > 1) for each in maps] == [
        ("vLLM's FLASHINFER, on b200", False),
        ("vLLM's FLASHMLA, on b200", False),
        ("FlashInfer's fa2, on b200", True),
    ]
    shown, _, folded = html.render(report_of(compare(record, record))).partition(layout.UNREACHED)
    assert shown.count("No case ran on this backend") == 4
    assert ("fa2, on b200" in shown, "fa2, on b200" in folded) == (False, True)


def test_all_three_reports_have_one_order_and_the_same_counts():
    def side(outcome):
        reached = [attention(outcome, f"a{n}") for n in range(3)]
        others = [attention(outcome, f"b{n}", head_size=64) for n in range(1200)]
        return run(*reached, *others, attention("not_checked", "c"))

    verdict = compare(side("passed"), side("failed"))
    order = ["vllm serve m", layout.BREAKS, "Regressed: 3 cases", layout.LEFT_OUT]
    order += ["Not checked on either: 1 case", layout.CHANGES, layout.COVERAGE, layout.UNREACHED]
    order += ["1,200 cases (regressed: 1,200)"]
    for text in (
        screen(verdict),
        markdown.render(report_of(verdict)),
        Page(html.render(report_of(verdict))).text,
    ):
        assert re.search(".*".join(map(re.escape, order)), text, re.DOTALL)
        assert "3 cases that this deployment reaches regressed." in text


def test_a_huge_and_hostile_decision_stays_text_and_fits_a_comment(capsys):
    def hostile(number):
        return f"{chr(0x4E00 + number)} {MARKUP[:-1] * 20}"

    failures = [
        replace(attention("failed", n), finding=Finding("exception", hostile(n)), rerun=hostile(n))
        for n in range(300)
    ]
    rehearsal = whole(
        kernels=[KernelUse(hostile(n), 1, "listed") for n in range(300)],
        warnings=list(map(hostile, range(50))),
        backends={"moe": [hostile(0)], "attention": list(map(hostile, range(30)))},
    )
    verdict = compare(run(), run(*failures, rehearsal=rehearsal, command=hostile(1)))
    comment = markdown.render(report_of(verdict))
    assert len(comment) < 65536
    assert comment.endswith(f"{layout.UNREACHED}\n\nNothing.\n\n")
    assert all(
        "`" in line.partition("<script>")[0] for line in comment.split("\n") if "<script>" in line
    )
    assert not {tag for tag, _ in Page(html.render(report_of(verdict))).tags} & {"script", "img"}
    terminal.show_report(report_of(verdict))
    assert "\x1b" not in capsys.readouterr().out
