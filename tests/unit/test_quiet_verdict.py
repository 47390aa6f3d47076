"""What an upgrade's verdict tells as a change, what it does not, and what it says was left out."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_vllm_guard.engine.judgements import NO_PLAIN_DEFAULT, Judgement
from pytest_vllm_guard.engine.manifest import KernelUse
from pytest_vllm_guard.engine.start.vllm_warnings import Warnings
from pytest_vllm_guard.known_bugs import catalogue
from pytest_vllm_guard.report import coverage, deployment_changes, layout
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.printers import markdown
from pytest_vllm_guard.report.record import BugStatus, Result
from pytest_vllm_guard.simulator.triton.definitions import definition_of
from tests.unit.test_decision import CRASH, attention, changes, levels, run, screen
from tests.unit.test_miniature_reports import WRONG, served, small
from tests.unit.test_rehearse import OUT_OF_MEMORY, checked, stopped, whole

TOP_P = "vllm.v1.sample.ops.topk_topp_triton"
CUTLASS = KernelUse("cutlass_gemm", 9, "audited")


def triton(name, digest, module=TOP_P):
    return KernelUse(name, 1, "audited", "Triton", module=module, digest=digest)


def launching(*kernels, results=(), miniature=None, **fields):
    kernels = [*kernels, KernelUse("at::native::elementwise_kernel", 1, "audited")]
    return run(*results, rehearsal=whole(kernels=kernels, **fields), miniature=miniature)


def swept(*names, evidence="emulated", outcome="passed"):
    properties = {"guard_kernels": list(names)}
    return Result(f"t.py::test[{names[0]}]", outcome, evidence=evidence, properties=properties)


OLD_SAMPLER = triton("_topk_topp_kernel", "a")
NEW_SAMPLER = triton("_levels_kernel", "b"), triton("_filter_kernel", "c")
IN_CUDA = KernelUse("vllm::top_p_kernel", 1, "audited")
BOTH = "_levels_kernel", "_filter_kernel"


@pytest.mark.parametrize(
    ("results", "ending"),
    [
        ([swept(*BOTH)], "were checked by 1 case."),
        ([swept(BOTH[0]), swept(BOTH[1])], "were checked by 2 cases."),
        ([swept(BOTH[0])], "were checked for 1 of 2 kernels, by 1 case."),
        ([swept(*BOTH, evidence="host-only")], "were not checked."),
        ([swept(*BOTH, evidence="contract")], "were not checked."),
        ([swept(*BOTH, outcome="failed")], "were not checked."),
        ([swept("_gumbel_sample_kernel")], "were not checked."),
    ],
)
def test_numbers_were_checked_only_if_a_case_compared_those_kernels(results, ending):
    old, new = launching(OLD_SAMPLER), launching(*NEW_SAMPLER, results=results)
    assert changes(old, new).notes == [f"The top-p sampler was rewritten, and its numbers {ending}"]
    verdict = compare(old, new)
    assert "_kernel" not in screen(verdict)
    assert "_levels_kernel" in markdown.render(layout.report_of(verdict))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([OLD_SAMPLER], [triton("_topk_topp_kernel", "edited")]),
        ([OLD_SAMPLER], [OLD_SAMPLER, *NEW_SAMPLER]),
        ([OLD_SAMPLER], [triton("_top_p_kernel", "d", "another.library")]),
        ([OLD_SAMPLER, IN_CUDA], [*NEW_SAMPLER, IN_CUDA]),
        ([KernelUse("_topk_topp_kernel", 1, "audited")], NEW_SAMPLER),  # an earlier record
    ],
)
def test_less_evidence_does_not_make_a_rewrite(old, new):
    (note,) = changes(launching(*old), launching(*new)).notes
    assert note.startswith("The top-p sampler has new or changed kernels")


def test_a_part_that_only_loses_kernels_has_changed_too():
    notes = changes(launching(OLD_SAMPLER), launching()).notes
    assert notes == ["The top-p sampler has dropped some of its kernels."]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD_SAMPLER, triton("_other_name", "a", "vllm.v1.sample.moved")),
        (KernelUse("_topk_topp_kernel", 1, "audited"), OLD_SAMPLER),
        (KernelUse("moe_sm100.run_moe", 1, "listed"), KernelUse("gen_moe.run_moe", 1, "listed")),
        (KernelUse("cublasGemmEx", 1, "listed"), KernelUse("cublasLtMatmul", 1, "listed")),
        (KernelUse("triton_poi_a", 1, "audited"), KernelUse("triton_poi_b", 1, "audited")),
        (KernelUse("at::native::a", 1, "audited"), KernelUse("at::native::b", 1, "audited")),
    ],
)
def test_another_name_for_a_kernel_is_no_change(old, new):
    assert changes(launching(old), launching(new)).notes == [deployment_changes.NOTHING]


@pytest.mark.parametrize(
    ("name", "options", "is_checked"),
    [
        ("fused_moe", {}, True),
        ("fused_moe", {"reference": "itself"}, False),
        ("fused_moe", {"failure": WRONG}, False),
        ("top_p_sampling", {}, False),
    ],
)
def test_a_miniature_checks_what_comes_before_the_sampler(name, options, is_checked):
    miniature = small(kernels=[KernelUse(name, 1, "executed")], **options)
    new = launching(KernelUse(name, 1, "audited"), miniature=miniature)
    ending = "were checked by the miniature." if is_checked else "were not checked."
    assert changes(launching(), new).notes[0].endswith(ending)


def test_a_digest_is_of_the_code_and_its_helpers_and_of_no_name():
    def digest(name="k", helper="add", comment="", step="1"):
        def jit(source, **known):
            function = SimpleNamespace(__globals__=known)
            return SimpleNamespace(src=source, fn=function, __module__="vllm.ops")

        called = jit(f"def {helper}(x):\n    return x + {step}")
        source = f"def {name}(x):\n    {comment}\n    store({helper}(x))"
        return definition_of(jit(source, **{helper: called})).digest

    assert digest() == digest("j", "plus", "# why") == digest(comment='"""What."""')
    assert len({digest(), digest(step="2"), digest(comment="x += 1")}) == 3


@pytest.mark.parametrize(
    ("before", "after", "is_a_change"),
    [
        ([CUTLASS], [CUTLASS], False),
        ([CUTLASS], [KernelUse("marlin::Marlin", 9, "audited")], True),
        ([], [], True),
    ],
)
def test_a_backend_is_the_same_if_it_launches_the_same_kernels(before, after, is_a_change):
    old, new = (launching(*k, backends={"gemm": [n]}) for k, n in ((before, "A"), (after, "B")))
    assert ("GEMM backend A -> B" in screen(compare(old, new))) == is_a_change


def test_a_real_gpu_lists_no_kernels_so_none_has_changed():
    real, simulated = run(rehearsal=whole(kernels=[])), launching(CUTLASS)
    assert changes(real, simulated).notes == [deployment_changes.NOTHING]


@pytest.mark.parametrize(
    ("module", "role"), [(TOP_P, "sampling"), ("vllm.v1.worker.gpu.mm.rope", "other")]
)
def test_only_a_package_of_one_part_decides_a_kernels_role(module, role):
    assert triton("_kernel", "a", module).role == role


def test_another_attention_backend_is_always_a_change():
    kernel = KernelUse("merge_attn_states", 1, "audited")
    old, new = (launching(kernel, backends={"attention": [name]}) for name in "AB")
    assert "attention backend A -> B" in screen(compare(old, new))


def test_any_loss_of_kv_cache_is_told_and_a_slight_gain_is_not():
    more, less = (launching(kv_tokens=n, weights_gib=n / 1000) for n in (10_000, 9_990))
    rows = [each.rows for each in changes(more, less).its_own]
    assert rows == [[("tokens of KV cache", "10,000", "9,990 (-0.1%)")]]
    assert not changes(less, more).its_own


@pytest.mark.parametrize("new", [NO_PLAIN_DEFAULT, "vllm_mm_dcWR7R5ZQIu8aHIBL4NtOA"])
def test_a_random_default_is_no_change_even_in_an_earlier_record(new):
    old, new = (run(flag_defaults={"--a": each}) for each in ("vllm_mm_" + "x" * 22, new))
    assert not compare(old, new).changes


def test_a_warning_keeps_its_advice():
    advice = "Set --other to avoid it."
    for words in (100, 1000):
        (heard := Warnings()).add(f"{'word ' * words}{advice}")
        assert advice in screen(compare(run(), run(warnings=heard.found)))


def test_a_warning_that_an_earlier_record_cut_is_not_new():
    text = "word " * 120
    assert not changes(run(warnings=[f"{text[:397]}..."]), run(warnings=[text])).its_own


def test_the_first_screen_has_what_was_left_out_though_both_stacks_did():
    left_out, deprecated = (
        ["No tokenizer could be had.", "The encoder never ran."],
        "a is deprecated",
    )
    record = run(rehearsal=whole(left_out=left_out), warnings=[deprecated], unexercised=["--port"])
    verdict = compare(record, record)
    for text in (screen(verdict), markdown.render(layout.report_of(verdict))):
        first = text.partition(layout.COVERAGE)[0]
        assert all(first.count(each) == 1 for each in (*left_out, deprecated, "--port"))


@pytest.mark.parametrize(
    ("miniature", "flags", "level"),
    [
        (None, [], coverage.UNCHECKED),
        (served("HTTP"), [], coverage.UNCHECKED),
        (served("HTTP", has_its_tokenizer=True), [], coverage.ANSWERS),
        (served("HTTP", has_its_tokenizer=True, failure=WRONG), [], coverage.UNCHECKED),
        (None, ["--skip-tokenizer-init"], None),
    ],
)
def test_the_tokenizer_is_checked_only_if_it_was_the_models(miniature, flags, level):
    verdict = compare(run(), run(miniature=miniature, unexercised=flags))
    assert levels(verdict).get("tokenizer") == level


def test_a_fixed_bug_is_told_by_its_title_and_effect():
    bug = catalogue()["vllm_top_p_race"]
    good = Result("t.py::test", "passed", evidence="emulated")
    old = run(replace(good, outcome="failed", finding=CRASH, known_bug=bug.id))
    old.known_bugs[bug.id] = BugStatus.present(bug, old.stack)
    text = screen(compare(old, run(good)))
    assert bug.title in text
    assert bug.effect in text


def failing(release):
    return run(rehearsal=stopped("load", OUT_OF_MEMORY), release=release)


REFUSED = [*checked().judgements, Judgement("--swap-space", "failed", "no such flag")]


@pytest.mark.parametrize(
    ("old", "new", "verb"),
    [
        (run(), failing("0.36.0"), "broke"),
        (run(), run(judgements=REFUSED, release="0.36.0+cu129"), "broke"),
        (failing("0.17.1"), run(release="0.36.0"), "mended"),
        (failing("0.17.1"), failing("0.36.0"), None),
        (run(), failing("0.17.1"), None),
        (run(), failing("0.37.0.dev5+gabc"), None),
        (run(attention()), run(attention("failed"), release="0.36.0"), None),
    ],
)
def test_bisect_is_offered_where_it_can_find_a_release(old, new, verb):
    text = screen(compare(old, new))
    command = "vllm-guard bisect --from 0.17.1 --to 0.36.0 --gpu b200 serve.sh"
    assert (f"{verb} it: {command} " in text) if verb else ("bisect" not in text)


def test_the_sampler_is_not_graded_above_its_kernels():
    def level(*results):
        new = launching(*NEW_SAMPLER, results=results, miniature=small())
        return levels(compare(new, new))["sampling"]

    assert [level(swept(*BOTH)), level(swept(BOTH[0]))] == [coverage.NUMBERS, coverage.PARTLY]


@pytest.mark.parametrize(("gpus", "relied_on"), [(1, ["--a"]), (2, ["--a", "--all2all-backend"])])
def test_only_defaults_with_a_known_effect_get_a_row(gpus, relied_on):
    was = dict.fromkeys(("--a", "--all2all-backend", "--b"), "1")
    now = dict.fromkeys(was, "2") | {"--b": "None"}
    old, new = (run(flag_defaults=each, settings={"gpus": gpus}) for each in (was, now))
    assert [[name for name, *_ in e.rows] for e in changes(old, new).its_own] == [
        relied_on,
        ["--b"],
    ]


def test_each_command_to_bisect_names_its_failure_if_both_stacks_have_one():
    refused = [*checked().judgements, Judgement("--gone", "failed", "this vLLM has no such flag")]
    old = run(rehearsal=stopped("load", OUT_OF_MEMORY))
    shown = screen(compare(old, run(release="0.36.0", judgements=refused)))
    assert shown.index("-k check::--gone") < shown.index("-k rehearsal::load")
    assert "It started and served, once we had set its problems aside." in shown
