"""How `upgrade` runs its steps. A script stands in for each stack, and writes prepared records."""

import shutil
import sys
from dataclasses import replace

import pytest

from pytest_vllm_guard.cli import main, upgrade
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.judgements import Judgement
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report.record import BugStatus, Result, RunRecord
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.upgrade import plan, stacks, steps
from pytest_vllm_guard.upgrade.time_left import TimeLeft
from tests.unit import test_decision
from tests.unit.test_decision import SETTINGS, attention
from tests.unit.test_rehearse import OUT_OF_MEMORY, checked, stopped, whole

STACK = """
import os, pathlib, signal, subprocess, sys, time
here, step = pathlib.Path(__file__).parent, sys.argv[2] if sys.argv[1] == "run" else sys.argv[1]
with open(here.parent / "ran", "a") as ran:
    print(here.name, step, file=ran)
given = dict(word.split("=", 1) for word in sys.argv if "=" in word)
text = (here / f"{step}.json").read_text().replace("SOURCE", given.get("--guard-deployment", ""))
pathlib.Path(given.get("--json") or given["--guard-json"]).write_text(text)
if (here / f"{step}.py").exists():
    exec((here / f"{step}.py").read_text())
"""
INTERRUPT = "os.kill(os.getppid(), signal.SIGINT); time.sleep(60)"
ALL = ["engine", "kernel", "rehearse"]


def suite(*results, **fields):
    record = replace(RunRecord.begin([], "quick"), selected=len(results))
    return replace(record, **{"results": list(results), "complete": True} | fields)


@pytest.fixture
def prepare(tmp_path, write):
    def prepare(release, step, record, then=None):
        record.stack = {"vllm": release}
        write(STACK, f"{release}/vllm_guard.py")
        record.write(tmp_path / release / f"{step}.json")
        if then:
            write(then, f"{release}/{step}.py")

    for release in ("1.0", "2.0", "3.0"):
        prepare(release, "rehearse", test_decision.run())
        prepare(release, "kernel", suite(attention(own=True)))
        prepare(release, "engine", suite(Result("engine", "passed")))
    return prepare


@pytest.fixture
def run(monkeypatch, tmp_path, write, prepare, capsys):
    """Returns the status, the steps that ran on the old stack, and all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    write("vllm serve model", "serve.sh")
    monkeypatch.setattr(
        stacks, "prepare", lambda v, *_: stacks.Stack(sys.executable, v, tmp_path / v)
    )
    monkeypatch.setattr(stacks.Stack, "state", property(lambda stack: stack.version))
    monkeypatch.setattr(plan, "state_of_ours", lambda: "the same")
    monkeypatch.setattr(upgrade.signal, "signal", lambda *_: None)
    for name in ("_POLL_SECONDS", "_LOOK_SECONDS", "_PROGRESS_SECONDS"):
        monkeypatch.setattr(steps, name, 0.02)

    def run(*words, old="1.0", new="2.0"):
        write("", "ran")
        options = [f"--from={old}", f"--to={new}", "--guard-gpu=sim", "--gpu=b200", *words]
        status = main(["upgrade", *options, "serve.sh"])
        ran = [line.split() for line in (tmp_path / "ran").read_text().splitlines()]
        shown = capsys.readouterr()
        return status, sorted(step for side, step in ran if side == old), shown.err + shown.out

    return run


def test_the_old_stack_runs_once(run, tmp_path):
    assert run()[:2] == (0, ALL)
    status, ran, shown = run(new="3.0")
    assert (status, ran) == (0, [])
    assert "reused" in (tmp_path / "vllm-guard-1.0-to-3.0/summary.md").read_text()
    assert "new (3.0) kernel suite: started" in shown
    assert run(old="2.0", new="3.0")[:2] == (0, [])


@pytest.mark.parametrize("option", ["--restart", "--everything", "--tier=full", "--only=full"])
def test_another_option_runs_it_again(run, option):
    run()
    assert run(option)[1] == ALL


def test_another_input_runs_it_again(run, write, monkeypatch):
    run()
    write("{}", "model/config.json")
    assert run()[1] == ALL
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "TRITON_ATTN")
    assert run()[1] == ALL
    monkeypatch.setattr(stacks.Stack, "state", property(lambda stack: f"{stack.version} patched"))
    assert run()[1] == ALL


def test_an_input_that_changes_under_a_step_spoils_its_record(run, prepare, write, tmp_path):
    write("{}", "model/config.json")
    edit = "(here.parent / 'model/config.json').write_text('{ }')"
    prepare("1.0", "rehearse", test_decision.run(), edit)
    run()
    (tmp_path / "1.0/rehearse.py").unlink()
    assert run()[1] == ALL


def test_the_old_suites_run_again_if_the_new_stack_reaches_more(run, prepare):
    run()
    prepare("3.0", "rehearse", test_decision.run(settings=SETTINGS | {"speculation": "ngram"}))
    assert run(new="3.0")[1] == ["engine", "kernel"]


@pytest.mark.parametrize(
    "result",
    [
        attention("not_checked", own=True),
        replace(attention("failed"), finding=Finding("hang", "no sign of life")),
        replace(attention("failed"), finding=Finding("harness", "the disk is full")),
    ],
)
def test_a_result_that_may_not_last_is_not_reused(run, prepare, result):
    prepare("1.0", "kernel", suite(attention(name="other"), result))
    run()
    assert run()[1] == ["kernel"]


def test_a_gap_is_reused_while_the_new_stack_has_it_too(run, prepare):
    offline = test_decision.run(rehearsal=whole(gaps=["No kernels"], gap_codes=["download"]))
    for release in ("1.0", "2.0"):
        prepare(release, "rehearse", offline)
    assert [run()[:2], run()[:2]] == [(3, ALL), (3, [])]
    later = replace(test_decision.run(), started="2100-01-01T00:00:00+00:00")
    for release in ("1.0", "2.0"):
        prepare(release, "rehearse", later)
    assert run()[:2] == (0, ALL)


def test_a_model_that_cannot_be_had_is_told_at_once_and_ends_the_run(run, prepare):
    absent = Judgement("configuration", "not_checked", "the hub did not give its config.json")
    deployment = replace(checked(), judgements=[Judgement("command line", "passed"), absent])
    record = record_of_rehearsal(deployment, PROFILES["b200"].simulated(), ["rehearse"])
    prepare("2.0", "rehearse", record)
    assert run()[:2] == (3, ALL)  # the old stack still says what the deployment reaches
    prepare("1.0", "rehearse", record)
    status, ran, shown = run("--restart")
    assert (status, ran) == (3, ["rehearse"])
    assert f"NOT CHECKED on 2.0: configuration: {absent.text}\n" in shown
    assert "Verdict: Nothing was rehearsed on the new stack" in shown
    assert run("--everything")[1] == ALL


def test_a_damaged_record_is_not_reused(run, tmp_path):
    run()
    for path in tmp_path.glob("cache/results/*/record.json"):
        path.write_text(path.read_text().replace("passed", "failed"))
    assert run()[:2] == (0, ALL)


def test_a_reused_command_names_the_new_folder(run, prepare, tmp_path):
    prepare("1.0", "kernel", suite(replace(attention("failed", own=True), rerun="pytest SOURCE")))
    run("--out=first")
    shutil.rmtree(tmp_path / "first")
    assert run("--out=second")[1] == []
    (result,) = RunRecord.read(tmp_path / "second/old-kernel.json").results
    assert result.rerun == f"pytest {tmp_path}/second/old-rehearsal.json"


def told(shown):
    return [line for line in shown.splitlines() if line.startswith("FAILS")]


def test_a_break_is_told_while_its_step_runs_and_an_interruption_leaves_it(run, prepare, tmp_path):
    unfinished = replace(
        test_decision.run(rehearsal=stopped("load", OUT_OF_MEMORY)), complete=False
    )
    prepare("2.0", "rehearse", unfinished, f"time.sleep(1); {INTERRUPT}")
    status, _, shown = run("--out=out")
    (line,) = told(shown)
    assert status == 130
    assert line.startswith("FAILS on 2.0, on a SIMULATED NVIDIA B200: in the stage")
    for name in ("summary.md", "report.html"):
        report = (tmp_path / "out" / name).read_text()
        assert "interrupted" in report
        assert OUT_OF_MEMORY.summary[:20] in report


def test_an_interruption_is_never_green_and_the_same_command_goes_on(run, prepare, tmp_path):
    prepare("2.0", "engine", suite(complete=False), INTERRUPT)
    assert run("--out=out")[0] == 130
    assert main(["compare", "out/old.json", "out/new.json"]) == 3
    (tmp_path / "2.0/engine.py").unlink()
    prepare("2.0", "engine", suite(Result("engine", "passed")))
    status, _, shown = run("--out=out")
    assert (status, "new (2.0) rehearsal: kept" in shown) == (0, True)
    assert "interrupted" not in (tmp_path / "out/summary.md").read_text()


def test_an_interruption_before_any_record_leaves_a_report(run, write, tmp_path):
    for release in ("1.0", "2.0"):
        write("import time\ntime.sleep(60)", f"{release}/vllm_guard.py")
    write(f"import os, signal, time\n{INTERRUPT}", "2.0/vllm_guard.py")
    assert run("--out=out")[0] == 130
    assert "interrupted" in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(
    ("old", "case", "count"),
    [("passed", {}, 1), ("failed", {}, 0), ("passed", {"head_size": 256}, 0)],
)
def test_only_what_will_count_is_told(run, prepare, old, case, count):
    bugs = {"vllm_27194": BugStatus("present", "It dies", [], "move on")}
    for release, outcome in (("1.0", old), ("2.0", "failed")):
        results = [attention(outcome, name, **case) for name in "ab"]
        results = [replace(e, known_bug="vllm_27194") if e.finding else e for e in results]
        prepare(release, "kernel", suite(attention(own=True, name="c"), *results, known_bugs=bugs))
    status, _, shown = run()
    assert (status, len(told(shown))) == (count, count)
    assert all(line.endswith("vllm #27194: move on. 1.0 passed that.") for line in told(shown))


def test_progress_names_the_stage_the_compiled_file_and_the_time(run, prepare, tmp_path):
    work = "print('vllm-guard: load, 30 s so far'); time.sleep(0.5)\n"
    work += "subprocess.run([here.parent / 'nvcc', '-c', 'sleep 0.5', 'big.cu'])"
    shutil.copy(shutil.which("sh"), tmp_path / "nvcc")
    prepare("2.0", "rehearse", test_decision.run(), work)
    lines = [line for line in run()[2].splitlines() if " left" in line]
    assert any(line.endswith(", load") for line in lines)
    assert any("and the compiling" in e and e.endswith("compiling big.cu") for e in lines)


def test_the_time_left_is_learnt(tmp_path, monkeypatch, prepare):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path))
    stack = stacks.Stack(sys.executable, "1.0", tmp_path / "1.0")

    def step(name):
        path = tmp_path / f"{name}.json"
        return steps.Step(name, stack, ["rehearse", f"--json={path}"], path, "0" * 16, 600)

    first = TimeLeft([step("a"), step("b")], at_once=1)
    assert first.describe([]) == "about 20 min left"
    running = steps.Running(step("a"))
    running.process.wait()
    running.seconds_without_compiling = 120
    assert first.describe([running]) == "about 18 min left"
    first.note_end(running)
    running.relay.close()
    assert TimeLeft([step("b"), step("c")], at_once=2).describe([]) == "about 2 min left"


def test_each_role_has_a_folder(run, write, tmp_path):
    write("vllm serve model & vllm serve other", "serve.sh")
    status, ran, shown = run("--out=out")
    assert (status, ran) == (0, sorted(ALL * 2))
    for name in ("server-1", "server-2"):
        assert f"Role {name}" in shown
        assert name in (tmp_path / "out/summary.md").read_text()
        assert (tmp_path / "out" / name / "new.json").exists()
